"""The JSON patch (RFC 6902) that turns one document into another, in linear time."""

from typing import Any

from kconflict._json.encode import Json
from kconflict._json.pointer import child

# The server takes 10,000 operations. Past this many, a container is sent whole.
_MAX_OPERATIONS = 250


def same(a: Any, b: Any) -> bool:
    """JSON equality, in which `1` is `1.0` but is not `true`."""
    if a is b:
        return True
    # Comparing reprs settles the usual case without a walk in Python.
    return bool(a == b) and (isinstance(a, str) or repr(a) == repr(b) or _same_booleans(a, b))


def _same_booleans(a: Any, b: Any) -> bool:
    if isinstance(a, dict):
        return all(_same_booleans(item, b[key]) for key, item in a.items())
    if isinstance(a, list):
        return all(map(_same_booleans, a, b))
    return isinstance(a, bool) == isinstance(b, bool)


def diff(old: Json, new: Json) -> list[Json]:
    return _diff_objects(old, new, "")


def _diff(old: Any, new: Any, path: str) -> list[Json]:
    """The operations for two values that are known to differ."""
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
    # With the common tail set aside, one insertion or removal is one operation.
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
