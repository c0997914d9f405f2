"""Keep objects out of the frames of a traceback, whose locals Sentry and rich print."""

import functools
import gc
import inspect
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

C = TypeVar("C", bound=type)


def without_locals(cls: C) -> C:
    """An exception that leaves a public method of `cls` keeps its frames, but not their locals."""
    for name, member in list(vars(cls).items()):
        if isinstance(member, classmethod):
            setattr(cls, name, classmethod(_clearing(member.__func__)))
        elif inspect.isfunction(member) and not name.startswith("_"):
            setattr(cls, name, _clearing(member))
    return cls


def _clearing(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        handled = sys.exception()
        try:
            return method(*args, **kwargs)
        except BaseException as error:
            del args, kwargs
            _clear(error, {id(handled)})
            raise

    @functools.wraps(method)
    async def call_async(*args: Any, **kwargs: Any) -> Any:
        handled = sys.exception()
        try:
            return await method(*args, **kwargs)
        except BaseException as error:
            del args, kwargs
            _clear(error, {id(handled)})
            raise

    return call_async if inspect.iscoroutinefunction(method) else call


def _clear(error: BaseException, spared: set[int]) -> None:
    waiting: list[object] = [error]
    while waiting:
        one = waiting.pop()
        if not isinstance(one, BaseException) or id(one) in spared:
            continue
        spared.add(id(one))
        for frame, _ in traceback.walk_tb(one.__traceback__):
            # Only a finished frame is tracked. Clearing a suspended one would end its coroutine.
            if gc.is_tracked(frame):
                with suppress(RuntimeError):
                    frame.clear()
        members = one.exceptions if isinstance(one, BaseExceptionGroup) else ()
        waiting += [one.__cause__, one.__context__, *members]
