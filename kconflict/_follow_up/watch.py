"""Wrap each client's seam, and kopf's call of a handler, so that the follow-up sees them.

A seam is the one method that all of a client's requests pass through. Only modules that the user
has imported are wrapped. A wrapper is never removed, because another library may have wrapped it in
turn. Wrappers only observe, except that kopf's also swaps handlers for `kconflict.kopf.install()`.

A "watcher" here is a `DowngradePolicy` with the follow-up on. Kubernetes watches are in `lists`.
"""

import inspect
import sys
import weakref
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any

from kconflict._clients.base import Look, Method, Seam, wrap_once
from kconflict._clients.registry import LIBRARIES
from kconflict._clients.resends import wrap_http_libraries
from kconflict._concurrency import Lock
from kconflict._follow_up.callers import passing_caller_on
from kconflict._follow_up.report import RUNNING_HANDLER
from kconflict._follow_up.table import TABLE
from kconflict._follow_up.traffic import WATCHERS, look

KOPF_SEAM = ("kopf._core.actions.execution", "invoke_handler")  # Every handler runs through it.

_lock = Lock()
_wrappers: weakref.WeakSet[Any] = weakref.WeakSet()
_modules_seen = 0  # How many modules were loaded at the last `start`.
# For each wrapped seam: its class, its method's name, and our wrapper.
_in_place: dict[Seam, tuple[object, str, object]] = {}
_adjust_handler: Callable[[Any], Any] | None = None


def start(watcher: object) -> None:
    """Wrap the clients that are loaded, and keep the wrappers active while `watcher` lives."""
    global _modules_seen
    with _lock:
        WATCHERS.add(watcher)
        modules = len(sys.modules)
        wrap_http_libraries()
        wrapped = [_wrap(seam) for library in LIBRARIES for seam in library.seams]
        _modules_seen = modules if all([*wrapped, _wrap(_KOPF), _wrap(_KR8S_PORTAL)]) else 0


def keep_up(watcher: object) -> None:
    """Wrap any client that was imported since `start`. Nearly free if nothing was imported."""
    if len(sys.modules) != _modules_seen or watcher not in WATCHERS:
        start(watcher)


def mend(watcher: object) -> None:
    """Put back any wrapper that has gone, as happens when a test's `mock.patch` ends."""
    in_place = tuple(_in_place.values())
    if any(getattr(holder, name, None) is not wrapper for holder, name, wrapper in in_place):
        start(watcher)


def stop(watcher: object) -> None:
    """Stop following for `watcher`, and drop its open conflicts without a report."""
    WATCHERS.discard(watcher)
    TABLE.forget(watcher)


def handler_run(handler: str, uid: object) -> Hashable:
    """Return the key for the runs of one handler, as kopf prints it, on one object."""
    return "kopf", handler, uid


def adjust_kopf_handlers(adjust: Callable[[Any], Any]) -> bool:
    """Have kopf run `adjust(handler)` in place of each handler.

    Returns False if this release of kopf lacks the function that has to be wrapped.
    """
    global _adjust_handler
    invoke = getattr(sys.modules.get(_KOPF.module), _KOPF.method, None)
    if not inspect.isfunction(invoke) or "handler" not in inspect.signature(invoke).parameters:
        return False
    with _lock:
        _adjust_handler = adjust
        _wrap(_KOPF)
    return True


def _wrap(seam: Seam) -> bool:
    """Wrap one seam, unless it is wrapped already or its module is not loaded.

    Returns False if it has to be tried again: the module is half imported, or a mock stands in.
    """
    if (module := sys.modules.get(seam.module)) is None:
        return True
    # Wrap the class. A wrapper on an instance would bind ObjectRef's copies to the original.
    holder = getattr(module, seam.class_name, None) if seam.class_name else module
    method = wrap_once(holder, seam.method, lambda real: seam.wrap(real, look), _wrappers)
    if method is None:
        return False
    _in_place[seam] = holder, seam.method, method
    return True


def _watched_handlers(invoke_handler: Method, _: Look) -> Method:
    """Wrap kopf's `invoke_handler`, to note which handler is running and that it succeeds."""

    async def watched(*args: Any, **kwargs: Any) -> Any:
        if _adjust_handler is not None:
            kwargs["handler"] = _adjust_handler(kwargs["handler"])
        wrap_http_libraries()  # The operator may have imported its client after `install()`.
        running = RUNNING_HANDLER.set(getattr(kwargs.get("handler"), "id", None))
        try:
            result = await invoke_handler(*args, **kwargs)
        finally:
            RUNNING_HANDLER.reset(running)
        with suppress(Exception):  # Never fail a handler that has succeeded.
            _saw_handler_succeed(kwargs["handler"], kwargs["cause"])
        return result

    return watched


def _saw_handler_succeed(handler: object, cause: object) -> None:
    # Skip on.event handlers: they never retry, and can share a change handler's name.
    if type(handler).__name__ != "WatchingHandler":
        body = getattr(cause, "body", {})  # An activity has no object.
        TABLE.succeeded(handler_run(str(handler), body.get("metadata", {}).get("uid")))


_KOPF = Seam(KOPF_SEAM[0], "", KOPF_SEAM[1], _watched_handlers)
# Sync kr8s sends every request from a thread of its own, whose stack has none of the user's code.
_KR8S_PORTAL = Seam("kr8s._async_utils", "Portal", "call", lambda call, _: passing_caller_on(call))
