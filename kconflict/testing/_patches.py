"""Apply each type of patch: JSON, merge, and strategic, which merges some lists by a key."""

import copy
import re
from typing import Any

from kconflict._address import Address
from kconflict._json.diff import same, steps
from kconflict._json.encode import Json
from kconflict.testing import _statuses

ITSELF = ""  # The merge key of a list of strings.

# The merge key of each list, by the end of a path such as "Pod.spec.containers.env".
_MERGE_KEYS = {
    r"metadata\.finalizers|podCIDRs": ITSELF,
    r"ownerReferences|reservedFor": "uid",
    r"(?<!Request\.status\.)(?<!Definition\.status\.)(?<!Policy\.status\.)conditions": "type",
    r"Node\.status\.addresses": "type",
    r"\w*[cC]ontainers|env|volumes|spec\.imagePullSecrets|resourceClaims|resourceClaimStatuses"
    r"|schedulingGates|secrets|drivers|webhooks|matchConditions|variables": "name",
    r"\w*[cC]ontainers\.ports": "containerPort",
    r"Service\.spec\.ports": "port",
    r"volumeMounts": "mountPath",
    r"volumeDevices": "devicePath",
    r"hostAliases|hostIPs|podIPs": "ip",
    r"topologySpreadConstraints": "topologyKey",
}
_REPLACED_MAP = "PodDisruptionBudget.spec.selector"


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


def merge_key(path: str) -> str | None:
    return next((k for end, k in _MERGE_KEYS.items() if re.search(rf"\b({end})$", path)), None)


def merge(current: Any, patch: Any, path: str | None = None) -> Any:
    """Apply a merge patch. Given a `path`, which starts as the kind, the merge is strategic."""
    if isinstance(patch, list) and path and current and (key := merge_key(path)) is not None:
        return _merge_lists(current, patch, path, key)
    if not isinstance(patch, dict):
        return patch
    merged = dict(current) if isinstance(current, dict) and path != _REPLACED_MAP else {}
    for name, value in patch.items():
        if path and name.startswith("$"):
            raise _statuses.not_modelled("the $ directives of a strategic merge patch")
        if value is None:
            merged.pop(name, None)
        else:
            merged[name] = merge(merged.get(name), value, path and f"{path}.{name}")
    return merged


def _merge_lists(current: list[Any], patch: list[Any], path: str, key: str) -> list[Any]:
    """Merge two lists by a key. An element that the patch leaves out keeps its place."""
    old, new = _by_key(current, key), _by_key(patch, key)
    place = {name: index for index, name in enumerate(old)}
    kept = [name for name in old if name not in new]
    merged = []
    for name, element in new.items():
        while kept and place[kept[0]] < place.get(name, -1):
            merged.append(old[kept.pop(0)])
        merged.append(merge(old.get(name), element, path))
    return merged + [old[name] for name in kept]


def _by_key(elements: list[Any], key: str) -> dict[Any, Any]:
    keyed = {element if key == ITSELF else element.get(key): element for element in elements}
    if None in keyed or len(keyed) < len(elements):
        raise _statuses.not_modelled("merging a list in which a merge key is missing or repeated")
    return keyed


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
    """Return the value that a `test` compares. To the real server, a missing key is null."""
    return parent.get(key) if isinstance(parent, dict) else parent[key]
