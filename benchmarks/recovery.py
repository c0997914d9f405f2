"""How long a frozen server holds a write, and how long a lease takes to change hands."""

import sys
import time
import uuid
from contextlib import ExitStack, suppress

import urllib3
from kubernetes import client

import kconflict
from benchmarks.contention import create_counter
from tests.support.helpers import api_client
from tests.support.objects import increment
from tests.support.process import ROOT, Process
from tests.support.relay import Relay

TIMEOUT, LEASE_DURATION, RENEW_DEADLINE, RETRY_PERIOD = 2, 6, 4, 1


def frozen_write(plane):
    with Relay(plane) as relay:
        core = client.CoreV1Api(api_client(relay.kubeconfig))
        ref = kconflict.ObjectRef(core.read_namespaced_config_map, create_counter(core), "default")
        relay.begin_outage("freeze")
        began = time.monotonic()
        with suppress(urllib3.exceptions.HTTPError):
            ref.update(increment, timeout=TIMEOUT)
        return time.monotonic() - began


def handover(plane, stop, times=4):
    """The longest time from stopping the example's leader until its standby leads."""
    namespace = f"handover-{uuid.uuid4().hex[:8]}"
    client.CoreV1Api(api_client(plane.kubeconfig)).create_namespace(
        {"metadata": {"name": namespace}}
    )
    command = [
        sys.executable,
        ROOT / "examples" / "custom_loop" / "controller.py",
        f"--kubeconfig={plane.kubeconfig}",
        f"--namespace={namespace}",
        f"--lease-duration={LEASE_DURATION}",
        f"--renew-deadline={RENEW_DEADLINE}",
        f"--retry-period={RETRY_PERIOD}",
    ]
    seconds = []
    with ExitStack() as replicas:
        leader = replicas.enter_context(Process(*command))
        leader.wait_for("Became leader")
        for n in range(times):
            standby = replicas.enter_context(Process(*command))
            standby.wait_for("Serving /healthz")
            time.sleep(RETRY_PERIOD * (1 + n / times))  # At another phase of its polling each time.
            began = time.monotonic()
            getattr(leader.popen, stop)()
            standby.wait_for("Became leader")
            seconds.append(time.monotonic() - began)
            leader = standby
    return max(seconds)
