"""Guard a patch by the values that its edit depends on, in place of the resourceVersion."""

import re
from collections.abc import Sequence, Set
from typing import Any

from kconflict._address import Address
from kconflict._errors import BadEdit
from kconflict._json.diff import ABSENT, Change, Path, same, steps, value_at, walk
from kconflict._json.encode import go_json_for_test, is_comparable

Scope = frozenset[Path]

# Limits on a patch's tests, well under the server's 3 MB and 10,000 operations in all.
_MAX_BYTES, _MAX_TESTS = 1_000_000, 1_000
_POINTER = re.compile(r"(?:/(?:[^/~]|~[01])++)++")
_UID = ("metadata", "uid")


def parse_scope(scope: object) -> Scope:
    pointers = [scope] if isinstance(scope, str) else scope
    if not isinstance(pointers, Sequence | Set) or not all(isinstance(p, str) for p in pointers):
        raise TypeError('scope must be a JSON pointer such as "/spec", or a list of them.')
    if not pointers or not all(_POINTER.fullmatch(pointer) for pointer in pointers):
        raise ValueError(
            'scope takes JSON pointers such as "/spec" or "/metadata/labels/example.com~1app": a / '
            "before each key, and ~1 for a / or ~0 for a ~ within one."
        )
    return frozenset(map(steps, pointers))


def refuse_outside_scope(scope: Scope, change: Change, address: Address) -> None:
    for operation in change.operations:
        path = steps(operation["path"])
        if any(path[: len(inside)] == inside for inside in scope):
            continue
        # The operation may be on a parent of the scope, as when the first label adds `labels`.
        # Allow that if nothing else under the parent changes.
        below = {inside[len(path) :] for inside in scope if inside[: len(path)] == path}
        old, new = value_at(change.before, path), operation.get("value", ABSENT)
        is_parent = below and change.field_of(operation) == path
        if not (is_parent and same(_rest(old, below), _rest(new, below))):
            raise BadEdit(
                f"The edit of {address} changed {path[0]} outside its scope. Widen scope to all "
                "that it reads and edits. Nothing was written."
            )


def _rest(value: Any, scope: set[Path]) -> Any:
    """Return `value` without the paths in `scope`, and without the objects that leaves empty."""
    if () in scope or value is None:
        return ABSENT
    if not isinstance(value, dict) or not scope:
        return value
    rests = {
        key: _rest(item, {at[1:] for at in scope if at[0] == key}) for key, item in value.items()
    }
    return {key: rest for key, rest in rests.items() if rest is not ABSENT} or ABSENT


def guarded_values(change: Change, scope: Scope) -> dict[Path, Any] | None:
    """Return the values that a patch has to test for, or None if the server cannot compare them."""
    # Also guard what the patch touches, which is more than the scope if it adds a parent.
    paths = sorted({_UID, *scope, *change.paths})
    found = dict(walk(change.before, path) for path in paths)
    # Drop each path that lies inside another.
    values = {at: found[at] for at in found if not any(at[:n] in found for n in range(1, len(at)))}
    present = [value for value in values.values() if value not in (ABSENT, None)]
    fits = len(values) <= _MAX_TESTS and len(go_json_for_test(present)) <= _MAX_BYTES
    return values if fits and is_comparable(present) else None
