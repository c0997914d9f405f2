"""Tell the retry of a refused write from another write, by the user's code that sends each.

A call path is the user's lines on a stack, innermost first. Take this program:

    1  def save(obj): api.replace(obj)
    2  def reconcile():
    3      try: save(edited)
    4      except ApiException: log.exception("Update failed")
    5      save(heartbeat)

The code that met the conflict is the path from the refused request out to the function that caught
the error: (1, 3). A later write is its retry if the write's own path starts with that. The write of
the next `reconcile()` does, whoever calls it. The heartbeat, whose path starts (1, 5), does not.
"""

import functools
import sys
from contextvars import ContextVar
from typing import Any, NamedTuple

from kconflict import _stack
from kconflict._clients.base import Method
from kconflict._clients.registry import LIBRARIES
from kconflict._stack import TASK_START, CallPath, Frame

# Frames in these packages are not the user's code.
_LIBRARY_PACKAGES = frozenset(
    {"anyio", "kconflict", "pydantic", "tenacity", "urllib3", *sys.stdlib_module_names}.union(
        *((*library.packages, *library.http_libraries) for library in LIBRARIES)
    )
)
_NO_USER_CODE = (TASK_START,)

# The caller that waits while a client sends its request from another thread. The list has one item
# during the call, and is then emptied, because a copy of the context can outlive the call.
_waiting_caller: ContextVar[list[tuple[Frame, BaseException | None]]] = ContextVar(
    "kconflict.caller"
)


class Writer(NamedTuple):
    """The code behind a successful write."""

    path: CallPath
    handling: tuple[CallPath, ...] = ()  # The paths of the object's 409s that it is handling.

    def retries(self, met_by: CallPath) -> bool:
        """Return whether this write counts as the retry of a conflict that `met_by` has met.

        It also counts if either code cannot be seen: the write has no frame of the user's, or
        `met_by` is empty.
        """
        if self.path == _NO_USER_CODE:
            return True
        return any(path[: len(met_by)] == met_by for path in (self.path, *self.handling))


# Stands for a write whose stack was not looked at. It is the retry of no code that is known.
UNSEEN_WRITER = Writer(())


def current_caller() -> tuple[CallPath, BaseException | None]:
    """Return the path of the code that makes the current request, and the error it is handling."""
    frame, handled = next(iter(_waiting_caller.get(())), (_stack.caller(), sys.exception()))
    return interned(_stack.call_path(frame, _LIBRARY_PACKAGES)), handled


def passing_caller_on(call: Method) -> Method:
    """Wrap a method that runs a request in another thread, so that its caller can still be seen."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        waiting = [(_stack.caller(), sys.exception())]
        token = _waiting_caller.set(waiting)
        try:
            return call(*args, **kwargs)
        finally:
            waiting.clear()
            _waiting_caller.reset(token)

    return wrapper


def up_to_catcher(request: CallPath, caught: BaseException) -> CallPath:
    """Return the code that met a conflict: the request's path, out to where it was caught."""
    return _stack.path_to_catcher(request, caught, _LIBRARY_PACKAGES)


def line_that_called_client(error: BaseException) -> CallPath:
    """Return the code that met a conflict whose request was not seen: only its innermost line.

    The rest of a traceback can be from other threads and tasks, which no retry's path would have.
    """
    return _stack.innermost_line(error, _LIBRARY_PACKAGES)


@functools.lru_cache(maxsize=256)
def interned(path: CallPath) -> CallPath:
    """Return a shared copy of `path`, as thousands of conflicts can come from the same code."""
    return path
