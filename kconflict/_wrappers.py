"""Wrap the clients' seams and kopf's for as long as something needs that, and then put them back.

This is the only module that changes them. It touches no HTTP library, and imports no client.
"""

import sys
import weakref
from collections import Counter
from collections.abc import Callable
from enum import Enum
from types import FunctionType
from typing import Any

from kconflict._clients import seams
from kconflict._clients.registry import LIBRARIES
from kconflict._clients.seams import Method, wrap_once
from kconflict._concurrency import Lock
from kconflict._follow_up import traffic
from kconflict._kopf import handlers

_CLIENTS = tuple(seam for library in LIBRARIES for seam in library.seams)


class Need(Enum):
    """A reason to wrap. Its value is the seams that it takes."""

    FOLLOW_UP = (*_CLIENTS, handlers.SEAM)
    RESENDS = tuple(seam for seam in _CLIENTS if seam.sees_resends)
    REQUEUES = (handlers.SEAM,)


_lock = Lock()
_users = Counter[Need | Callable[[], Need]]()
_wrappers = weakref.WeakSet[Method]()
_in_place: list[tuple[object, str, object]] = []  # Each class, its seam, and what that should be.
_not_imported: list[str] = []  # The modules of the needed seams that are not loaded yet.


def hold(user: object, need: Need | Callable[[], Need]) -> Callable[[], object]:
    """Wrap the seams of `need` until `user` is collected, or the returned function is called.

    A need that can change is given as a function. Call `refresh` when it has changed.
    """

    def count(change: int) -> None:
        with _lock:
            _users[need] += change
            if _users[need] == max(change, 0):  # It is the first user, or the last.
                refresh()
            elif change > 0:
                mend()

    count(1)
    release = weakref.finalize(user, count, -1)
    release.atexit = False  # The program's own exit hooks may still retry a write.
    return release


def has_async_client() -> bool:
    return any(seam.module in sys.modules for seam in Need.RESENDS.value)


def mend() -> None:
    """Replace any wrapper that has gone, as happens when a test's `mock.patch` ends."""
    if any(getattr(holder, name, None) is not method for holder, name, method in _in_place):
        refresh()


def refresh() -> None:
    """Wrap each seam that is needed and loaded, and put the others back."""
    global _in_place, _not_imported
    with _lock:
        needs = {need() if callable(need) else need for need in +_users}
        seams.observer = traffic.saw if Need.FOLLOW_UP in needs else None
        in_place: list[tuple[object, str, object]] = []
        not_imported = []
        for seam in Need.FOLLOW_UP.value:
            module = sys.modules.get(seam.module)
            # Wrap the class. A wrapper on an instance would bind a ref's copies to the original.
            holder = getattr(module, seam.class_name, None) if seam.class_name else module
            if not any(seam in need.value for need in needs):
                _put_back(holder, seam.method)
            elif not hasattr(holder, seam.method):
                not_imported.append(seam.module)
            else:
                method = wrap_once(holder, seam.method, seam.wrap, _wrappers)
                in_place.append((holder, seam.method, method))
        if needs == {Need.RESENDS} and in_place:
            not_imported = []  # Spare each decorated call the watcher: one such client is enough.
        _in_place, _not_imported = in_place, not_imported
        if bool(not_imported) != (_ImportWatcher in sys.meta_path):
            # Make a new list, as another thread may be going through this one.
            others = [finder for finder in sys.meta_path if finder is not _ImportWatcher]
            sys.meta_path = [_ImportWatcher, *others] if not_imported else others


def _put_back(holder: object, name: str) -> None:
    """Remove our wrapper, unless another library's is above it. Ours then only passes calls on."""
    method = getattr(holder, name, None)
    # Test the type, as a proxy of wrapt's is equal to what it wraps.
    if type(method) is FunctionType and method in _wrappers:
        setattr(holder, name, vars(method)["__wrapped__"])


class _ImportWatcher:
    """Wraps a client that is imported after set-up, before it can send anything. Finds nothing.

    A seam's module is never the last of its package to be imported, so the next import notices it.
    """

    @staticmethod
    def find_spec(*_args: Any, **_kwargs: Any) -> None:
        if any(module in sys.modules for module in _not_imported):
            refresh()
