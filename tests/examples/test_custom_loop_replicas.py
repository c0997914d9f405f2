"""examples/custom_loop, as real processes."""

import hashlib
import json
import sys
from contextlib import ExitStack

import pytest
import urllib3

from tests.support.helpers import eventually
from tests.support.objects import CONFIG_MAP
from tests.support.process import ROOT, Process

CHECKSUM = "example.com/checksum"


@pytest.fixture
def replica(relay, namespace):
    with ExitStack() as stack:

        def replica(**options):
            defaults = {"lease_duration": 4, "renew_deadline": 3, "retry_period": 0.2}
            options = defaults | options | {"kubeconfig": relay.kubeconfig, "namespace": namespace}
            flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
            script = ROOT / "examples" / "custom_loop" / "controller.py"
            process = stack.enter_context(Process(sys.executable, script, *flags))
            process.wait_for("Serving /healthz")
            return process

        yield replica


def health(process):
    port = next(event["port"] for event in process.events if "port" in event)
    url = f"http://127.0.0.1:{port}/healthz"
    return urllib3.PoolManager().request("GET", url, retries=False).status


def errors(process):
    return [event for event in process.events if event["level"] == "error"]


def is_reconciled(item):
    current = item.get()
    checksum = hashlib.sha256(json.dumps(current["data"], sort_keys=True).encode()).hexdigest()
    return current["metadata"].get("annotations", {}).get(CHECKSUM) == checksum


@pytest.mark.parametrize(("stop", "lease_duration"), [("terminate", 600), ("kill", 4)])
def test_rolling_the_replicas_leaves_no_object_behind(replica, thing, stop, lease_duration):
    """After a SIGTERM only a release can explain the handover: that lease would last 600 s."""
    items = [thing(CONFIG_MAP, f"item-{n}").create(labels={CHECKSUM: "yes"}) for n in range(5)]
    leader = replica(lease_duration=lease_duration)
    leader.wait_for("Became leader")
    for generation in ("1", "2"):
        standby = replica(lease_duration=lease_duration)
        assert (health(standby), standby.saying("Became leader")) == (200, [])
        items[0].merge({"data": {"count": generation}})
        code = getattr(leader, stop)()
        assert (code == 0, errors(leader)) == (stop == "terminate", [])
        for item in items[1:]:
            item.merge({"data": {"count": generation}})
        standby.wait_for("Became leader")
        eventually(lambda: all(map(is_reconciled, items)))
        leader = standby


def test_idle_loop_is_healthy_and_a_silent_watch_is_not(replica, relay):
    process = replica(resync=1, stall_after=3)
    eventually(lambda: sum("watch=" in path for _, path in relay.requests) > 5)
    assert (health(process), errors(process)) == (200, [])
    relay.watches_silent = True
    [error] = eventually(lambda: errors(process))
    assert "in list_and_watch" in error["stacks"]
    assert (health(process), len(errors(process))) == (503, 1)


def test_hung_reconcile_fails_the_health_check(replica, relay, thing):
    process = replica(resync=1, stall_after=1.8)
    process.wait_for("Became leader")
    relay.once("PATCH", "freeze")
    item = thing(CONFIG_MAP).create(labels={CHECKSUM: "yes"})
    eventually(lambda: health(process) == 503)
    eventually(lambda: is_reconciled(item) and health(process) == 200)
    [stall] = [error for error in errors(process) if "stacks" in error]
    assert item.name in stall["reason"]
    assert "in reconcile" in stall["stacks"]
