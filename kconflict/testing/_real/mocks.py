"""Give a module that is imported anew the mocks that a test has put on its earlier copy."""

import enum
import functools
import gc
import importlib
import operator
import os
import re
import sys
from collections import UserDict, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from importlib.machinery import SourceFileLoader
from types import FunctionType, ModuleType
from typing import Any
from unittest import mock

_TEST_CODE = re.compile(r"(^|[._])(unit|conf)?tests?($|[._])")  # Such as unittest.mock or test_a.
_ABSENT = object()


class Mocks:
    """The mocks that are in force now, for the `earlier` modules."""

    def __init__(self, earlier: dict[str, ModuleType]) -> None:
        self._earlier = earlier
        self._by_file = {_file_of(module): module for module in earlier.values()}
        self._targets: dict[int, Any] = {}
        self._keys: dict[int, set[Any]] = defaultdict(set)  # What is patched in each target.
        self._met: set[int] = set()
        for target, key in _patches() if earlier else ():
            if target is not os.environ and target is not sys.modules:
                self._targets[id(target)] = target
                self._keys[id(target)].add(key)

    def apply_at_import(self, undo: ExitStack) -> None:
        """Until `undo` closes, give each new copy of a module its mocks as it is imported."""
        plain = SourceFileLoader.exec_module

        def execute(loader: SourceFileLoader, new: ModuleType) -> None:
            if (old := self._by_file.get(_file_of(new))) is None or old is new:
                plain(loader, new)
                return
            names = _Names(self, old, new) if self._targets else None
            exec(loader.get_code(new.__name__), vars(new), names)  # type: ignore[arg-type]
            for key in self._keys[id(old)]:
                # To import a submodule later would bind its name over the mock.
                if (name := f"{new.__name__}.{key}") in self._earlier:
                    importlib.import_module(name)
            self.carry(old, new)

        if self._earlier:
            undo.enter_context(mock.patch.object(SourceFileLoader, "exec_module", execute))

    def refuse_if_dropped(self) -> None:
        """Raise for a mock on an object that the new modules have no place for."""
        unmet = {n: target for n, target in self._targets.items() if n not in self._met}
        # A module or a class of a library is never left behind, so it needs no search.
        has_instance = not all(isinstance(one, type | ModuleType) for one in unmet.values())
        for name, old in self._earlier.items() if unmet else ():
            new = sys.modules.get(name, old)
            if new is old and id(old) not in self._met:
                continue
            left_behind = _held_by(old) - _held_by(new) if has_instance else set()
            for number, target in unmet.items():
                owner = target if isinstance(target, type | ModuleType) else type(target)
                home = owner.__name__ if isinstance(owner, ModuleType) else owner.__module__
                if home == name or number in left_behind:
                    raise MockDropped(
                        f"run_kopf imports {name} anew, and cannot keep the mock on "
                        f"{owner.__name__}.{min(map(str, self._keys[number]))}. Put it on a "
                        "function or a class at the top level of a module."
                    )

    def carry(self, old: object, new: object, only: str | None = None) -> None:
        """Set in `new`, and in what it holds, each mock that is at the same place in `old`."""
        pairs, seen = [(old, new, only)], set()
        while pairs:
            old, new, only = pairs.pop()
            self._met.add(id(old))
            olds, news, patched = _parts(old), _parts(new), self._keys[id(old)]
            for key in [only] if only else {*olds, *patched}:
                was, fresh = olds.get(key, _ABSENT), news.get(key, _ABSENT)
                if key in patched and was is _ABSENT and not isinstance(old, dict):
                    was = getattr(old, key, _ABSENT)  # It is in a slot, or has been deleted.
                if key in patched or (was is not fresh and self._has_to_stay(was, fresh)):
                    self._met.add(id(was))
                    _put(new, key, was)
                elif was is not fresh and _is_alike(was, fresh) and id(was) not in seen:
                    seen.add(id(was))
                    pairs.append((was, fresh, None))

    def _has_to_stay(self, was: Any, fresh: Any) -> bool:
        kind = type(was)
        origin = was.__module__ if issubclass(kind, type | FunctionType) else kind.__module__
        if origin not in self._earlier and _TEST_CODE.search(origin or ""):
            return True  # The test has assigned it.
        if issubclass(kind, type):  # A mock's side effect or result may be of this class.
            is_same = getattr(fresh, "__qualname__", "") == was.__qualname__
            return bool(self._targets) and is_same and issubclass(was, BaseException | enum.Enum)
        # An object that is made on first use has no new copy yet.
        held = gc.get_referents(was) if kind.__name__ == "_lru_cache_wrapper" else []
        held += gc.get_referents(*(one for one in held if type(one) is dict))
        if not _is_alike(was, fresh) and not issubclass(kind, ModuleType):
            held.append(was)
        found = self._targets.keys() & map(id, held)
        self._met |= found
        return bool(found)


