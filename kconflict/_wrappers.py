"""Wrap each client's seam, and kopf's call of a handler, so that the follow-up sees them.

A seam is the one method that all of a client's requests pass through. Only modules that the user
has imported are wrapped. A wrapper is never removed, because another library may have wrapped it in
turn. Wrappers only observe, except that kopf's also swaps handlers for `kconflict.kopf.install()`.

A "watcher" here is a `DowngradePolicy` with the follow-up on. Kubernetes watches are in `lists`.
"""

import sys
import weakref
from collections.abc import Callable
from typing import Any

from kconflict._clients.base import wrap_once
from kconflict._clients.registry import LIBRARIES
from kconflict._clients.resends import wrap_http_libraries
from kconflict._clients.seams import Seam, SeenRequest
from kconflict._concurrency import Lock
from kconflict._follow_up import traffic
from kconflict._follow_up.callers import passing_caller_on
from kconflict._follow_up.table import TABLE
from kconflict._kopf import handlers

WATCHERS: weakref.WeakSet[Any] = weakref.WeakSet()
_lock = Lock()
_wrappers: weakref.WeakSet[Any] = weakref.WeakSet()
_modules_seen = 0  # How many modules were loaded at the last `start`.
# For each wrapped seam: its class, its method's name, and our wrapper.
_in_place: dict[Seam, tuple[object, str, object]] = {}


def look(sent: int, describe: Callable[[], SeenRequest]) -> None:
    """Show one finished request to the follow-up, if that is on. Never raises."""
    if WATCHERS:
        try:
            traffic.saw(describe(), sent)
        except Exception:  # Never fail the user's request. At worst, a retry goes unseen.
            return


def start(watcher: object) -> None:
    """Wrap the clients that are loaded, and keep the wrappers active while `watcher` lives."""
    global _modules_seen
    with _lock:
        WATCHERS.add(watcher)
        modules = len(sys.modules)
        wrap_http_libraries()
        wrapped = [_wrap(seam) for library in LIBRARIES for seam in library.seams]
        _modules_seen = modules if all([*wrapped, _wrap(handlers.SEAM), _wrap(_KR8S_PORTAL)]) else 0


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


def wrap_kopf() -> None:
    with _lock:
        _wrap(handlers.SEAM)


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


# Sync kr8s sends every request from a thread of its own, whose stack has none of the user's code.
_KR8S_PORTAL = Seam("kr8s._async_utils", "Portal", "call", lambda call, _: passing_caller_on(call))
