"""The /scale subresource: a view of an object's replicas."""

from typing import Any

from kconflict._address import Address
from kconflict._json.encode import Json
from kconflict.testing import _statuses

_METADATA = ("name", "namespace", "uid", "resourceVersion", "creationTimestamp")
_OPERATORS = {
    "In": "{key} in ({values})",
    "NotIn": "{key} notin ({values})",
    "Exists": "{key}",
    "DoesNotExist": "!{key}",
}


def view(at: Address, item: Json, paths: Json, *, strict: bool = True) -> Json:
    """Return an object's Scale, by the CRD's `paths`. If `strict`, it needs its replicas set."""
    wanted = _dig(item, paths["specReplicasPath"])
    if wanted is None and at.kind:
        wanted = 1  # The server's default.
    if wanted is None and strict:
        path = paths["specReplicasPath"]
        raise _statuses.internal_error(f'the spec replicas field "{path}" does not exist')
    selector = _selector(at, item) if at.kind else _dig(item, paths.get("labelSelectorPath"))
    return {
        "kind": "Scale",
        "apiVersion": "autoscaling/v1",
        "metadata": {key: value for key, value in item["metadata"].items() if key in _METADATA},
        "spec": {"replicas": wanted} if wanted else {},
        "status": {
            "replicas": _dig(item, paths["statusReplicasPath"]) or 0,
            **({"selector": selector} if selector else {}),
        },
    }


def as_merge_patch(scale: Json, paths: Json) -> Json:
    """Return the change to the object that writing this Scale asks for."""
    patch: Any = _dig(scale, ".spec.replicas") or 0
    for key in reversed(paths["specReplicasPath"].split(".")[1:]):
        patch = {key: patch}
    given = scale.get("metadata") or {}
    guards = {key: given[key] for key in ("uid", "resourceVersion") if given.get(key)}
    return {**patch, "metadata": {"name": given.get("name"), **guards}}


def _dig(value: Any, path: str | None) -> Any:
    for key in (path or ".").split(".")[1:]:
        value = (value or {}).get(key)
    return value


def _selector(at: Address, item: Json) -> str:
    selector = _dig(item, ".spec.selector") or {}
    if at.kind == "ReplicationController":
        selector = {"matchLabels": selector}
    terms = [(key, f"{key}={value}") for key, value in (selector.get("matchLabels") or {}).items()]
    for term in selector.get("matchExpressions") or ():
        key, values = term["key"], ",".join(sorted(term.get("values") or ()))
        terms.append((key, _OPERATORS[term["operator"]].format(key=key, values=values)))
    return ",".join(text for _, text in sorted(terms))
