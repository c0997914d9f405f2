"""kconflict on one page: quiet logs, and writes that survive a conflict.

It runs on an in-memory server. With --kubeconfig PATH it runs on that cluster, on a ConfigMap of
its own, which it removes.
"""

import argparse
import logging
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor

import urllib3
from kubernetes import client, config

import kconflict
from kconflict.testing import FakeApiServer

log = logging.getLogger("operator")


def increment(config_map):
    config_map.data["count"] = str(int(config_map.data["count"]) + 1)


def tour(core, name, namespace):
    # A ref names one object. `update` reads it, runs your function and writes the difference.
    counter = kconflict.ObjectRef(core.read_namespaced_config_map, name, namespace)
    outdated = counter.get()
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda _: counter.update(increment), range(40)))
    print("40 writes from 4 threads leave the count at", counter.get().data["count"])

    print("A conflict that is logged and then retried shows nothing:")
    try:
        core.replace_namespaced_config_map(name, namespace, outdated)
    except client.ApiException as error:
        log.error("Could not update the counter: %s", error.body)
        counter.update(increment)

    print("A real failure is still an error:")
    try:
        core.create_namespaced_config_map(namespace, {"metadata": {"name": name}})
    except client.ApiException as error:
        log.error("Could not create the counter: %s", error.body)


def run(api_client, namespace):
    core, name = client.CoreV1Api(api_client), f"kconflict-quickstart-{uuid.uuid4().hex[:6]}"
    manifest = {"metadata": {"name": name}, "data": {"count": "0"}}
    core.create_namespaced_config_map(namespace, manifest, _request_timeout=10)
    try:
        tour(core, name, namespace)
    finally:
        core.delete_namespaced_config_map(name, namespace)


def main():
    logging.basicConfig(level=logging.INFO, stream=sys.stdout, format="%(levelname)s %(message)s")
    kconflict.install()  # From here on, a harmless conflict is a debug line.

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kubeconfig", metavar="PATH", help="run on this real cluster")
    kubeconfig = parser.parse_args().kubeconfig
    if kubeconfig == "":  # The client would take that as leave to pick a cluster by itself.
        parser.error("--kubeconfig needs a path")
    if kubeconfig is None:
        with FakeApiServer() as server:
            run(server.api_client(), "default")
        return
    try:
        context = config.list_kube_config_contexts(kubeconfig)[1]["context"]
        run(config.new_client_from_config(kubeconfig), context.get("namespace", "default"))
    except (config.ConfigException, client.ApiException, urllib3.exceptions.HTTPError) as error:
        sys.exit(f"Cannot use {kubeconfig}; check the file and its rights: {error}")


if __name__ == "__main__":
    main()
