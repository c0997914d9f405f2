"""First-in, first-out turns at one object, for the threads and event loops of a process.

Turns only save requests. It is the server that keeps writes correct, so a writer that could
deadlock goes ahead without one, and one that seems to be gone is passed over.

A signal handler can raise between any two lines. So there is no lock, each step is one atomic
operation on a list or a dict, and no writer relies on another to clean up after itself.
"""

import inspect
import time
import weakref
from collections.abc import Callable, Coroutine, Hashable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

from kconflict._concurrency import TaskGate, ThreadGate, in_forked_child, wait_until
from kconflict._errors import Reentry

Writer = TypeVar("Writer")

# Seconds between checks, in case the writer ahead has gone without waking anyone.
_LOOK_EVERY = 0.5

# The queue of each object that is being written. The first ticket has the turn.
_queues: "dict[Hashable, list[QueueTicket[Any]]]" = {}
# The writes whose callbacks the current code runs inside. Each list is emptied when its callback
# returns, because a task that the callback started keeps a copy of the context.
_inside: "ContextVar[tuple[list[QueueTicket[Any]], ...]]" = ContextVar(
    "kconflict.inside", default=()
)

in_forked_child(_queues.clear)  # The parent's writers do not exist here.


class QueueTicket(Generic[Writer]):
    """One writer's place in the queue of the object `key`, from `join` until `leave`.

    After `lasts` seconds it counts as gone, whatever has become of its writer.
    """

    # The coroutine that makes the write. The turn ends when it does, for whatever reason.
    work: Coroutine[Any, Any, object]

    def __init__(self, writer: Writer, key: Hashable, lasts: float, *, is_async: bool) -> None:
        self._writer = weakref.ref(writer)  # A cycle would keep the writer's objects alive.
        self.gate = TaskGate() if is_async else ThreadGate()  # Where the writer waits.
        self._key = key
        self._expires = time.monotonic() + lasts
        self._queue: list[QueueTicket[Writer]] = []
        self._is_queued = False

    @property
    def is_first(self) -> bool:
        """Whether there is nobody to wait for. Asking removes any writer ahead that has gone."""
        while self._is_queued and (front := self._queue[:1]) and front[0] is not self:
            if not front[0].is_gone:
                return False
            front[0].leave()
        return True

    @property
    def is_gone(self) -> bool:
        """Whether the writer has left, or will never come back."""
        is_served = self.gate.is_served and time.monotonic() < self._expires
        return not (self._is_queued and self._is_working and is_served)

    @property
    def _is_working(self) -> bool:
        state = inspect.getcoroutinestate(self.work)
        return state in (inspect.CORO_RUNNING, inspect.CORO_SUSPENDED)

    def join(self) -> None:
        if self._is_queued:
            return
        enclosing = [one for callback in _inside.get() for one in callback if one._is_working]
        if any(ticket._key == self._key for ticket in enclosing):
            raise Reentry(
                "A write began inside the mutate or only_if of a write to the same object, and "
                "would conflict with it for ever. Make both edits in one mutate."
            )
        # A nested write skips the queue, as two of them in opposite order would deadlock.
        if not enclosing and not self._would_block_another():
            self._is_queued = True
            self._queue = _queues.setdefault(self._key, [])
            self._queue.append(self)
            # Put the queue back, in case its last writer has just removed it.
            _queues.setdefault(self._key, self._queue)

    def leave(self) -> None:
        self._is_queued, queue = False, self._queue
        with suppress(ValueError):
            queue.remove(self)
        if not queue and _queues.get(self._key) is queue:
            _queues.pop(self._key, None)
        for first in queue[:1]:
            # Put the queue back, in case this writer has only just joined it.
            _queues.setdefault(self._key, queue)
            first.gate.wake()

    async def wait(self, until: Callable[[], object], timeout: float) -> bool:
        """Wait for `until`, and return False on a timeout. Whoever fulfils it wakes the gate."""
        return await wait_until(self.gate, until, timeout, _LOOK_EVERY)

    def behind(self) -> list[Writer]:
        """Return the writers who wait for this one, in order. Empty if it is not at the front."""
        queue = self._queue[:]
        writers = (ticket._writer() for ticket in queue[1:])
        return list(filter(None, writers)) if queue[:1] == [self] else []

    def calling_back(self) -> list["QueueTicket[Writer]"]:
        """Mark the start of the user's callback. Emptying the returned list marks its end."""
        callback = [self]
        running = [other for other in _inside.get() if any(ticket._is_working for ticket in other)]
        _inside.set((*running, callback))
        return callback

    def _would_block_another(self) -> bool:
        """Return whether waiting would block another writer of the object that is on this thread.

        That is a task of the thread's event loop, or code that a signal handler has interrupted.
        """
        return isinstance(self.gate, ThreadGate) and any(
            other.gate.thread == self.gate.thread and not other.is_gone
            for other in _queues.get(self._key, [])[:]
        )
