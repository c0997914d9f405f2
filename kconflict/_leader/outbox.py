"""The elector's log lines. A thread of their own writes them, as a handler may block."""

import atexit
import logging
import queue
import threading
import time
import traceback
from collections import deque
from typing import Any

from kconflict._leader.drivers import Driver
from kconflict._own_log import log

_DEBUG_BACKLOG = 1000


class Outbox:
    def __init__(self, driver: Driver, patience: float, **fields: object) -> None:
        self._driver = driver
        self._patience = patience
        self._fields = fields
        self._lines: deque[tuple[int, str, dict[str, Any]]] = deque()  # Each until it is written.
        self._wake_ups = queue.SimpleQueue[None]()
        self._writer = threading.Lock()  # Held for the one thread that writes. Never waited for.
        self._lacks_thread = False
        self._is_closed = False

    def open(self) -> None:
        """Start the thread ahead of need, as a line may have to say that none can be started."""
        if self._driver.is_forked or not self._writer.acquire(blocking=False):
            return
        try:
            threading.Thread(target=self._write, name="kconflict-log", daemon=True).start()
        except Exception as error:  # The next line tries again.
            if not self._lacks_thread:
                self._add(logging.ERROR, "Could not start a thread", {"reason": str(error)})
            self._lacks_thread = True
            self._writer.release()

    def log(self, level: int, message: str, **fields: Any) -> None:
        self._add(level, message, fields)
        self.open()

    async def close(self) -> None:
        self._is_closed = True
        self._wake_ups.put(None)
        if self._lines:
            self.open()
        if self._writer.acquire(blocking=False):  # There is no thread to be had.
            self._write()
        await self._driver.until(lambda: not self._writer.locked(), self._patience)

    def _add(self, level: int, message: str, fields: dict[str, Any]) -> None:
        if level > logging.DEBUG or len(self._lines) < _DEBUG_BACKLOG:
            self._lines.append((level, message, self._fields | fields))
            self._wake_ups.put(None)

    def _write(self) -> None:
        atexit.register(self._linger)
        while self._lines or not self._is_closed:
            if not self._lines:
                self._wake_ups.get()
                continue
            level, message, fields = self._lines[0]
            try:
                log(level, message, **fields)
            except BaseException:  # Whatever a handler or a filter does, the next line is due.
                traceback.print_exc()
            self._lines.popleft()
        atexit.unregister(self._linger)
        self._writer.release()
        self._driver.notify()
        if self._lines:  # From a callback that has outlived the election.
            self.open()

    def _linger(self) -> None:
        """Python does not wait for a daemon thread."""
        deadline = time.monotonic() + self._patience
        while self._lines and time.monotonic() < deadline and not self._driver.is_forked:
            time.sleep(0.01)
