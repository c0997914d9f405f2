"""An operator on which `check_conflicts` fails, for benchmarks/check.py."""

import kopf
from kubernetes import client


@kopf.on.event("inferenceservices")
def count(type, **_):
    """A conflict loses this write, as kopf never runs an event handler again."""
    if type == "ADDED":
        counter = client.CoreV1Api().read_namespaced_config_map("counter", "default")
        counter.data["count"] = str(int(counter.data["count"]) + 1)
        client.CoreV1Api().replace_namespaced_config_map("counter", "default", counter)


@kopf.on.create("inferenceservices")
def create_child(name, namespace, **_):
    """After a lost answer, each retry fails on AlreadyExists."""
    client.CoreV1Api().create_namespaced_config_map(namespace, {"metadata": {"name": name}})
