"""Wrap the function through which kopf runs every handler."""

import inspect
import sys
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any

from kconflict._clients.seams import Method, Seam
from kconflict._follow_up.callers import Run
from kconflict._follow_up.table import TABLE

_adjust_handler: Callable[[Any], Any] | None = None


def handler_run(handler: str, uid: object) -> Hashable:
    """Return the key for the runs of one handler, as kopf prints it, on one object."""
    return "kopf", handler, uid


def handlers_in(registry: object) -> list[Any]:
    """Return every handler in one of kopf's `OperatorRegistry`."""
    parts = vars(registry).values()
    return [one for part in parts for one in getattr(part, "get_all_handlers", tuple)()]


def adjust_with(adjust: Callable[[Any], Any]) -> bool:
    """Have kopf run `adjust(handler)` in place of each handler, while `SEAM` is wrapped.

    Returns False if this release of kopf lacks the function that has to be wrapped.
    """
    global _adjust_handler
    invoke = getattr(sys.modules.get(SEAM.module), SEAM.method, None)
    if not inspect.isfunction(invoke) or "handler" not in inspect.signature(invoke).parameters:
        return False
    _adjust_handler = adjust
    return True


def _watched_handlers(invoke_handler: Method) -> Method:
    """Wrap kopf's `invoke_handler`, to note which handler is running and that it succeeds."""

    async def watched(*args: Any, **kwargs: Any) -> Any:
        if _adjust_handler is not None:
            kwargs["handler"] = _adjust_handler(kwargs["handler"])
        handler, uid = kwargs.get("handler"), None
        with suppress(Exception):  # An activity has no object.
            uid = kwargs["cause"].body["metadata"]["uid"]
        with Run(("kopf", uid), getattr(handler, "id", None)):
            result = await invoke_handler(*args, **kwargs)
            # Skip on.event handlers: they never retry, and can share a change handler's name.
            if type(handler).__name__ != "WatchingHandler":
                with suppress(Exception):  # Or kopf would repeat a handler that has succeeded.
                    TABLE.succeeded(handler_run(str(handler), uid))
        return result

    return watched


SEAM = Seam("kopf._core.actions.execution", "", "invoke_handler", _watched_handlers)
