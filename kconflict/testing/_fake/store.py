"""The fake's objects, and the server's rules for versions, uids, finalizers and status."""

import datetime
import uuid
from collections.abc import Callable

from kconflict._address import Address
from kconflict._json.diff import same
from kconflict._json.encode import Json
from kconflict._json.server_fields import SERVER_SET, with_string_data_as_data
from kconflict.testing import _statuses
from kconflict.testing._fake import resources

# Typed clients refuse a status that lacks these counts.
_REQUIRED_COUNTS = {
    "daemonsets": "currentNumberScheduled desiredNumberScheduled numberMisscheduled numberReady",
    "horizontalpodautoscalers": "currentReplicas desiredReplicas",
    "poddisruptionbudgets": "currentHealthy desiredHealthy disruptionsAllowed expectedPods",
    "replicasets": "replicas",
    "replicationcontrollers": "replicas",
    "statefulsets": "availableReplicas replicas",
}
# A delete of one of these is answered with the object, and not with a Status.
_RETURNED_ON_DELETE = (
    "csidrivers",
    "csinodes",
    "persistentvolumeclaims",
    "persistentvolumes",
    "pods",
    "podtemplates",
    "resourcequotas",
    "serviceaccounts",
    "services",
    "storageclasses",
    "volumeattachments",
)


class FakeStore:
    """Holds the fake's objects, and applies the server's rules to each write.

    It is not thread-safe. A stored object is replaced, never edited, so it can be handed out.
    """

    def __init__(self) -> None:
        self.objects: resources.Objects = {}
        self._version = 0  # The resourceVersion of the latest write to any object.

    def get(self, at: Address) -> Json:
        if _key(at) not in self.objects:
            raise _statuses.not_found(at)
        return self.objects[_key(at)]

    def collection(self, at: Address, matches: Callable[[Json], bool]) -> Json:
        items = [
            item
            for (group, plural, namespace, _), item in sorted(self.objects.items())
            if (group, plural) == (at.group, at.plural) and at.namespace in (None, namespace)
        ]
        kind = at.kind or (items[0]["kind"] if items else "")
        return {
            "apiVersion": at.api_version,
            "kind": f"{kind}List",
            "metadata": {"resourceVersion": str(self._version)},
            "items": list(filter(matches, items)),
        }

    def contents_of(self, namespace: str) -> list[Address]:
        return [
            Address("", group, item["apiVersion"].rpartition("/")[2], plural, namespace, name)
            for (group, plural, its_namespace, name), item in self.objects.items()
            if its_namespace == namespace
        ]

    def create(self, at: Address, body: Json) -> Json:
        new = _normalised(at, body)
        metadata = new["metadata"]
        if "name" not in metadata and "generateName" in metadata:
            metadata["name"] = metadata["generateName"] + uuid.uuid4().hex[:5]
        at = at._replace(name=metadata.get("name", ""))
        if not at.name:
            why = "Required value: name or generateName is required"
            raise _statuses.invalid(at, new["kind"], "metadata.name", "Required", why)
        if "resourceVersion" in metadata:
            why = "resourceVersion should not be set on objects to be created"
            raise _statuses.StatusError(500, "", why)
        if _key(at) in self.objects:
            raise _statuses.already_exists(at, deleting=_is_deleting(self.get(at)))
        for key in SERVER_SET:
            metadata.pop(key, None)
        metadata.update(uid=str(uuid.uuid4()), creationTimestamp=_now())
        has_status = resources.has_status(self.objects, at)
        if has_status or not at.kind:
            metadata["generation"] = 1
        if has_status:
            new.pop("status", None)
            if at.is_built_in:
                new["status"] = dict.fromkeys(_REQUIRED_COUNTS.get(at.plural, "").split(), 0)
        return self._save(at, new)

    def replace(self, at: Address, body: Json) -> Json:
        old, new = self.get(at), _normalised(at, body, kind=self.get(at)["kind"])
        uid = new["metadata"].get("uid")
        if uid not in (None, old["metadata"]["uid"]):
            raise _statuses.wrong_uid(at, uid, old["metadata"]["uid"])
        if "resourceVersion" not in new["metadata"] and (at.kind == "Lease" or not at.is_built_in):
            why = "Invalid value: 0: must be specified for an update"
            raise _statuses.invalid(at, at.plural, "metadata.resourceVersion", "Invalid", why)
        return self.update(at, new)

    def update(self, at: Address, body: Json) -> Json:
        old = self.get(at)
        new = _normalised(at, body, kind=old["kind"])
        _check_update(at, old, new["metadata"])
        if at.subresource:
            new = _with_status_of(new, {**old, "metadata": dict(old["metadata"])})
        elif resources.has_status(self.objects, at):
            new = _with_status_of(old, new)
        for key in SERVER_SET:
            new["metadata"].pop(key, None)
        new["metadata"] |= {k: v for k, v in old["metadata"].items() if k in SERVER_SET}
        if _is_deleting(old) and not new["metadata"].get("finalizers"):
            del self.objects[_key(at)]
            return new
        if same(old, new):
            return old
        moved = not at.subresource and not same(_desired(old), _desired(new))
        if moved and "generation" in new["metadata"]:
            new["metadata"]["generation"] += 1
        return self._save(at, new)

    def delete(self, at: Address, options: Json) -> Json:
        old = self.get(at)
        metadata = old["metadata"]
        for key, field in (("uid", "UID"), ("resourceVersion", "ResourceVersion")):
            given = (options.get("preconditions") or {}).get(key)
            if given not in (None, metadata[key]):
                raise _statuses.failed_precondition(at, old["kind"], field, given, metadata[key])
        if _is_deleting(old):
            return old
        if metadata.get("finalizers"):
            marks: Json = {"deletionTimestamp": _now(), "deletionGracePeriodSeconds": 0}
            if "generation" in metadata:
                marks["generation"] = metadata["generation"] + 1
            return self._save(at, {**old, "metadata": metadata | marks})
        del self.objects[_key(at)]
        if at.is_built_in and at.plural in _RETURNED_ON_DELETE:
            return old
        details = _statuses.details(at, at.plural) | {"uid": metadata["uid"]}
        return _statuses.HEAD | {"status": "Success", "details": details}

    def touch(self, at: Address) -> None:
        """Give an object a new version, and change nothing else."""
        if _key(at) in self.objects:
            self._save(at, self.get(at))

    def restore(self, saved: resources.Objects) -> None:
        """Put the objects back as they were. As on a real server, no version comes twice."""
        for key, item in saved.items():
            if self.objects.get(key) is not item:
                saved[key] = self._with_new_version(item)
        self.objects = saved.copy()

    def _save(self, at: Address, new: Json) -> Json:
        self.objects[_key(at)] = saved = self._with_new_version(new)
        return saved

    def _with_new_version(self, item: Json) -> Json:
        self._version += 1
        return {**item, "metadata": {**item["metadata"], "resourceVersion": str(self._version)}}


