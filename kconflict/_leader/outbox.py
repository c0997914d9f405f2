"""The elector's log lines. A thread of their own writes them, as a handler may block."""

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

_DEBUG_BACKLOG = 1000


class _LogLine(NamedTuple):
    """A line of the log that waits for its turn to be written."""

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
        """Start the thread ahead of need, as a line may have to say that none can be started."""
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
        self._worker.serve_here()  # In case there is no thread to be had.
        timeout = min(self._longest_flush, deadline - time.monotonic())
        await self._driver.until(lambda: not self._worker.is_serving, timeout)

    def _say_no_thread(self, error: Exception) -> None:
        self._add(_LogLine(logging.ERROR, "Could not start a thread", None, {"reason": str(error)}))

    def _add(self, line: _LogLine) -> None:
        if line.level > logging.DEBUG or len(self._lines) < _DEBUG_BACKLOG:
            self._lines.append(line)
            self._worker.send(None)

    def _write(self, wake_ups: queue.SimpleQueue[None]) -> None:
        atexit.register(self._linger)
        while self._lines or not self._is_closed:
            if not self._lines:
                wake_ups.get()
                continue
            level, message, error, fields = self._lines[0]
            try:
                log(level, message, exc_info=error, **self._fields | fields)
            except BaseException:  # Whatever a handler or a filter does, the next line is due.
                traceback.print_exc()
            self._lines.popleft()
        atexit.unregister(self._linger)
        self._worker.retire()
        self._driver.notify()
        if self._lines:  # From a callback that has outlived the election.
            self.open()

    def _linger(self) -> None:
        """Python does not wait for a daemon thread."""
        deadline = time.monotonic() + self._longest_flush
        while self._lines and time.monotonic() < deadline and not self._driver.is_forked:
            time.sleep(0.01)
