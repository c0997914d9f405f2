"""What the handlers of `run_kopf` have done, for the verdict of a check."""

import dataclasses
import inspect
from collections import Counter
from typing import Any

from kconflict._stack import CallPath


def package_of_handler(handler: Any) -> str:
    """Return the top-level package of a handler's function, or "" if it names no module."""
    return (getattr(handler.fn, "__module__", None) or "").partition(".")[0]


@dataclasses.dataclass
class HandlerLog:
    """The record of one run. Handlers go by their ids."""

    registered: set[str] = dataclasses.field(default_factory=set)
    packages: set[str] = dataclasses.field(default_factory=set)  # Those of the ones that ran.
    ran: set[str] = dataclasses.field(default_factory=set)
    reruns: Counter[str] = dataclasses.field(default_factory=Counter)
    # By an object's plural and name, the last handler that gave kopf something to write to it.
    patched_by: dict[tuple[str, str], CallPath] = dataclasses.field(default_factory=dict)
    # The exceptions of the handlers that kopf will not run again.
    failed: dict[str, Exception] = dataclasses.field(default_factory=dict)
    # What `on.event` handlers raised at an object's latest event, by handler and object's uid.
    failed_events: dict[tuple[str, str], Exception] = dataclasses.field(default_factory=dict)

    def note_start(self, handler: Any, retries: int) -> None:
        self.ran.add(handler.id)
        self.packages.add(package_of_handler(handler))
        self.packages -= {"kopf", "kconflict"}
        self.reruns[handler.id] += retries > 0

    def note_patch(self, handler: Any, cause: Any) -> None:
        if code := getattr(inspect.unwrap(handler.fn), "__code__", None):
            line = (code.co_filename, code.co_firstlineno, code.co_qualname)
            self.patched_by[cause.resource.plural, cause.body.metadata.name] = (line,)
