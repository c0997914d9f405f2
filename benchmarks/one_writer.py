"""What a write costs where nothing conflicts, against a read and a replace by hand."""

import statistics
import time
import uuid

from kubernetes import client

import kconflict
from benchmarks import peers
from benchmarks.contention import create_counter
from benchmarks.pressure import scale
from tests.support.helpers import api_client
from tests.support.objects import DEPLOYMENT


def medians(ways, writes=1000):
    """The median seconds of each way to write, and its median seconds of CPU. They take turns."""
    taken = {write: ([], []) for write in ways}
    for _ in range(writes):
        for write, (seconds, cpu) in taken.items():
            began, cpu_began = time.perf_counter(), time.process_time()
            write()
            cpu.append(time.process_time() - cpu_began)
            seconds.append(time.perf_counter() - began)
    return [[statistics.median(both[which]) for both in taken.values()] for which in (0, 1)]


def on_a_config_map(kubeconfig):
    """For kconflict, kconflict with `seen`, and by hand."""
    core = client.CoreV1Api(api_client(kubeconfig))
    ways = ("kconflict", "seen", "no retry")
    return medians([peers.writer(way, core, create_counter(core)) for way in ways])


def on_a_deployment(kubeconfig):
    """For kconflict, kconflict with a look at the result's object, and by hand."""
    apps = client.AppsV1Api(api_client(kubeconfig))
    manifest = DEPLOYMENT.manifest(name := f"web-{uuid.uuid4().hex[:8]}")
    [container] = manifest["spec"]["template"]["spec"]["containers"]
    container["env"] = [{"name": f"NAME_{n}", "value": f"value-{n}"} for n in range(20)]
    apps.create_namespaced_deployment("default", manifest)

    def update():
        return kconflict.ObjectRef(apps.read_namespaced_deployment, name, "default").update(scale)

    def by_hand():
        scale(deployment := apps.read_namespaced_deployment(name, "default"))
        apps.replace_namespaced_deployment(name, "default", deployment)

    return medians([update, lambda: update().object, by_hand])
