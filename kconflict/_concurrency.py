"""What threads and coroutines need, so that the rest can be written once for both."""

import inspect
import os
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


class Lock:
    """Re-entrant, as a signal handler or a finalizer may log. Free again in a forked child."""

    def __init__(self) -> None:
        self._renew()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._renew)

    def _renew(self) -> None:
        self._inner = threading.RLock()

    def __enter__(self) -> None:
        self._inner.acquire()

    def __exit__(self, *exc_info: object) -> None:
        self._inner.release()


def run_sync(work: Coroutine[Any, Any, T]) -> T:
    """Run the shared coroutine on a sync client, which blocks in place of every await."""
    try:
        work.send(None)
    except StopIteration as finished:
        return finished.value  # type: ignore[no-any-return]
    except RuntimeError as error:
        # Python wraps a StopIteration that leaves a coroutine, such as next() raises in a mutate.
        if error.args != ("coroutine raised StopIteration",) or error.__cause__ is None:
            raise
        original = error.__cause__
    else:
        raise AssertionError("A sync write tried to yield to an event loop.")
    raise original


async def resolved(value: Any) -> Any:
    return await value if inspect.iscoroutine(value) else value
