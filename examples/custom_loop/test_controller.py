"""The controller on a real API server, as a process. Run it with pytest."""

import subprocess
import sys
from pathlib import Path

CONTROLLER = Path(__file__).with_name("controller.py")
CONFIG_MAP = {
    "apiVersion": "v1",
    "kind": "ConfigMap",
    "metadata": {"name": "demo", "labels": {"example.com/checksum": "true"}},
    "data": {"a": "1"},
}


def annotate(config_map):
    """The default rival's label is outside the controller's `scope`, and would not conflict."""
    config_map["metadata"].setdefault("annotations", {})["example.com/owner"] = "ops"


def test_no_conflict_loses_a_write(api_server):
    def scenario():
        command = [sys.executable, CONTROLLER, "--kubeconfig", api_server.kubeconfig]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as controller:
            try:
                assert any("Became leader" in line for line in controller.stderr)
                api_server.load(CONFIG_MAP)
                api_server.wait_until_quiet()
            finally:
                controller.terminate()
                controller.wait()

    api_server.check_conflicts(scenario, rival=annotate)
