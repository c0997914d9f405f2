"""The thread that keeps the follow-up's deadlines, and the hooks that run when the process ends."""

import atexit
import contextlib
import math
import queue
import sys
import time
from collections.abc import Callable

from kconflict._concurrency import in_forked_child
from kconflict._worker import Worker

_LEAST_WAIT = 0.05  # Seconds. Deadlines that are close together share one pass over the table.
_LONGEST_JOIN = 5  # Seconds for which the exit waits for the thread.


class Alarm:
    """Calls `on_time` at the earliest time that was `set`, and `on_exit` when the process ends.

    Its thread starts at the first `set`, so a program that meets no conflict never has one.
    """

    def __init__(self, on_time: Callable[[], None], on_exit: Callable[[], None]) -> None:
        self._on_time, self._on_exit = on_time, on_exit
        self._reset()
        atexit.register(self._exit)
        in_forked_child(self._reset)

    def _reset(self) -> None:
        self.exited = False  # Once the process is ending, no further deadline can be kept.
        self._due = math.inf  # When `on_time` is to be called next, by the monotonic clock.
        self._worker = Worker[None]("kconflict-follow-up", self._keep_time)

    def set(self, due: float) -> None:
        """Make sure that `on_time` is called no later than `due`, by the monotonic clock.

        The caller holds the table's lock. Raises if no thread can be started.
        """
        if self._worker.start():
            self._hook_into_exit()
        if due < self._due:
            self._due = due
            self._worker.send(None)

    def _hook_into_exit(self) -> None:
        """Register the exit hook again, now that the program has registered its own.

        The last hook to be registered runs first, so the reports come before logging is stopped.
        """
        atexit.register(self._exit)
        if processes := sys.modules.get("multiprocessing.util"):  # Its children skip atexit.
            processes.Finalize(None, self._exit, exitpriority=100)

    def _keep_time(self, wake_ups: queue.SimpleQueue[None]) -> None:
        """Sleep until the due time, call `on_time`, and repeat. Runs in the alarm's thread."""
        while not self.exited:
            wait = min(max(self._due - time.monotonic(), _LEAST_WAIT), 1)
            with contextlib.suppress(queue.Empty):
                wake_ups.get(timeout=None if self._due == math.inf else wait)
                continue
            if self._due <= time.monotonic():
                self._due = math.inf
                self._on_time()

    def _exit(self) -> None:
        """Stop the thread and call `on_exit`, once."""
        if self.exited:
            return
        self.exited = True
        self._worker.send(None)
        self._worker.join(_LONGEST_JOIN)  # The thread may be in the middle of a report.
        self._on_exit()
