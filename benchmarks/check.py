"""What `check_conflicts` costs. Running this module prints these targets alone."""

import re
import subprocess
import sys
import time
from pathlib import Path

from kubernetes import client

import kconflict
from benchmarks.report import at_most, targets_table
from kconflict.testing import FakeApiServer, RealApiServer
from tests.support.objects import CONFIG_MAP, increment
from tests.support.process import ROOT

EXAMPLE = ROOT / "examples" / "kopf_operator"
SERVICE = EXAMPLE / "service.yaml"
NEW_IMAGE = {
    "apiVersion": "serving.example.com/v1",
    "kind": "InferenceService",
    "metadata": {"name": "demo"},
    "spec": {"image": "caddy"},
}


def time_of_check(server_class, writes=10, untouched=0, size=0):
    with server_class() as server:
        server.load(CONFIG_MAP.manifest("counter") | {"data": {"count": "0", "text": "x" * size}})
        for number in range(untouched):
            server.load(CONFIG_MAP.manifest(f"untouched-{number}"))
        read = client.CoreV1Api(server.api_client()).read_namespaced_config_map
        counter = kconflict.ObjectRef(read, "counter", "default")
        counter.get()  # The client imports its models on first use.

        def scenario():
            for _ in range(writes):
                counter.update(increment)

        began = time.monotonic()
        assert len(server.check_conflicts(scenario)) == writes
        return time.monotonic() - began


def peak_megabytes():
    """Return the peak size of a new process that checks 20 writes of a large object."""
    code = (
        "from benchmarks.check import FakeApiServer, time_of_check; "
        "time_of_check(FakeApiServer, writes=20, size=1_000_000); "
        # getrusage would report the size of the parent, which a child inherits.
        "print(open('/proc/self/status').read())"
    )
    status = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True)
    return int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) * 1024 / 1e6


def time_of_kopf_check(operator, *steps):
    """Return the seconds that a check takes, and whether it passes. Each step is a manifest."""

    def scenario():
        with server.run_kopf(operator, "--quiet"):
            for manifest in steps:
                server.load(manifest)
                server.wait_until_quiet()

    with RealApiServer() as server:
        server.load(EXAMPLE / "crd.yaml", CONFIG_MAP.manifest("counter"))
        with server.run_kopf(operator, "--quiet"):  # Import kopf, the client and its models.
            client.CoreV1Api().read_namespaced_config_map("counter", "default")
        began = time.monotonic()
        try:
            server.check_conflicts(scenario)
        except AssertionError:
            return time.monotonic() - began, False
        return time.monotonic() - began, True


def passing_kopf_check():
    seconds, passed = time_of_kopf_check(EXAMPLE / "inference.py", SERVICE, NEW_IMAGE)
    assert passed
    return seconds


def failing_kopf_check():
    seconds, passed = time_of_kopf_check(Path(__file__).with_name("faulty_operator.py"), SERVICE)
    assert not passed
    return seconds


def targets():
    what = "Seconds for `check_conflicts` on"
    for server_class, kind, limit in ((FakeApiServer, "fake", 1), (RealApiServer, "real", 3)):
        alone = time_of_check(server_class)
        yield at_most(f"{what} a function of 10 writes, {kind} server", alone, limit)
        crowded = time_of_check(server_class, untouched=1000)
        yield at_most("The same beside 1,000 untouched objects, as a multiple", crowded / alone, 3)
    yield at_most("Peak MB of a process that checks 20 writes of 1 MB", peak_megabytes(), 200)
    yield at_most(f"{what} the kopf example, which passes", passing_kopf_check(), 20)
    yield at_most(f"{what} a kopf operator with two faults", failing_kopf_check(), 15)


if __name__ == "__main__":
    print(targets_table(targets()))
