"""Ways for a process, or its server, to misbehave."""

import itertools
import logging
import threading
import time
from contextlib import contextmanager
from unittest import mock

from tests.support.relay import _Handler


@contextmanager
def blocked_log():
    """Inside, whoever logs a line of kconflict's waits, as on a full pipe."""
    drained = threading.Event()

    class FullPipe(logging.Handler):
        def emit(self, record):
            drained.wait()

    logger, handler = logging.getLogger("kconflict"), FullPipe()
    logger.addHandler(handler)
    try:
        yield
    finally:
        drained.set()
        logger.removeHandler(handler)


@contextmanager
def failing_threads(fails, name="kconflict"):
    """`fails` gets the number of each thread that kconflict starts. Yields those that failed."""
    start, numbers, failed = threading.Thread.start, itertools.count(1), []

    def start_or_fail(thread):
        if thread.name.startswith(name) and fails(number := next(numbers)):
            failed.append(number)
            raise RuntimeError("can't start new thread")
        start(thread)

    with mock.patch.object(threading.Thread, "start", start_or_fail):
        yield failed


@contextmanager
def busy_server(method, retry_after):
    """The relay answers the next such request with a 429. Yields when each request for a Lease
    came, from that one on."""
    times = []

    def serve(handler):
        if "/leases" in handler.path and (times or handler.command == method):
            times.append(time.monotonic())
            if len(times) == 1:
                handler.rfile.read(int(handler.headers.get("Content-Length") or 0))
                return handler._answer(429, [("Retry-After", retry_after)], b"Too many requests")
        return handler._serve()

    with mock.patch.multiple(_Handler, do_GET=serve, do_POST=serve, do_PUT=serve):
        yield times
