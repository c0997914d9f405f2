"""How long `check_conflicts` takes. Running this module prints these targets alone."""

import subprocess
import sys
import time

from kubernetes import client

import kconflict
from benchmarks.report import at_most, table
from kconflict.testing import FakeApiServer, RealApiServer
from tests.support.objects import CONFIG_MAP, increment
from tests.support.process import ROOT


def ten_writes(server_class):
    with server_class() as server:
        server.load(CONFIG_MAP.manifest("counter"))
        read = client.CoreV1Api(server.api_client()).read_namespaced_config_map
        counter = kconflict.ObjectRef(read, "counter", "default")
        counter.get()  # The client imports its models on first use.
        began = time.monotonic()
        checked = server.check_conflicts(lambda: [counter.update(increment) for _ in range(10)])
        assert len(checked) == 10
        return time.monotonic() - began


def kopf_example():
    """The whole pytest run, with the start of its server."""
    test = "examples/kopf_operator/test_inference.py::test_no_conflict_loses_a_write"
    began = time.monotonic()
    subprocess.run(
        [sys.executable, "-m", "pytest", test], cwd=ROOT, check=True, capture_output=True
    )
    return time.monotonic() - began


def targets():
    what = "Seconds for `check_conflicts` on"
    yield at_most(f"{what} a function of 10 writes, fake server", ten_writes(FakeApiServer), 1)
    yield at_most(f"{what} a function of 10 writes, real server", ten_writes(RealApiServer), 3)
    yield at_most(f"{what} the kopf example, with pytest's start", kopf_example(), 60)


if __name__ == "__main__":
    print(table(["Measure", "Result", "Target", "Met"], targets()))
