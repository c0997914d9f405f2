"""Run the election's coroutines, each in a thread or each as a task.

There are no locks, so a signal handler, a fork or a stuck thread cannot leave one held. Whoever
changes something calls `notify`, and everyone in `until` looks again.
"""

import asyncio
import math
import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import cast

from kconflict._clients.registry import is_pending, refuse_pending
from kconflict._concurrency import TaskGate, ThreadGate, run_sync, wait_until

# A job is a part of the election that runs in the background.
Job = Callable[[], Coroutine[object, None, None]]
Callback = Callable[[], object]

_NAME = "kconflict-leader"
# Waiters look again this often, as a forked child that closes the event loop breaks the wake-ups.
_LONGEST_SLEEP = 1
_TIME_TO_CANCEL = 1  # Seconds for which the end of the block waits for our cancelled tasks.


class Driver(ABC):
    """Starts an election's jobs, and lets them wait. Only here do threads and tasks differ."""

    _gate: type[ThreadGate | TaskGate]  # The kind of gate at which jobs wait.

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._gates: set[ThreadGate | TaskGate] = set()  # One for each running call of `until`.

    @property
    def is_forked(self) -> bool:
        """Whether this is a copy of the election, in a child process."""
        return os.getpid() != self._pid

    def notify(self) -> None:
        """Wake every caller of `until`. Safe in any thread, and in a signal handler."""
        for gate in self._gates.copy():
            gate.wake()

    async def until(self, ready: Callable[[], object], timeout: float = math.inf) -> bool:
        """Wait until `ready()` is true. Return False if `timeout` passes first."""
        gate = self._gate()
        try:
            self._gates.add(gate)
            return await wait_until(gate, ready, timeout, _LONGEST_SLEEP)
        finally:
            self._gates.discard(gate)

    @abstractmethod
    def start(self, job: Job, then: Callback = lambda: None, *, restart: bool = False) -> None:
        """Run `job` in the background, and `then` however it ends.

        With `restart`, a job that is stopped from outside is run again from its beginning, so it
        has to keep its state elsewhere.
        """

    @abstractmethod
    async def call(self, name: str, callback: Callback) -> None:
        """Run one of the user's callbacks to its end."""

    def is_interruption(self, error: BaseException) -> bool:
        """Return whether an exception in a callback came from outside, and has to propagate."""
        return False

    def _finish(self, then: Callback) -> None:
        then()
        self.notify()


class ThreadDriver(Driver):
    """Runs each job in a daemon thread, which nothing can stop from outside."""

    _gate = ThreadGate

    def start(self, job: Job, then: Callback = lambda: None, *, restart: bool = False) -> None:
        def run() -> None:
            try:
                run_sync(job())
            finally:
                self._finish(then)

        threading.Thread(target=run, name=_NAME, daemon=True).start()

    async def call(self, name: str, callback: Callback) -> None:
        refuse_pending(callback(), f"{name} returned an awaitable. Use AsyncLeaderElector.")


class TaskDriver(Driver):
    """Runs each job as a task, on the event loop in which the block was entered."""

    _gate = TaskGate

    def __init__(self) -> None:
        super().__init__()
        self._loop = asyncio.get_running_loop()
        self._tasks: set[asyncio.Task[None]] = set()  # The loop holds its tasks only weakly.
        self._is_closed = False  # The block has ended, so no job is restarted any more.

    def notify(self) -> None:
        # Use the thread-safe call even on the loop's thread, to wake it from a signal handler.
        with suppress(RuntimeError):  # The loop is closed.
            self._loop.call_soon_threadsafe(super().notify)

    def start(self, job: Job, then: Callback = lambda: None, *, restart: bool = False) -> None:
        def ended(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            # kopf, asyncio.run and many a shutdown handler cancel every task that they can find.
            if restart and task.cancelled() and not (self._is_closed or self.is_forked):
                self.start(job, then, restart=True)
                return
            self._finish(then)
            if not task.cancelled():
                task.result()  # Raise any exception, so that the loop reports it.

        task = self._loop.create_task(job(), name=_NAME)
        task.add_done_callback(ended)
        self._tasks.add(task)

    async def call(self, name: str, callback: Callback) -> None:
        result = callback()
        # Do not wait for a task that the callback returns, as in `lambda: create_task(...)`.
        if is_pending(result) and not isinstance(result, asyncio.Task):
            await cast(Awaitable[object], result)

    def is_interruption(self, error: BaseException) -> bool:
        if isinstance(error, asyncio.CancelledError):
            task = asyncio.current_task()
            return task is not None and task.cancelling() > 0
        return isinstance(error, KeyboardInterrupt | GeneratorExit)

    async def close_after(self, last_job: Job) -> None:
        """Run `last_job` to its end, even if cancelled meanwhile, and leave no task behind."""
        cancellation = await outlast(last_job)
        self._is_closed = True
        for task in self._tasks:
            task.cancel()
        deadline = time.monotonic() + _TIME_TO_CANCEL
        cancellation = await outlast(
            lambda: self.until(lambda: not self._tasks, deadline - time.monotonic()), cancellation
        )
        if cancellation:
            raise cancellation


async def outlast(
    wait: Callable[[], Awaitable[object]], cancellation: BaseException | None = None
) -> BaseException | None:
    """Await `wait()` to its end, starting it again after each cancellation.

    Returns the last cancellation, for the caller to raise, or else the one that it was given.
    """
    while True:
        try:
            await wait()
            return cancellation
        except asyncio.CancelledError as error:
            cancellation = error
