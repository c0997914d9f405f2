"""Notice that a reconcile loop has stalled, and log where each thread is."""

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

from kconflict import _stack
from kconflict._concurrency import Lock, in_forked_child
from kconflict._own_log import log
from kconflict._stack import Stack
from kconflict._worker import Worker

_LONGEST_FLUSH = 5  # Seconds for which `close` waits for the last lines.
# The watching thread is sent calls that each log one line, and None when the guard is closed.
_LogCall = Callable[[], None]
_Inbox = queue.SimpleQueue[_LogCall | None]

# Shared by all guards. A signal handler may enter it again, and a forked child finds it free.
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
class _Reconcile:
    """One `reconciling` block that has begun and not yet ended."""

    key: Hashable
    since: float
    task: "asyncio.Task[object] | None"  # A coroutine that waits is on no thread's stack.


class Watchdog:
    """Keeps the time of a loop's activity, and logs when the loop stalls and when it recovers.

    Any caller may notice a change, but only the watching thread logs it. So a probe is answered
    while a log handler blocks, and from a signal handler that has interrupted one.
    """

    def __init__(self, stall_after: float, logger: object) -> None:
        self._stall_after = stall_after
        self._logger = logger
        # The reconciles that are under way, as a set that keeps the oldest first.
        self._running: dict[_Reconcile, None] = {}
        # None until the loop first does something. Before that, there can be no stall.
        self._last_activity: float | None = None
        self._stalled = False  # The last verdict. Only a change of it is logged.
        self._closed = False
        # True in a forked child, until the child uses the guard itself.
        self._inherited = False
        self._worker = Worker[_LogCall | None]("kconflict-guard", self._watch)
        _watchdogs.add(self)
        # From Python 3.15, the first stack to be formatted imports modules. If our thread did that
        # during a fork, the child would get them half loaded, and could log no traceback.
        traceback.format_stack(limit=1)

    def open(self) -> None:
        """Make a closed watchdog usable again."""
        with _lock:
            if self._closed:
                self._closed, self._last_activity = False, None
                self._worker = self._worker.successor()

    def close(self) -> None:
        """Stop the thread, once it has logged the lines that are left."""
        with _lock:
            if self._closed:
                return
            self._closed, worker = True, self._worker
        worker.send(None)
        worker.serve_here()  # If there was no thread, log the remaining lines here.
        worker.join(_LONGEST_FLUSH)

    def beat(self) -> None:
        with _lock:
            self._last_activity, self._inherited = time.monotonic(), False
        # The thread starts only now, because a standby that has never led has nothing to watch.
        self._start()
        if self._stalled:
            self.check()

    @contextmanager
    def running(self, key: Hashable) -> Iterator[None]:
        """Track one reconcile for the length of a `with` block."""
        try:
            task = asyncio.current_task()
        except RuntimeError:
            task = None
        self.beat()
        run = _Reconcile(key, time.monotonic(), task)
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
        """Return the loop's health. If that has changed, queue a log line."""
        with _lock:
            started, (quiet, oldest) = self._last_activity is not None, self._quiet()
            stalled = quiet >= self._stall_after
            changed, self._stalled = self._stalled != stalled, stalled
            if changed and not self._closed:
                self._worker.send(self._stall(quiet, oldest) if stalled else self._recovery)
        if stalled:
            return Health(False, _reason(quiet, oldest))
        return Health(True, "The loop is running." if started else "The loop has not started yet.")

    def after_fork(self) -> None:
        """Forget the parent's reconciles, whose threads the child lacks, and start a new thread."""
        self._running, self._stalled, self._inherited = {}, False, True
        self._worker = self._worker.successor()
        if self._last_activity is not None:
            self._start()

    def _quiet(self) -> tuple[float, _Reconcile | None]:
        """Return the age of the oldest running reconcile, and that reconcile.

        If none is running, return the time since the last activity, and None.
        """
        oldest = next(iter(self._running), None)
        since = oldest.since if oldest else self._last_activity
        return 0 if since is None else time.monotonic() - since, oldest

    def _stall(self, quiet: float, oldest: _Reconcile | None) -> _LogCall:
        """Capture the stacks now, and return a call that formats and logs them later."""
        threads = _stack.of_threads()
        tasks = {
            run: _stack.of_coroutine(run.task.get_coro()) for run in list(self._running) if run.task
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
        """Start the watching thread. If that fails, the loop's next activity tries again."""
        if not self._closed:
            self._worker.start_or(self._say_no_thread)

    def _say_no_thread(self, error: Exception) -> None:
        log(logging.ERROR, "Could not start a thread", to=self._logger, reason=str(error))

    def _watch(self, lines: _Inbox) -> None:
        """Log each queued line until the guard is closed. Runs in the watching thread."""
        while (line := self._next(lines)) is not None:
            try:
                line()
            except Exception:  # Print it, as logging does, and go on watching.
                traceback.print_exc()

    def _next(self, lines: _Inbox) -> _LogCall | None:
        """Wait for the next line to log, checking for a stall meanwhile. Return None to stop."""
        while True:
            with _lock:
                # During a stall, wait a whole period, so as not to spin.
                due = self._stall_after - (0 if self._stalled else self._quiet()[0])
            with suppress(queue.Empty):
                return lines.get(timeout=min(max(due, 0), 1))
            with _lock:
                if self._inherited and _is_worker_process():
                    self._last_activity = None
                    self._worker.retire()
                    return None
            self.check()


_watchdogs: "weakref.WeakSet[Watchdog]" = weakref.WeakSet()


def _after_fork() -> None:
    for watchdog in list(_watchdogs):
        watchdog.after_fork()


in_forked_child(_after_fork)


def _is_worker_process() -> bool:
    """Return whether this is a `multiprocessing` child, which does not run its parent's loop."""
    multiprocessing = sys.modules.get("multiprocessing")
    return multiprocessing is not None and multiprocessing.parent_process() is not None


def _reason(quiet: float, oldest: _Reconcile | None) -> str:
    if oldest:
        return f"The reconcile of {oldest.key} has run for {quiet:.1f} s."
    return f"No reconcile or heartbeat for {quiet:.1f} s."


def _stacks(threads: dict[int, Stack], tasks: dict[_Reconcile, Stack]) -> str:
    """Format the stacks of all threads and waiting reconciles, without their variables."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    titled = [(f"Thread {names.get(ident, ident)}", stack) for ident, stack in threads.items()]
    titled += [(f"Task reconciling {run.key}", stack) for run, stack in tasks.items()]
    return "".join(
        f"\n{title}:\n" + "".join(traceback.StackSummary.extract(iter(stack)).format())
        for title, stack in titled
    )
