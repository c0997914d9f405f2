"""Apply each type of patch."""

import copy
from typing import Any

from kconflict._address import Address
from kconflict._json.diff import same, steps
from kconflict._json.encode import Json
from kconflict.testing import _statuses
from kconflict.testing._fake.merge import merge


def apply_patch(at: Address, current: Json, content_type: str, patch: Any) -> Json:
    if content_type == "application/json-patch+json":
        if not isinstance(patch, list):
            raise _statuses.bad_request("error decoding patch: a JSON patch is a list")
        return _json_patch(current, patch)
    is_strategic = content_type == "application/strategic-merge-patch+json" and at.is_built_in
    if not is_strategic and content_type != "application/merge-patch+json":
        raise _statuses.unsupported_patch_type()
    if not isinstance(patch, dict):
        raise _statuses.bad_request("error decoding patch: a merge patch is an object")
    # An object that was read has a uid. The merge keys are known for the built-in kinds alone.
    is_whole = at.kind and "uid" in (patch.get("metadata") or {})
    if is_strategic and not is_whole and _has_list(patch):
        raise _statuses.not_modelled("lists in a strategic merge patch that is not a whole object")
    merged: Json = merge(current, patch, current["kind"] if is_strategic else None)
    return merged


def _has_list(patch: Any) -> bool:
    if isinstance(patch, dict):
        return any(map(_has_list, patch.values()))
    return isinstance(patch, list)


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
    *parents, last = steps(operation["path"])
    parent: Any = document
    for step in parents:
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
    elif kind != "test" or not same(_tested(parent, key), operation["value"]):
        raise ValueError(kind)


def _tested(parent: Any, key: Any) -> Any:
    """To the real server, a key that a map lacks holds null."""
    return parent.get(key) if isinstance(parent, dict) else parent[key]
