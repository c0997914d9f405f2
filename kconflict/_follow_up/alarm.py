"""The one thread that keeps the deadlines, and the hooks that run when the process ends."""

import atexit
import contextlib
import logging
import math
import queue
import sys
import threading
import time
from collections.abc import Callable

from kconflict._concurrency import in_forked_child

_LEAST_WAIT = 0.05  # Deadlines that are close together share one pass over the table.


class Alarm:
    """Calls `on_time` at the earliest time that was `set`, and `on_exit` at the end."""

    def __init__(self, on_time: Callable[[], None], on_exit: Callable[[], None]) -> None:
        self._on_time, self._on_exit = on_time, on_exit
        self._reset()
        atexit.register(self._exit)
        in_forked_child(self._reset)

    def _reset(self) -> None:
        self.exited = False
        self._due = math.inf
        self._thread: threading.Thread | None = None
        # Unlike an Event, this is safe to use from a signal handler.
        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()

    def set(self, due: float) -> None:
        """The caller holds the table's lock. Raises if no thread can be started."""
        if self._thread is None:
            self._start()
        if due < self._due:
            self._due = due
            self._wake.put(None)

    def _start(self) -> None:
        self._thread = threading.Thread(target=self._run, name="kconflict-follow-up", daemon=True)
        try:
            self._thread.start()
        except RuntimeError:
            self._thread = None
            raise
        # The last hook to be registered runs first, so these come before any that stop logging.
        atexit.register(self._exit)
        self._on_logging_shutdown = _OnShutdown(self._on_exit)
        if processes := sys.modules.get("multiprocessing.util"):  # Its children skip atexit.
            processes.Finalize(None, self._exit, exitpriority=100)

    def _run(self) -> None:
        while not self.exited:
            wait = min(max(self._due - time.monotonic(), _LEAST_WAIT), 1)
            with contextlib.suppress(queue.Empty):
                self._wake.get(timeout=None if self._due == math.inf else wait)
                continue
            if self._due <= time.monotonic():
                self._due = math.inf
                self._on_time()

    def _exit(self) -> None:
        if self.exited:
            return
        self.exited = True
        if self._thread is not None:
            self._wake.put(None)
            self._thread.join(5)  # It may be in the middle of a report.
        self._on_exit()


class _OnShutdown(logging.Handler):
    """On no logger. `logging.shutdown()` closes it before any handler that is older."""

    def __init__(self, callback: Callable[[], None]) -> None:
        super().__init__()
        self._callback = callback

    def createLock(self) -> None:
        self.lock = None  # It would be held while the reports are logged.

    def close(self) -> None:
        caller = sys._getframe(1).f_back
        # dictConfig calls shutdown() too, and the program goes on.
        if caller is None or caller.f_globals.get("__name__") != "logging.config":
            self._callback()
