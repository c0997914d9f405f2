"""Apply each type of patch."""

import copy
from typing import Any

from kconflict._json.diff import keys_of, same
from kconflict._json.encode import Json
from kconflict.testing import _statuses
from kconflict.testing._address import Address


def apply_patch(at: Address, current: Json, content_type: str, patch: Any) -> Json:
    if content_type == "application/json-patch+json":
        if not isinstance(patch, list):
            raise _statuses.bad_request("error decoding patch: a JSON patch is a list")
        return _json_patch(current, patch)
    if content_type == "application/strategic-merge-patch+json" and at.is_built_in:
        # Without lists and directives, it is a merge patch. With them it needs the schema.
        if _needs_schema(patch):
            raise _statuses.not_modelled("a strategic merge patch with lists or $ directives")
    elif content_type != "application/merge-patch+json":
        raise _statuses.unsupported_patch_type()
    if not isinstance(patch, dict):
        raise _statuses.bad_request("error decoding patch: a merge patch is an object")
    merged: Json = _merge(copy.deepcopy(current), patch)
    return merged


def _needs_schema(patch: Any) -> bool:
    if isinstance(patch, dict):
        return any(key.startswith("$") or _needs_schema(value) for key, value in patch.items())
    return isinstance(patch, list)


def _merge(current: Any, patch: Any) -> Any:
    if not isinstance(patch, dict):
        return patch
    merged = current if isinstance(current, dict) else {}
    for key, value in patch.items():
        if value is None:
            merged.pop(key, None)
        else:
            merged[key] = _merge(merged.get(key), value)
    return merged


def _json_patch(current: Json, operations: list[Json]) -> Json:
    document = copy.deepcopy(current)
    for operation in operations:
        try:
            _apply(document, operation)
        except (LookupError, TypeError, ValueError):
            raise _statuses.patch_does_not_apply() from None
    return document


def _apply(document: Json, operation: Json) -> None:
    kind = operation["op"]
    if kind in ("move", "copy") or not operation["path"]:
        raise _statuses.not_modelled("JSON patch's move, copy and whole-document operations")
    *steps, last = keys_of(operation)
    parent: Any = document
    for step in steps:
        parent = parent[int(step) if isinstance(parent, list) else step]
    key: Any = last
    if isinstance(parent, list):
        key = len(parent) if last == "-" else int(last)
        if key > len(parent):
            raise IndexError(key)
    if kind == "add" and isinstance(parent, list):
        parent.insert(key, operation["value"])
    elif kind in ("add", "replace"):  # The real server lets `replace` add a missing key, too.
        parent[key] = operation["value"]
    elif kind == "remove":
        del parent[key]
    elif kind != "test" or not same(parent[key], operation["value"]):
        raise ValueError(kind)
