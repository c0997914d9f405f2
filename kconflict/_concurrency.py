"""Locks, waits and a coroutine runner, which let threads and tasks share one copy of the code."""

import _thread
import asyncio
import os
import queue
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, Generic, TypeVar

K = TypeVar("K")
T = TypeVar("T")


def in_forked_child(callback: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):  # Windows has no fork.
        os.register_at_fork(after_in_child=callback)


class Lock(_thread.RLock):  # type: ignore[misc]
    """A lock for state that the whole process shares. It is free again in a forked child.

    It is re-entrant, as a signal handler or a finalizer may log. It is entered and left in C, so
    that an exception from a signal handler cannot strike in between and leave it held.
    """

    def __init__(self) -> None:
        in_forked_child(self._at_fork_reinit)  # type: ignore[attr-defined]


class BoundedMap(OrderedDict[K, T], Generic[K, T]):
    """A map of at most `limit` entries, which evicts the one that was put longest ago."""

    def __init__(self, limit: int) -> None:
        super().__init__()
        self.limit = limit

    def put(self, key: K, value: T) -> None:
        """Set `key`, and evict if needed. No lock is needed, as each step is atomic."""
        self.pop(key, None)
        self[key] = value
        if len(self) > self.limit:
            with suppress(KeyError):
                self.popitem(last=False)


class ThreadGate:
    """Lets one thread wait until another wakes it. A wake-up that comes early is kept."""

    is_served = True  # This and `is_cancelled` can change only in a `TaskGate`.
    is_cancelled = False

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self._wake_ups = queue.SimpleQueue[None]()

    def wake(self) -> None:
        self._wake_ups.put(None)

    async def wait(self, timeout: float) -> None:
        with suppress(queue.Empty):
            self._wake_ups.get(timeout=max(timeout, 0))


class TaskGate:
    """The equivalent of `ThreadGate` for an asyncio task."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self._loop = asyncio.get_running_loop()
        self._woken = asyncio.Event()
        self._task = asyncio.current_task()
        # Ignore earlier cancellations: the task may be writing as part of its clean-up.
        self._cancels = self._task.cancelling() if self._task else 0

    @property
    def is_cancelled(self) -> bool:
        """Whether the task was cancelled. It is true at once, before the task has run again."""
        return self._task is not None and self._task.cancelling() > self._cancels

    @property
    def is_served(self) -> bool:
        """Whether the task's event loop is running."""
        return self._loop.is_running()

    def wake(self) -> None:
        with suppress(RuntimeError):  # The loop is closed.
            if threading.get_ident() == self.thread:
                self._woken.set()
            else:
                self._loop.call_soon_threadsafe(self._woken.set)

    async def wait(self, timeout: float) -> None:
        timer = self._loop.call_later(timeout, self._woken.set)
        try:
            await self._woken.wait()
        finally:
            timer.cancel()
            self._woken.clear()


async def wait_until(
    gate: ThreadGate | TaskGate, ready: Callable[[], object], timeout: float, look_every: float
) -> bool:
    """Wait for `ready()`, and return False on a timeout. Check at each wake-up, and in between."""
    deadline = time.monotonic() + timeout
    while not ready():
        if (left := deadline - time.monotonic()) <= 0:
            return False
        await gate.wait(min(left, look_every))
    return True


async def sleep(seconds: float, *, is_async: bool) -> None:
    if is_async:
        await asyncio.sleep(seconds)
    else:
        time.sleep(seconds)


def run_sync(work: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that never suspends, without an event loop. A sync client blocks instead."""
    try:
        work.send(None)
    except StopIteration as finished:
        return finished.value  # type: ignore[no-any-return]
    except RuntimeError as error:
        # Unwrap a StopIteration, such as next() raises in a `mutate`. Python turns one that leaves
        # a coroutine into a RuntimeError.
        if error.args != ("coroutine raised StopIteration",) or error.__cause__ is None:
            raise
        original = error.__cause__
    else:
        raise AssertionError("A sync write tried to yield to an event loop.")
    raise original
