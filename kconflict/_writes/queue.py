"""First-in, first-out turns at one object, for the threads and event loops of a process.

Turns only save requests. It is the resourceVersion that keeps writes correct, so a writer that
could deadlock by waiting goes ahead without one.
"""

import asyncio
import os
import threading
from collections.abc import Hashable
from contextlib import suppress
from contextvars import ContextVar

from kconflict._concurrency import Lock
from kconflict._errors import Reentry

_lock = Lock()
# An ordered set of writers for each object that is being written. The first has the turn.
_queues: "dict[Hashable, dict[_Writer, None]]" = {}
# The objects whose callbacks this code runs inside. Each list is emptied when its callback
# returns, because a task that the callback started keeps a copy of the context.
_inside: ContextVar[tuple[list[Hashable], ...]] = ContextVar("kconflict.inside", default=())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_queues.clear)  # The parent's writers do not exist here.


class _Thread:
    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self._gate = threading.Lock()
        self._gate.acquire()

    def wake(self) -> bool:
        self._gate.release()
        return True

    async def wait(self, timeout: float) -> bool:
        return self._gate.acquire(timeout=min(timeout, threading.TIMEOUT_MAX))


class _Task:
    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self._loop = asyncio.get_running_loop()
        self._gate = asyncio.Event()

    def wake(self) -> bool:
        with suppress(RuntimeError):  # Its loop is closed, so it will never take the turn.
            self._loop.call_soon_threadsafe(self._gate.set)
            return True
        return False

    async def wait(self, timeout: float) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(min(timeout, threading.TIMEOUT_MAX)):
                return await self._gate.wait()
        return False


_Writer = _Thread | _Task


class Turn:
    """A place in the queue at `key`, from `wait` until `leave`."""

    def __init__(self, key: Hashable, *, is_async: bool) -> None:
        self._key = key
        self._me = _Task() if is_async else _Thread()

    async def wait(self, timeout: float) -> bool:
        """False if `timeout` passes before the turn comes."""
        enclosing = [held for callback in _inside.get() for held in callback]
        if self._key in enclosing:
            raise Reentry(
                "A write began inside the mutate or only_if of a write to the same object, and "
                "would conflict with it for ever. Make both edits in one mutate."
            )
        # Two nested writes in opposite order would each wait for the other.
        must_wait = not enclosing and _join(self._key, self._me)
        return not must_wait or await self._me.wait(max(timeout, 0))

    def leave(self) -> None:
        _leave(self._key, self._me)


class CallingBack:
    """Marks the time in which the user's code runs within the turn at `key`."""

    def __init__(self, key: Hashable) -> None:
        self._callback = [key]

    def __enter__(self) -> None:
        self._token = _inside.set((*_inside.get(), self._callback))

    def __exit__(self, *exc_info: object) -> None:
        self._callback.clear()
        _inside.reset(self._token)


def _join(key: Hashable, me: _Writer) -> bool:
    """Whether there is anyone to wait for."""
    with _lock:
        queue = _queues.setdefault(key, {})
        # Blocking this thread would also stop the event loop of a writer who is ahead.
        if isinstance(me, _Thread) and any(other.thread == me.thread for other in queue):
            return False
        queue[me] = None
        return len(queue) > 1


def _leave(key: Hashable, me: _Writer) -> None:
    with _lock:
        queue = _queues.get(key, {})
        if me not in queue:
            return
        had_turn = next(iter(queue)) is me
        del queue[me]
        while had_turn and queue and not (first := next(iter(queue))).wake():
            del queue[first]
        if not queue:
            del _queues[key]
