"""Which resources the fake serves, and with which subresources."""

from collections.abc import Iterator

from kconflict._address import Address
from kconflict._json.encode import Json
from kconflict.testing import _statuses
from kconflict.testing._kinds import BY_API_VERSION, BY_PLURAL, ServedKind, with_kind

Objects = dict[tuple[str, str, str, str], Json]

_CRDS = ("apiextensions.k8s.io", "customresourcedefinitions")
_SCALABLE = ("Deployment", "ReplicaSet", "ReplicationController", "StatefulSet")
_SCALE = {"specReplicasPath": ".spec.replicas", "statusReplicasPath": ".status.replicas"}
_VERBS = ["create", "delete", "get", "list", "patch", "update"]


def subresources(objects: Objects, at: Address) -> Json | None:
    """Return a resource's subresources as a CRD spells them, or None if its CRD is missing."""
    if at.kind:
        status: Json = {"status": {}} if BY_PLURAL[at.plural].has_status else {}
        return status | ({"scale": _SCALE} if at.kind in _SCALABLE else {})
    crd = objects.get((*_CRDS, "", at.resource), {})
    if (version := _served(crd, at.version)) is None:
        return None
    return {k: v for k, v in (version.get("subresources") or {}).items() if v is not None}


def has_status(objects: Objects, at: Address) -> bool:
    """Tell whether a resource has `/status`. A custom one without a CRD is taken to have it."""
    declared = subresources(objects, at)
    return declared is None or "status" in declared


def discovery(objects: Objects, api_version: str) -> Json:
    # Of several entries for one plural, the last is the best informed.
    found = [*_held(objects, api_version), *_declared(objects, api_version)]
    resources = {one.plural: one for one in found + BY_API_VERSION.get(api_version, [])}
    if not resources:
        raise _statuses.no_such_path()
    return {
        "kind": "APIResourceList",
        "apiVersion": "v1",
        "groupVersion": api_version,
        "resources": [
            entry for one in resources.values() for entry in _entries(objects, api_version, one)
        ],
    }


def _entries(objects: Objects, api_version: str, one: ServedKind) -> Iterator[Json]:
    group, _, version = api_version.rpartition("/")
    entry = {"singularName": one.kind.lower(), "namespaced": one.namespaced, "kind": one.kind}
    yield {"name": one.plural, **entry, "verbs": _VERBS}
    if has_status(objects, with_kind(Address("", group, version, one.plural, None, ""))):
        yield {"name": f"{one.plural}/status", **entry, "verbs": ["get", "patch", "update"]}


def _held(objects: Objects, api_version: str) -> Iterator[ServedKind]:
    for (_, plural, namespace, _), item in objects.items():
        if item["apiVersion"] == api_version:
            yield ServedKind(plural, item["kind"], bool(namespace))


def _declared(objects: Objects, api_version: str) -> Iterator[ServedKind]:
    group, _, version = api_version.rpartition("/")
    for key, crd in objects.items():
        if key[:2] == _CRDS and _served(crd, version) and crd["spec"].get("group") == group:
            names, scope = crd["spec"]["names"], crd["spec"].get("scope")
            yield ServedKind(names["plural"], names["kind"], scope != "Cluster")


def _served(crd: Json, name: str) -> Json | None:
    versions = (crd.get("spec") or {}).get("versions") or ()
    return next((one for one in versions if one.get("name") == name and one.get("served")), None)
