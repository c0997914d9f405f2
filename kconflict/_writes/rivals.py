"""Name the field managers behind a field, or behind the changes between two reads."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from kconflict._json.diff import Change, Path, same, steps, value_at
from kconflict._json.encode import Json

# The fields that the server changes with any write. Without /status, a write of the status changes
# the generation too.
_BOOKKEEPING = {("metadata", key) for key in ("resourceVersion", "managedFields", "generation")}


def is_only_bookkeeping(change: Change) -> bool:
    return all(path[:2] in _BOOKKEEPING for path in change.paths)


def is_only_the_status(change: Change, but_not: Iterable[Path]) -> bool:
    """Return whether `change` touches only the status, and none of the fields `but_not`."""
    paths = {path for path in change.paths if path[:2] not in _BOOKKEEPING}
    is_status = bool(paths) and all(path[0] == "status" for path in paths)
    return is_status and all(
        same(value_at(change.before, path), value_at(change.after, path)) for path in but_not
    )


def rivals_behind(change: Change) -> set[str]:
    """Return the managers that wrote between two reads, as far as managedFields shows."""
    old, new = change.before, change.after
    known = old["metadata"].get("managedFields") or []
    entries = new["metadata"].get("managedFields") or []
    # Go by who owns the changed fields. An entry's time has whole seconds only, so a busy rival's
    # entry can look untouched.
    changed = [steps(op["path"]) for op in change.operations if op["op"] != "remove"]
    rivals = {owner for path in changed for owner in owners_of(new, path)}
    # Also count entries with a new time. Do not compare their fields, as an entry shrinks when
    # someone else takes one.
    seen = {_stamp(entry) for entry in known}
    rivals |= {entry.get("manager") for entry in entries if _stamp(entry) not in seen}
    return {rival for rival in rivals if rival}


def _stamp(entry: Json) -> tuple[object, ...]:
    return tuple(entry.get(key) for key in ("manager", "operation", "subresource", "time"))


def owners_of(item: Json, path: Sequence[str], *, as_of: Json | None = None) -> set[str]:
    """Return the managers who own `path`, or else the nearest value around it that has an owner.

    `as_of` is another version of `item`, whose record of owners is to be used.
    """
    entries = (as_of or item)["metadata"].get("managedFields") or []
    depths = [(_owned_depth(entry, item, path), entry.get("manager")) for entry in entries]
    deepest = max((depth for depth, _ in depths), default=0)
    return {manager for depth, manager in depths if manager and depth == deepest > 0}


def _owned_depth(entry: Json, value: Any, path: Sequence[str]) -> int:
    """Return how many steps of `path` lead to a field that `entry` owns, or 0 if none do."""
    fields = entry.get("fieldsV1") or {}
    for depth, key in enumerate(path):
        if isinstance(value, list) and key.isdecimal() and int(key) < len(value):
            value = value[int(key)]
            name = next((name for name in fields if selects(name, value)), None)
        elif isinstance(value, dict) and key in value:
            value, name = value[key], f"f:{key}"
        else:
            return 0
        if name not in fields:
            return 0 if fields else depth
        fields = fields[name]
    return len(path)


def selects(name: str, element: Any) -> bool:
    """Return whether a name in managedFields refers to this element of a list.

    An element is named by its keys, as in `k:{"name":"web"}`, or by its value, as in `v:"web"`.
    """
    if name.startswith("k:") and isinstance(element, dict):
        return all(element.get(key) == item for key, item in json.loads(name[2:]).items())
    return name.startswith("v:") and json.loads(name[2:]) == element
