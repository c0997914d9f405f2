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

import operator
import sys
from collections.abc import Hashable
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import takewhile

from kconflict import _stack
from kconflict._clients.registry import LIBRARIES
from kconflict._clients.seams import WAITING_CALLER
from kconflict._follow_up.report import shared
from kconflict._stack import CallPath

# Frames in these packages are not the user's code.
NOT_THE_USERS = frozenset(
    {"anyio", "kconflict", "pydantic", "tenacity", "urllib3", *sys.stdlib_module_names}.union(
        *((*library.packages, *library.http_libraries) for library in LIBRARIES)
    )
)


@dataclass(slots=True, eq=False)
class Run:
    """A `with` block around one run of a kopf handler, a guard's key or a decorated function."""

    subject: Hashable = None  # The kopf object or the guard's key that the code is working for.
    handler: str | None = None  # The id of the kopf handler.
    _outer: "Run | None" = None

    def __enter__(self) -> None:
        self._outer = outer = RUNNING.get()
        self.subject, self.handler = self.subject or outer.subject, self.handler or outer.handler
        RUNNING.set(self)

    def __exit__(self, *exc_info: object) -> None:
        # An abandoned coroutine is closed in another context, which has to stay as it is.
        if self._outer and RUNNING.get() is self:
            RUNNING.set(self._outer)
        self._outer = None  # Or tasks that each start the next would keep all runs alive.


RUNNING = ContextVar("kconflict.run", default=Run())  # noqa: B039 (It is never changed.)


def current_caller() -> tuple[CallPath, BaseException | None]:
    """Return the path of the code that makes the current request, and the error it is handling."""
    frame, handled = next(iter(WAITING_CALLER.get(())), (_stack.caller(), sys.exception()))
    return shared(_stack.call_path(frame, NOT_THE_USERS)), handled


def common_lines(one: CallPath, other: CallPath) -> int:
    """Return how many lines two paths start with in common."""
    return sum(takewhile(bool, map(operator.eq, one, other)))
