"""JSON patches (RFC 6902): the pointers in them, and the patch between two documents."""

import functools
from dataclasses import dataclass
from typing import Any, Self

from kconflict._json.encode import Json

Path = tuple[str, ...]  # The keys that a JSON pointer such as /spec/replicas leads through.

ABSENT: Any = type("Absent", (), {})()  # Marks a missing key. None is a JSON null.
# If a container needs more operations than this, it is replaced whole. The server accepts 10,000 in
# one patch.
_MAX_OPERATIONS = 250


@dataclass(frozen=True, slots=True, repr=False)
class Change:
    """The difference that an edit makes to a document."""

    before: Json
    after: Json
    operations: list[Json]  # The JSON patch from `before` to `after`. Finding it takes linear time.

    @classmethod
    def between(cls, before: Json, after: Json) -> Self:
        return cls(before, after, diff(before, after))

    @property
    def paths(self) -> set[Path]:
        """The fields that the change touches."""
        return set(map(self.field_of, self.operations))

    @property
    def wanted(self) -> Json:
        """`after`, reduced to the fields that the change touches."""
        touched: Json = {}
        for *parents, last in self.paths:
            if (value := value_at(self.after, (*parents, last))) is not ABSENT:
                part = touched
                for key in parents:
                    part = part.setdefault(key, {})
                part[last] = value
        return touched

    def field_of(self, operation: Json) -> Path:
        """Return the field that `operation` touches. A whole list counts as one field."""
        return walk(self.before, steps(operation["path"]))[0]

    def shows_in(self, written: Json) -> bool:
        """Return whether any field that the change touches differs in `written` from `before`."""
        return not all(same(value_at(self.before, at), value_at(written, at)) for at in self.paths)


def same(a: Any, b: Any) -> bool:
    """Compare two values as JSON does: `1` equals `1.0`, but not `true`."""
    return a is b or (bool(a == b) and _same_booleans(a, b))


def _same_booleans(a: Any, b: Any) -> bool:
    if isinstance(a, dict):
        for key, item in a.items():
            if type(item) is not str and item is not b[key] and not _same_booleans(item, b[key]):
                return False
        return True
    if isinstance(a, list):
        return all(map(_same_booleans, a, b))
    return isinstance(a, bool) == isinstance(b, bool)


def diff(old: Json, new: Json) -> list[Json]:
    return _diff_objects(old, new, "")


def _diff(old: Any, new: Any, path: str) -> list[Json]:
    """Return the patch between two values that are known to differ."""
    operations = None
    if isinstance(old, dict) and isinstance(new, dict):
        operations = _diff_objects(old, new, path)
    elif isinstance(old, list) and isinstance(new, list):
        operations = _diff_lists(old, new, path)
    if operations is None or len(operations) > _MAX_OPERATIONS:
        return [{"op": "replace", "path": path, "value": new}]
    return operations


def _diff_objects(old: Json, new: Json, path: str) -> list[Json]:
    operations: list[Json] = [
        {"op": "remove", "path": child(path, key)} for key in old if key not in new
    ]
    for key, value in new.items():
        if key not in old:
            operations.append({"op": "add", "path": child(path, key), "value": value})
        elif not same(old[key], value):
            operations += _diff(old[key], value, child(path, key))
    return operations


def _diff_lists(old: list[Any], new: list[Any], path: str) -> list[Json]:
    # Skip the common tail, so that one insertion or removal takes one operation.
    old_end, new_end = len(old), len(new)
    while old_end and new_end and same(old[old_end - 1], new[new_end - 1]):
        old_end, new_end = old_end - 1, new_end - 1
    shared = min(old_end, new_end)
    operations = []
    for index in range(shared):
        if not same(old[index], new[index]):
            operations += _diff(old[index], new[index], f"{path}/{index}")
    for index in reversed(range(shared, old_end)):
        operations.append({"op": "remove", "path": f"{path}/{index}"})
    for index in range(shared, new_end):
        operations.append({"op": "add", "path": f"{path}/{index}", "value": new[index]})
    return operations


def steps(pointer: str) -> Path:
    return tuple(key.replace("~1", "/").replace("~0", "~") for key in pointer.split("/")[1:])


def child(pointer: str, key: str) -> str:
    return f"{pointer}/{key.replace('~', '~0').replace('/', '~1')}"


def pointer_to(path: Path) -> str:
    return functools.reduce(child, path, "")


def walk(document: Any, path: Path) -> tuple[Path, Any]:
    """Follow `path` through objects, and return the part that was followed and the value there.

    It stops at a missing key. It also stops at a list, since an index does not stay with its
    element.
    """
    for depth, key in enumerate(path):
        if not isinstance(document, dict):
            return path[:depth], document
        if key not in document:
            return path[: depth + 1], ABSENT
        document = document[key]
    return path, document


def value_at(document: Any, path: Path) -> Any:
    """Return the value at `path`, or ABSENT if it is missing or lies inside a list."""
    reached, value = walk(document, path)
    return value if reached == path else ABSENT


def resolve(document: Any, path: Path) -> Any:
    """Return the value at `path`, or ABSENT. Unlike `value_at`, this follows indexes into lists."""
    for key in path:
        if isinstance(document, list) and key.isdecimal() and int(key) < len(document):
            document = document[int(key)]
        else:
            document = document.get(key, ABSENT) if isinstance(document, dict) else ABSENT
    return document
