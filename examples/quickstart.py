"""Several writers contend for one ConfigMap: first the usual way, then with kconflict.

With no arguments this runs on an in-memory server. With --kubeconfig it runs on that cluster, on
a ConfigMap of its own, which it removes.
"""

import argparse
import contextlib
import json
import sys
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import structlog
import urllib3
from kubernetes import client, config

import kconflict
from kconflict.testing import FakeApiServer

WRITERS, WRITES_EACH, LINES_SHOWN = 4, 10, 3
RETRY_WITHIN = 1  # Seconds. The default is 120.


def increment(config_map):
    config_map.data["count"] = str(int(config_map.data["count"]) + 1)


class Demo:
    def __init__(self, api_client, namespace):
        self.core = client.CoreV1Api(api_client)
        self.where = (f"kconflict-quickstart-{uuid.uuid4().hex[:6]}", namespace)
        self.requests = []
        pool = api_client.rest_client.pool_manager
        send = pool.request
        pool.request = lambda *args, **kwargs: (self.requests.append(args), send(*args, **kwargs))[
            1
        ]

    def create(self):
        name, namespace = self.where
        manifest = {"metadata": {"name": name}, "data": {"count": "0"}}
        return self.core.create_namespaced_config_map(namespace, manifest, _request_timeout=10)

    def read(self):
        return self.core.read_namespaced_config_map(*self.where)

    def usual_write(self, before_writing):
        config_map = self.read()
        increment(config_map)
        before_writing()
        self.core.replace_namespaced_config_map(*self.where, config_map)

    def retry(self):
        self.usual_write(lambda: None)

    def kconflict_write(self, _before_writing):
        kconflict.ObjectRef(self.core.read_namespaced_config_map, *self.where).update(increment)

    def contend(self, write, lines):
        """Commits, failed writes, requests and error lines."""
        start = int(self.read().data["count"])
        self.requests.clear()
        together = threading.Barrier(WRITERS, timeout=10)  # So that the first writes collide.

        def writer(_):
            pauses = [together.wait] + [lambda: None] * (WRITES_EACH - 1)
            return sum(not reconcile(write, pause) for pause in pauses)

        with ThreadPoolExecutor(WRITERS) as threads:
            failed = sum(threads.map(writer, range(WRITERS)))
        requests = len(self.requests)
        return int(self.read().data["count"]) - start, failed, requests, show(lines)


def reconcile(action, *args):
    """What an operator's loop does with any failure."""
    try:
        action(*args)
    except Exception:
        structlog.get_logger().exception("Reconciler error")
        return False
    return True


def capture_log(*processors):
    lines = []

    def keep(_logger, _method, event):
        about = event.get("conflict_name") or describe(sys.exception())
        lines.append(f"{event['level'].upper()} {event['event']}: {about}")
        raise structlog.DropEvent

    structlog.configure(
        processors=[structlog.processors.add_log_level, *processors, keep],
        wrapper_class=structlog.make_filtering_bound_logger(20),
    )
    return lines


def describe(error):
    try:
        return json.loads(error.body)["message"]
    except (AttributeError, KeyError, TypeError, ValueError):
        return str(error)


def show(lines):
    for line in lines[:LINES_SHOWN] or ["(nothing logged)"]:
        print("  ", line)
    if len(lines) > LINES_SHOWN:
        print(f"   ... and {len(lines) - LINES_SHOWN} more")
    return len(lines)


def follow_up(demo, stale_write):
    print("\nA stale write goes to log.exception(), and is retried:")
    lines = capture_log(kconflict.DowngradeConflicts(retry_within=RETRY_WITHIN))
    reconcile(stale_write)
    reconcile(demo.retry)
    time.sleep(RETRY_WITHIN + 0.2)
    show(lines)

    print(f"\nThe same, but nothing retries it. {RETRY_WITHIN} s later:")
    lines = capture_log(kconflict.DowngradeConflicts(retry_within=RETRY_WITHIN))
    reconcile(stale_write)
    while not lines:
        time.sleep(0.05)
    show(lines)

    print("\nA real failure goes to the same log.exception(). What shows:")
    lines = capture_log(kconflict.DowngradeConflicts())
    reconcile(demo.create)
    show(lines)


def run(demo):
    original = demo.create()
    try:
        print(f"{WRITERS} writers add 1 to a counter, {WRITES_EACH} times each.")
        print("\nThe usual way: read, change, replace.")
        usual = demo.contend(demo.usual_write, capture_log())
        print("\nWith kconflict: ObjectRef(...).update(increment).")
        ours = demo.contend(demo.kconflict_write, capture_log(kconflict.DowngradeConflicts()))

        print(f"\n{'':10}{'commits':>9}{'failed writes':>15}{'requests':>10}{'error lines':>13}")
        for label, row in (("usual", usual), ("kconflict", ours)):
            print("{:10}{:>9}{:>15}{:>10}{:>13}".format(label, *row))

        follow_up(demo, lambda: demo.core.replace_namespaced_config_map(*demo.where, original))
    finally:
        demo.core.delete_namespaced_config_map(*demo.where)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kubeconfig", metavar="PATH", help="run on this real cluster")
    kubeconfig = parser.parse_args().kubeconfig
    if kubeconfig == "":  # The client would take that as leave to pick a cluster by itself.
        parser.error("--kubeconfig needs a path")
    with contextlib.ExitStack() as stack:
        try:
            if kubeconfig is None:
                demo = Demo(stack.enter_context(FakeApiServer()).api_client(), "default")
            else:
                _, current = config.list_kube_config_contexts(kubeconfig)
                namespace = current["context"].get("namespace", "default")
                demo = Demo(config.new_client_from_config(kubeconfig), namespace)
            run(demo)
        except (config.ConfigException, client.ApiException, urllib3.exceptions.HTTPError) as error:
            sys.exit(f"Cannot use {kubeconfig}; check the file and its rights: {describe(error)}")


if __name__ == "__main__":
    main()
