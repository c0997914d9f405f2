"""Ways for a process to misbehave."""

import itertools
import logging
import threading
from contextlib import contextmanager
from unittest import mock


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
def failing_threads(fails):
    """`fails` gets the number of each thread that kconflict starts. Yields those that failed."""
    start, numbers, failed = threading.Thread.start, itertools.count(1), []

    def start_or_fail(thread):
        if thread.name.startswith("kconflict") and fails(number := next(numbers)):
            failed.append(number)
            raise RuntimeError("can't start new thread")
        start(thread)

    with mock.patch.object(threading.Thread, "start", start_or_fail):
        yield failed