class MockDropped(RuntimeError):
    """A mock cannot be kept."""


class _Names(UserDict[str, Any]):
    """A module's names while it is imported, so that its own top level meets the mocks too."""

    def __init__(self, mocks: Mocks, old: ModuleType, new: ModuleType) -> None:
        self.data, self._carry = vars(new), functools.partial(mocks.carry, old, new)

    def __setitem__(self, name: str, value: Any) -> None:
        self.data[name] = value
        # Data gets its mocks at the end, as the module may still be filling it in.
        if callable(value) or isinstance(value, ModuleType):
            self._carry(name)


def _file_of(module: ModuleType) -> str:
    return os.path.realpath(getattr(module, "__file__", None) or "")


def _held_by(module: ModuleType) -> set[int]:
    """Return the ids of what a module holds, as in a closure, without going through another."""
    found, level = set[int](), list(vars(module).values())
    for _ in range(5):  # Any deeper, and a logger would lead to the test and all of its mocks.
        fresh = {id(one): one for one in level if id(one) not in found}
        found.update(fresh)
        level = gc.get_referents(*(one for one in fresh.values() if "__spec__" not in _parts(one)))
    return found


def _patches() -> Iterator[tuple[Any, Any]]:
    """Yield each object and key that unittest.mock or pytest has patched. Neither keeps a list."""
    monkeypatch: Any = getattr(sys.modules.get("pytest"), "MonkeyPatch", object())
    for one in gc.get_referrers(mock._patch, mock._patch_dict, monkeypatch):
        if type(one) is mock._patch and hasattr(one, "target"):
            yield one.target, one.attribute
        elif type(one) is mock._patch_dict and (before := vars(one)["_original"]) is not None:
            now = one.in_dict
            for key in {*before, *now} if isinstance(now, dict) else ():
                if now.get(key, _ABSENT) is not before.get(key, _ABSENT) or key in one.values:
                    yield now, key
        elif type(one) is monkeypatch:
            yield from (entry[:2] for entry in (*one._setattr, *one._setitem))


def _parts(item: Any) -> Mapping[Any, Any]:
    """Return what an object holds, without running any code of its own, as a proxy's."""
    if issubclass(type(item), dict):
        return dict(item)
    if issubclass(type(item), list | tuple):
        return dict(enumerate(item))
    with suppress(AttributeError):
        return dict(object.__getattribute__(item, "__dict__"))
    return {}


def _is_alike(was: object, fresh: object) -> bool:
    kind = type(was)
    return kind.__qualname__ == type(fresh).__qualname__ and not issubclass(kind, ModuleType)


def _put(holder: Any, key: Any, value: object) -> None:
    has_items = isinstance(holder, dict | list | tuple)
    if value is not _ABSENT:
        (operator.setitem if has_items else setattr)(holder, key, value)
    elif key in _parts(holder):
        (operator.delitem if has_items else delattr)(holder, key)
