"""Merge patches, and strategic ones, which merge some lists element by element."""

import re
from typing import Any

from kconflict.testing import _statuses

ITSELF = ""  # The merge key of a list of strings.

# The ends of paths such as "Pod.spec.containers.env". Every other list is replaced.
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


def merge_key(path: str) -> str | None:
    return next((k for end, k in _MERGE_KEYS.items() if re.search(rf"\b({end})$", path)), None)


def merge(current: Any, patch: Any, path: str | None = None) -> Any:
    """With a `path`, which starts as the kind, the merge is strategic."""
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
    """An element that the patch leaves out stays, ahead of those that it was ahead of."""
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
