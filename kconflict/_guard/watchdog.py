"""Notice that a loop has stopped, and say where."""

import asyncio
import logging
import queue
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from types import FrameType
from typing import Any

from kconflict._concurrency import Lock, in_forked_child
from kconflict._own_log import log

_LONGEST_FLUSH = 5
_Lines = queue.SimpleQueue[Callable[[], None] | None]  # None ends them.
_Stack = list[tuple[FrameType, int]]

# One for all guards: a signal handler may enter it again, and a forked child finds it free.
_lock = Lock()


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
    """Any caller may notice a change, but only the watching thread logs it.

    So a probe is answered while a log handler blocks, and from a signal handler that has
    interrupted one.
    """

    def __init__(self, stall_after: float, logger: Any) -> None:
        self._stall_after = stall_after
        self._logger = logger
        self._running: dict[_Running, None] = {}  # Oldest first.
        self._last_activity: float | None = None
        self._stalled = False
        self._closed = False
        self._lines: _Lines = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._lacks_thread = False
        self._inherited = False  # From the parent process, and not used here yet.
        _watchdogs.add(self)

    def open(self) -> None:
        with _lock:
            if self._closed:
                self._closed, self._lines = False, queue.SimpleQueue()
                self._thread = self._last_activity = None

    def close(self) -> None:
        with _lock:
            if self._closed:
                return
            self._closed, thread, lines = True, self._thread, self._lines
        lines.put(None)
        if thread is None:
            self._watch(lines)  # Only for what is still to be logged.
        elif thread.is_alive():
            thread.join(_LONGEST_FLUSH)

    def beat(self) -> None:
        with _lock:
            self._last_activity, self._inherited = time.monotonic(), False
        # Started by the first activity, as is the idle clock: a standby has nothing to watch.
        self._start()
        if self._stalled:
            self.check()

    @contextmanager
    def running(self, key: Hashable) -> Iterator[None]:
        try:
            task = asyncio.current_task()
        except RuntimeError:
            task = None
        self.beat()
        run = _Running(key, time.monotonic(), task)
        try:
            with _lock:
                self._running[run] = None
            yield
        finally:
            with _lock:
                self._last_activity = time.monotonic()
                self._running.pop(run, None)
            self.beat()

    def check(self) -> Health:
        with _lock:
            started, (quiet, oldest) = self._last_activity is not None, self._quiet()
            stalled = quiet >= self._stall_after
            changed, self._stalled = self._stalled != stalled, stalled
            if changed and not self._closed:
                self._lines.put(self._stall(quiet, oldest) if stalled else self._recovery)
        if stalled:
            return Health(False, _reason(quiet, oldest))
        return Health(True, "The loop is running." if started else "The loop has not started yet.")

    def after_fork(self) -> None:
        """The child has none of its parent's threads, so their reconciles would never end."""
        self._running, self._lines = {}, queue.SimpleQueue()
        self._thread, self._stalled, self._inherited = None, False, True
        if self._last_activity is not None:
            self._start()

    def _quiet(self) -> tuple[float, _Running | None]:
        """The oldest reconcile and its age, else the age of the last activity."""
        oldest = next(iter(self._running), None)
        since = oldest.since if oldest else self._last_activity
        return 0 if since is None else time.monotonic() - since, oldest

    def _stall(self, quiet: float, oldest: _Running | None) -> Callable[[], None]:
        """Notes where everything is now, and leaves the slow part to whoever logs it."""
        frames = sys._current_frames().items()
        threads = {ident: list(traceback.walk_stack(frame))[::-1] for ident, frame in frames}
        tasks = {
            run: list(_awaiting(run.task.get_coro())) for run in list(self._running) if run.task
        }
        return lambda: log(
            logging.ERROR,
            "Reconcile loop stalled",
            to=self._logger,
            reason=_reason(quiet, oldest),
            stacks=_stacks(threads, tasks),
        )

    def _recovery(self) -> None:
        log(logging.INFO, "Reconcile loop recovered", to=self._logger)

    def _start(self) -> None:
        with _lock:
            if self._thread is not None or self._closed:
                return
            self._thread = thread = threading.Thread(
                target=self._watch, args=(self._lines,), name="kconflict-guard", daemon=True
            )
        try:
            thread.start()
        except Exception as error:  # The loop goes on, and its next activity tries again.
            self._thread, said, self._lacks_thread = None, self._lacks_thread, True
            if not said:
                log(logging.ERROR, "Could not start a thread", to=self._logger, reason=str(error))

    def _watch(self, lines: _Lines) -> None:
        while (line := self._next(lines)) is not None:
            try:
                line()
            except Exception:  # As logging does for a handler. The next stall has to be seen.
                traceback.print_exc()

    def _next(self, lines: _Lines) -> Callable[[], None] | None:
        """The next line to log. None once there is nothing more to watch."""
        while True:
            with _lock:
                # During a stall, this is only the wait for the one after it.
                due = self._stall_after - (0 if self._stalled else self._quiet()[0])
            with suppress(queue.Empty):
                return lines.get(timeout=min(max(due, 0), 1))
            with _lock:
                if self._inherited and _is_worker_process():
                    self._thread = self._last_activity = None
                    return None
            self.check()


_watchdogs: "weakref.WeakSet[Watchdog]" = weakref.WeakSet()


def _after_fork() -> None:
    for watchdog in list(_watchdogs):
        watchdog.after_fork()


in_forked_child(_after_fork)


def _is_worker_process() -> bool:
    """A child of multiprocessing runs a function of its own, and not its parent's loop."""
    multiprocessing = sys.modules.get("multiprocessing")
    return multiprocessing is not None and multiprocessing.parent_process() is not None


def _reason(quiet: float, oldest: _Running | None) -> str:
    if oldest:
        return f"The reconcile of {oldest.key} has run for {quiet:.1f} s."
    return f"No reconcile or heartbeat for {quiet:.1f} s."


def _stacks(threads: dict[int, _Stack], tasks: dict[_Running, _Stack]) -> str:
    """Every thread's stack, and that of each reconcile which waits in a coroutine. No locals."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    titled = [(f"Thread {names.get(ident, ident)}", stack) for ident, stack in threads.items()]
    titled += [(f"Task reconciling {run.key}", stack) for run, stack in tasks.items()]
    return "".join(
        f"\n{title}:\n" + "".join(traceback.StackSummary.extract(iter(stack)).format())
        for title, stack in titled
    )


def _awaiting(coroutine: Any) -> Iterator[tuple[FrameType, int]]:
    # Task.get_stack() gives only the outermost frame of a suspended coroutine.
    while (frame := getattr(coroutine, "cr_frame", None)) is not None:
        yield frame, frame.f_lineno
        coroutine = coroutine.cr_await
