"""Tell whether a write belongs to the same work as a refused one: by its lines, and by its run.

A call path is the user's lines on a stack, innermost first. Take this program:

    1  def save(obj): api.replace(obj)
    2  def reconcile():
    3      try: save(edited)
    4      except ApiException: log.exception("Update failed")
    5      save(heartbeat)

The code that met the conflict is the path from the refused request out to the function that caught
the error: (1, 3). A later write comes from the same lines if its own path starts with that. That of
the next `reconcile()` does, whoever calls it. The heartbeat's, which starts (1, 5), does not.
"""

import functools
import operator
import sys
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import takewhile

from kconflict import _stack
from kconflict._clients.registry import LIBRARIES
from kconflict._clients.seams import WAITING_CALLER
from kconflict._stack import CallPath

# Frames in these packages are not the user's code.
_LIBRARY_PACKAGES = frozenset(
    {"anyio", "kconflict", "pydantic", "tenacity", "urllib3", *sys.stdlib_module_names}.union(
        *((*library.packages, *library.http_libraries) for library in LIBRARIES)
    )
)


@dataclass(slots=True, eq=False)
class Run:
    """One run of a kopf handler, a `reconciling` block or a function under `retry_on_conflict`."""

    subject: Hashable = None  # The kopf object or the guard's key that the code is working for.
    handler: str | None = None  # The id of the kopf handler.


RUNNING = ContextVar("kconflict.run", default=Run())  # noqa: B039 (It is never changed.)


@contextmanager
def running(subject: Hashable = None, handler: str | None = None) -> Iterator[None]:
    """Make the block a `Run`. What is not given is that of the run around it."""
    outer = RUNNING.get()
    token = RUNNING.set(Run(subject or outer.subject, handler or outer.handler))
    try:
        yield
    finally:
        with suppress(ValueError):  # An abandoned coroutine is closed in another context.
            RUNNING.reset(token)


def current_caller() -> tuple[CallPath, BaseException | None]:
    """Return the path of the code that makes the current request, and the error it is handling."""
    frame, handled = next(iter(WAITING_CALLER.get(())), (_stack.caller(), sys.exception()))
    return _interned(_stack.call_path(frame, _LIBRARY_PACKAGES)), handled


def lines_up_to_catcher(request: CallPath, caught: BaseException) -> int:
    """Return how many lines of a request's path lead out to where its conflict was caught."""
    return len(_stack.path_to_catcher(request, caught, _LIBRARY_PACKAGES))


def common_lines(one: CallPath, other: CallPath) -> int:
    """Return how many lines two paths start with in common."""
    return sum(takewhile(bool, map(operator.eq, one, other)))


def line_that_called_client(error: BaseException) -> CallPath:
    """Return the code that met a conflict whose request was not seen: only its innermost line.

    The rest of a traceback can be from other threads and tasks, which no retry's path would have.
    """
    return _stack.innermost_line(error, _LIBRARY_PACKAGES)


@functools.lru_cache(maxsize=256)
def _interned(path: CallPath) -> CallPath:
    """Return a shared copy of `path`, as thousands of conflicts can come from the same code."""
    return path
