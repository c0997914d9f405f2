"""Repair what an exception from a signal handler does to an event loop, so that it can stop.

Python runs a handler between any two steps of the main thread, and `sys.exit()` or Ctrl-C raises
right there. Neither asyncio nor the clients are written for that. The deadline ends the elector's
block all the same, but two kinds of damage would still keep the process alive: the exit can be
swallowed, and a task can be left that `asyncio.run` waits for without end.
"""

import asyncio
import sys
import threading
from collections.abc import Coroutine, Iterator, Mapping
from typing import cast

EXITS = (KeyboardInterrupt, SystemExit)

# Of the loop, in which a task has to stand still. To take over a live one would break it, and after
# one step that could look the same by chance.
_ROUNDS = 10

# Each lost task is here with the task that runs the rest of its coroutine, until that has ended.
_stand_ins: dict[asyncio.Task[object], asyncio.Task[object]] = {}


def raise_swallowed_exit(error: BaseException) -> None:
    """Raise the exit that a client has turned into `error`. Call it outside any `except`.

    A cancel scope of anyio that was left half open raises a `RuntimeError` in its place, and a
    task group wraps it.
    """
    if threading.current_thread() is not threading.main_thread():
        return
    # While asyncio.run cleans up after an exit, that exit is the context of every new error.
    under_way = list(_chain(sys.exception(), set()))
    for link in _chain(error, set()):
        if isinstance(link, EXITS) and link not in under_way:
            raise link from None


def _chain(error: BaseException | None, seen: set[int]) -> Iterator[BaseException]:
    if error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
        for link in (error.__cause__, error.__context__, *members):
            yield from _chain(link, seen)


def rescue_lost_tasks(loop: asyncio.AbstractEventLoop) -> None:
    """Deliver the cancellation of each task that the loop will never run again.

    A task is lost if the exception struck while its next step was being queued, or was being taken
    from the queue. Any task can be: ours, a client's, or the one that has to end the block.
    """

    def look_again(suspects: Mapping[asyncio.Task[object], object], rounds: int) -> None:
        unmoved = {task: mark for task, mark in suspects.items() if _owed_step(task) == mark}
        if unmoved and rounds:
            loop.call_soon(look_again, unmoved, rounds - 1)  # After every step that is queued.
            return
        for task in unmoved.keys() - _stand_ins.keys():
            _rescue(task)

    look_again(
        {task: mark for task in asyncio.all_tasks(loop) if (mark := _owed_step(task))}, _ROUNDS
    )


def _owed_step(task: asyncio.Task[object]) -> tuple[object, int] | None:
    """If `task` is cancelled and its next step should be queued, a mark that any step changes."""
    if task.done() or not isinstance(task, asyncio.Future) or not task.cancelling():
        return None
    awaited = getattr(task, "_fut_waiter", None)
    is_owed = getattr(task, "_must_cancel", False) if awaited is None else awaited.done()
    return (awaited, task.cancelling()) if is_owed else None


def _rescue(task: asyncio.Task[object]) -> None:
    """Nothing can wake the task itself, so a new one takes over its coroutine."""

    def pass_on_the_ending(stand_in: asyncio.Task[object]) -> None:
        del _stand_ins[task]
        if task.done() or stand_in.cancelled():
            abandon(task)
        elif (error := stand_in.exception()) is not None:
            asyncio.Future.set_exception(task, error)
        else:
            asyncio.Future.set_result(task, stand_in.result())

    coroutine = cast(Coroutine[object, None, object], task.get_coro())
    context = task.get_context() if hasattr(task, "get_context") else None  # From Python 3.12.
    _stand_ins[task] = stand_in = asyncio.Task(coroutine, loop=task.get_loop(), context=context)
    stand_in.add_done_callback(pass_on_the_ending)
    stand_in.cancel()  # Before its first step, so that this raises where the coroutine waits.


def abandon(task: asyncio.Task[object]) -> None:
    """Mark `task` as cancelled without asking its coroutine, so that nobody waits for it."""
    asyncio.Future.cancel(task)
