"""Notice that a loop has stopped, and say where."""

import asyncio
import logging
import sys
import threading
import time
import traceback
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any

from kconflict._own_log import log


@dataclass(frozen=True, slots=True)
class Health:
    """The answer for a liveness probe. True when `ok`.

    Attributes:
        ok: Whether the loop is making progress.
        reason: One sentence that says why, or why not.
    """

    ok: bool
    reason: str

    def __bool__(self) -> bool:
        return self.ok


@dataclass(frozen=True, slots=True, eq=False)
class _Running:
    key: Hashable
    since: float
    task: "asyncio.Task[Any] | None"


class Watchdog:
    def __init__(self, stall_after: float, logger: Any) -> None:
        self._stall_after = stall_after
        self._logger = logger
        self._lock = threading.Lock()
        self._running: dict[_Running, None] = {}  # Oldest first.
        self._last_activity: float | None = None
        self._stalled = False
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None

    def open(self) -> None:
        with self._lock:
            if self._closed.is_set():
                self._closed = threading.Event()
                self._thread = self._last_activity = None

    def close(self) -> None:
        with self._lock:
            self._closed.set()
        if self._thread is not None:
            self._thread.join()

    def beat(self) -> None:
        with self._lock:
            self._last_activity = time.monotonic()
            # Started by the first activity, as is the idle clock: a standby has nothing to watch.
            if self._thread is None:
                self._thread = threading.Thread(
                    target=self._watch, args=(self._closed,), name="kconflict-guard", daemon=True
                )
                self._thread.start()
            stalled = self._stalled
        if stalled:
            self.check()

    @contextmanager
    def running(self, key: Hashable) -> Iterator[None]:
        try:
            task = asyncio.current_task()
        except RuntimeError:
            task = None
        self.beat()
        with self._lock:
            run = _Running(key, time.monotonic(), task)
            self._running[run] = None
        try:
            yield
        finally:
            with self._lock:
                del self._running[run]
                self._last_activity = time.monotonic()
            self.beat()

    def check(self) -> Health:
        """The present health. Whoever first sees it change logs that."""
        with self._lock:
            health = self._health()
            changed = self._stalled == health.ok and not self._closed.is_set()
            self._stalled = not health.ok
            running = list(self._running) if changed else []
        if changed and health.ok:
            log(logging.INFO, "Reconcile loop recovered", to=self._logger)
        elif changed:
            log(
                logging.ERROR,
                "Reconcile loop stalled",
                to=self._logger,
                reason=health.reason,
                stacks=_stacks(running),
            )
        return health

    def _quiet_for(self) -> float:
        """The age of the oldest reconcile, else of the last activity."""
        oldest = next(iter(self._running), None)
        since = oldest.since if oldest else self._last_activity
        return 0 if since is None else time.monotonic() - since

    def _health(self) -> Health:
        if self._last_activity is None:
            return Health(True, "The loop has not started yet.")
        quiet = self._quiet_for()
        if quiet < self._stall_after:
            return Health(True, "The loop is running.")
        if oldest := next(iter(self._running), None):
            return Health(False, f"The reconcile of {oldest.key} has run for {quiet:.1f} s.")
        return Health(False, f"No reconcile or heartbeat for {quiet:.1f} s.")

    def _watch(self, closed: threading.Event) -> None:
        while True:
            with self._lock:
                # During a stall, this is only the wait for the one after it.
                due = self._stall_after - (0 if self._stalled else self._quiet_for())
            if closed.wait(min(max(due, 0), 1)):
                return
            self.check()


def _stacks(running: list[_Running]) -> str:
    """Every thread's stack, and that of each reconcile which waits in a coroutine. No locals."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    parts = []
    for ident, frame in sys._current_frames().items():
        parts += [f"\nThread {names.get(ident, ident)}:\n", *traceback.format_stack(frame)]
    for run in running:
        if run.task is not None:
            stack = traceback.StackSummary.extract(_awaiting(run.task.get_coro()))
            parts += [f"\nTask reconciling {run.key}:\n", *stack.format()]
    return "".join(parts)


def _awaiting(coroutine: Any) -> Iterator[tuple[FrameType, int]]:
    # Task.get_stack() gives only the outermost frame of a suspended coroutine.
    while (frame := getattr(coroutine, "cr_frame", None)) is not None:
        yield frame, frame.f_lineno
        coroutine = coroutine.cr_await
