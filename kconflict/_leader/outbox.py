"""Write the elector's log lines from a thread of their own, because a log handler may block."""

import atexit
import logging
import queue
import time
import traceback
from collections import deque
from typing import NamedTuple

from kconflict._leader.drivers import Driver
from kconflict._own_log import log
from kconflict._worker import Worker

_DEBUG_BACKLOG = 1000  # With this many lines waiting, further DEBUG lines are dropped.


class _LogLine(NamedTuple):
    """A log line that is waiting to be written."""

    level: int
    message: str
    error: BaseException | None
    fields: dict[str, object]


class Outbox:
    """Takes an election's log lines without ever waiting, and has them written in order.

    `fields` are added to every line. The end of the block, and of the process, waits up to
    `longest_flush` seconds for the lines that are left.
    """

    def __init__(self, driver: Driver, longest_flush: float, **fields: object) -> None:
        self._driver = driver
        self._longest_flush = longest_flush
        self._fields = fields
        # A line stays here until it has been written, so empty means that nothing can be lost.
        self._lines = deque[_LogLine]()
        self._worker = Worker[None]("kconflict-log", self._write)
        self._is_closed = False

    def open(self) -> None:
        """Start the thread early, so that it can report a later failure to start any thread."""
        if not self._driver.is_forked:
            self._worker.start_or(self._say_no_thread)  # The next line tries again.

    def log(
        self, level: int, message: str, exc_info: BaseException | None = None, **fields: object
    ) -> None:
        self._add(_LogLine(level, message, exc_info, fields))
        self.open()

    async def close(self, deadline: float) -> None:
        """Wait for the lines that are left, but not past `deadline`."""
        self._is_closed = True
        self._worker.send(None)
        if self._lines:
            self.open()
        self._worker.serve_here()  # If no thread could be started, write the lines here.
        timeout = min(self._longest_flush, deadline - time.monotonic())
        await self._driver.until(lambda: not self._worker.is_serving, timeout)

    def _say_no_thread(self, error: Exception) -> None:
        self._add(_LogLine(logging.ERROR, "Could not start a thread", None, {"reason": str(error)}))

    def _add(self, line: _LogLine) -> None:
        if line.level > logging.DEBUG or len(self._lines) < _DEBUG_BACKLOG:
            self._lines.append(line)
            self._worker.send(None)

    def _write(self, wake_ups: queue.SimpleQueue[None]) -> None:
        """Write the queued lines until the outbox is closed and empty. Runs in the thread."""
        atexit.register(self._linger)
        while self._lines or not self._is_closed:
            if not self._lines:
                wake_ups.get()
                continue
            level, message, error, fields = self._lines[0]
            try:
                log(level, message, exc_info=error, **self._fields | fields)
            except BaseException:  # A failing handler or filter must not stop later lines.
                traceback.print_exc()
            self._lines.popleft()
        atexit.unregister(self._linger)
        self._worker.retire()
        self._driver.notify()
        if self._lines:  # A callback that has outlived the election has logged meanwhile.
            self.open()

    def _linger(self) -> None:
        """At exit, give the thread time to finish, as Python does not wait for a daemon thread."""
        deadline = time.monotonic() + self._longest_flush
        while self._lines and time.monotonic() < deadline and not self._driver.is_forked:
            time.sleep(0.01)
