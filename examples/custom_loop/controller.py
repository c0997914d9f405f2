"""Keeps a checksum annotation on each ConfigMap that has the label example.com/checksum."""

import argparse
import hashlib
import json
import logging
import signal
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import structlog
from kubernetes import client, config, watch

import kconflict

CHECKSUM = "example.com/checksum"
SCOPE = ["/data", "/metadata/annotations"]  # All that `stamp` reads and edits.
log = structlog.get_logger("controller")


def stamp(config_map):
    data = json.dumps(config_map.data or {}, sort_keys=True).encode()
    checksum = {CHECKSUM: hashlib.sha256(data).hexdigest()}
    config_map.metadata.annotations = (config_map.metadata.annotations or {}) | checksum


def reconcile(core, key):
    namespace, name = key.split("/")
    ref = kconflict.ObjectRef(core.read_namespaced_config_map, name, namespace)
    try:
        # The timeout keeps a write from outlasting the gap between stepping down and a takeover.
        if ref.update(stamp, scope=SCOPE, timeout=2).outcome == "updated":
            log.info("Reconciled", key=key)
    except client.ApiException as error:
        if error.status != 404:
            raise


class KeyQueue:
    """Keys, each at most once. A queue of watched objects would hold stale ones."""

    def __init__(self):
        self._due = {}
        self._changed = threading.Condition()

    def add(self, key, after=0):
        with self._changed:
            due = time.monotonic() + after
            self._due[key] = min(due, self._due.get(key, due))
            self._changed.notify()

    def take(self, timeout):
        with self._changed:
            key = min(self._due, key=self._due.get, default=None)
            wait = timeout if key is None else self._due[key] - time.monotonic()
            if wait > 0:
                self._changed.wait(min(wait, timeout))
                return None
            del self._due[key]
            return key


def list_and_watch(core, args, queue, guard):
    """A standby does this too, so it takes over with every key in its queue."""
    selection = {"namespace": args.namespace, "label_selector": CHECKSUM}
    while True:
        try:
            listed = core.list_namespaced_config_map(**selection, _request_timeout=30)
            for item in listed.items:
                queue.add(f"{args.namespace}/{item.metadata.name}")
            # Here, not on a timer: a heartbeat has to prove that the resync still works.
            guard.heartbeat()
            for event in watch.Watch().stream(
                core.list_namespaced_config_map,
                **selection,
                resource_version=listed.metadata.resource_version,
                timeout_seconds=args.resync,
                _request_timeout=(30, args.resync + 30),
            ):
                queue.add(f"{args.namespace}/{event['object'].metadata.name}")
        except Exception as error:
            log.warning("Watch failed, will list again", error=type(error).__name__)
            time.sleep(2)


def serve_health(address, guard):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            health = guard.health()
            self.send_response(404 if self.path != "/healthz" else 200 if health.ok else 503)
            self.end_headers()
            self.wfile.write(health.reason.encode())

        def log_message(self, *args):
            pass

    host, _, port = address.rpartition(":")
    server = ThreadingHTTPServer((host, int(port)), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    log.info("Serving /healthz", port=server.server_port)


def configure_logging():
    """One JSON stream for structlog's events and for the stdlib's records, kconflict's too."""
    stdlib, processors = structlog.stdlib, structlog.processors
    shared = [processors.add_log_level, processors.TimeStamper("iso")]
    structlog.configure(
        processors=[
            *shared,
            kconflict.DowngradeConflicts(),
            stdlib.ProcessorFormatter.wrap_for_formatter,
        ],
        wrapper_class=stdlib.BoundLogger,
        logger_factory=stdlib.LoggerFactory(),
    )
    render = [
        stdlib.ProcessorFormatter.remove_processors_meta,
        processors.format_exc_info,
        processors.JSONRenderer(),
    ]
    handler = logging.StreamHandler()
    handler.setFormatter(stdlib.ProcessorFormatter(foreign_pre_chain=shared, processors=render))
    logging.basicConfig(level=logging.INFO, handlers=[handler])


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--kubeconfig", help="without it, the Pod's own credentials")
    parser.add_argument("--namespace", default="default", help="of the ConfigMaps and the Lease")
    parser.add_argument("--health", default="127.0.0.1:0", help="HOST:PORT; 0 picks a free port")
    parser.add_argument("--resync", type=int, default=60, help="seconds")
    timings = {"stall-after": 600, "lease-duration": 15, "renew-deadline": 10, "retry-period": 2}
    for name, default in timings.items():
        parser.add_argument(f"--{name}", type=float, default=default, help="seconds")
    return parser.parse_args()


def main():
    args = parse_arguments()
    configure_logging()
    if args.kubeconfig:
        config.load_kube_config(args.kubeconfig)
    else:
        config.load_incluster_config()
    core, queue, stop = client.CoreV1Api(), KeyQueue(), threading.Event()
    for signum in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signum, lambda *_: stop.set())

    elector = kconflict.LeaderElector(
        client.CoordinationV1Api(),
        "checksum-controller",
        args.namespace,
        lease_duration=args.lease_duration,
        renew_deadline=args.renew_deadline,
        retry_period=args.retry_period,
    )
    with kconflict.ReconcileGuard(args.stall_after, logger=log) as guard, elector:
        serve_health(args.health, guard)
        threading.Thread(
            target=list_and_watch, args=(core, args, queue, guard), daemon=True
        ).start()
        while not stop.is_set():
            key = queue.take(timeout=0.1) if elector.wait_until_leader(timeout=0.1) else None
            if not elector.is_leader:
                guard.heartbeat()  # Waiting is a standby's job.
                if key:
                    queue.add(key)
            elif key:
                with guard.reconciling(key) as outcome:
                    reconcile(core, key)
                if outcome.requeue_after is not None:
                    queue.add(key, outcome.requeue_after)
    log.info("Stopped")


if __name__ == "__main__":
    main()