def _key(at: Address) -> tuple[str, str, str, str]:
    return at.group, at.plural, at.namespace or "", at.name


def _normalised(at: Address, body: Json, kind: str | None = None) -> Json:
    """Return a complete copy of a body, without the empty values that the server would drop."""
    metadata = {key: value for key, value in (body.get("metadata") or {}).items() if value}
    if at.name and metadata.get("name") != at.name:
        raise _statuses.bad_request(
            f"the name of the object ({metadata.get('name', '')}) does not match the name on the "
            f"URL ({at.name})"
        )
    if at.namespace and metadata.setdefault("namespace", at.namespace) != at.namespace:
        raise _statuses.bad_request(
            "the namespace of the provided object does not match the namespace sent on the request"
        )
    kind = body.get("kind") or at.kind or kind
    if not kind and at.is_built_in:
        raise _statuses.not_modelled(f"creating {at.plural} from a body without `kind`")
    if not kind:
        raise _statuses.bad_request("Object 'Kind' is missing")
    new = {**body, "apiVersion": at.api_version, "kind": kind, "metadata": metadata}
    if at.kind == "Secret":
        new = with_string_data_as_data(new)
        if new.pop("stringData", None):
            raise _statuses.bad_request("stringData takes only strings")
    if at.kind in ("ConfigMap", "Secret"):
        new = {key: value for key, value in new.items() if value not in (None, {})}
    return new


def _check_update(at: Address, old: Json, metadata: Json) -> None:
    stored = old["metadata"]
    if metadata.get("resourceVersion") not in (None, stored["resourceVersion"]):
        raise _statuses.stale(at)
    if metadata.get("uid") not in (None, stored["uid"]):
        why = f'Invalid value: "{metadata["uid"]}": field is immutable'
        raise _statuses.invalid(at, old["kind"], "metadata.uid", "Invalid", why)
    added = sorted(set(metadata.get("finalizers", ())) - set(stored.get("finalizers", ())))
    if added and _is_deleting(old) and not at.subresource:
        names = ", ".join(f'"{name}"' for name in added)
        why = (
            "Forbidden: no new finalizers can be added if the object is being deleted, "
            f"found new finalizers []string{{{names}}}"
        )
        raise _statuses.invalid(at, old["kind"], "metadata.finalizers", "Forbidden", why)


def _with_status_of(source: Json, item: Json) -> Json:
    rest = {key: value for key, value in item.items() if key != "status"}
    return rest | ({} if source.get("status") is None else {"status": source["status"]})


def _desired(item: Json) -> Json:
    return {key: value for key, value in item.items() if key != "metadata"}


def _is_deleting(item: Json) -> bool:
    return "deletionTimestamp" in item["metadata"]


def _now() -> str:
    return datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
