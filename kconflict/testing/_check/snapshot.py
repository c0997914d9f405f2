"""Read the objects that a run has written, and reduce them to what is worth comparing."""

import hashlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from kconflict._address import Address
from kconflict._json.diff import steps
from kconflict._json.encode import Json
from kconflict._json.server_fields import SERVER_SET
from kconflict.testing._activity import holds_within
from kconflict.testing._check import bookkeeping
from kconflict.testing._http import Backdoor
from kconflict.testing._kinds import CRDS

# Objects are paired up by their names, and the server sets the rest.
_LEFT_OUT = (
    "/apiVersion",
    "/kind",
    "/metadata/managedFields",
    "/metadata/name",
    "/metadata/namespace",
    "/metadata/ownerReferences/*/uid",
    "/metadata/selfLink",
    # Whether an object is being deleted is the program's doing.
    *(f"/metadata/{key}" for key in SERVER_SET if key != "deletionTimestamp"),
    *bookkeeping.IN_THE_STATUS,
)
_LONGEST_KEPT_TEXT = 1000
_CRD_CLEANUP = "customresourcecleanup.apiextensions.k8s.io"
_CRD_GOES_WITHIN = 10  # It never goes if one of its objects has a finalizer.


class ObjectName(NamedTuple):
    """Names one object, whatever API version or subresource it is reached through."""

    resource: str
    namespace: str | None
    name: str  # Empty for a whole collection.

    @classmethod
    def of(cls, at: Address) -> "ObjectName":
        return cls(at.resource, at.namespace, at.name)

    def __str__(self) -> str:
        return f'{self.resource} "{"/".join(filter(None, (self.namespace, self.name)))}"'


class SavedObject(NamedTuple):
    """An object as a run left it."""

    uid: str
    fields: Json  # Those that are compared.
    original: Json | None = None  # Kept of undisturbed runs only, for a rival that comes last.


# The objects that a run has written so far. None stands for one that does not exist.
Snapshot = dict[ObjectName, SavedObject | None]


class ObjectReader:
    """Reads objects for a check. It reads only those that were written, so others cost nothing."""

    def __init__(self, backdoor: Backdoor, ignore: tuple[str, ...]) -> None:
        self._backdoor = backdoor
        self._ignore = ignore
        self._addresses: dict[str, Address] = {}  # One for each resource.
        self.initial: Snapshot = {}  # The objects as they are between runs.

    def note_served(self, at: Address) -> None:
        """Remember how a resource is reached. All runs then read it in the same API version."""
        self._addresses.setdefault(at.resource, at._replace(subresource=""))

    def address_of(self, name: ObjectName) -> Address:
        return self._addresses[name.resource]._replace(namespace=name.namespace, name=name.name)

    def in_usual_version(self, at: Address) -> Address:
        return at._replace(version=self._addresses.get(at.resource, at).version)

    def read(self, name: ObjectName) -> Json | None:
        if name.resource not in self._addresses:
            return None
        code, item = self._backdoor.ask("GET", self.address_of(name).path())
        if code not in (200, 404, 405):
            raise RuntimeError(f"The server answered {code} to a read of {name}.")
        return item if code == 200 else None

    def snapshot(self, names: Iterable[ObjectName], *, keep_original: bool = False) -> Snapshot:
        return {
            name: self.saved(name, self.read(name), keep_original=keep_original) for name in names
        }

    def wait_for_deleted_crds(self, names: Iterable[ObjectName]) -> None:
        """Wait until the server has deleted a CRD's objects, or it would delete restored ones."""
        crds = [name for name in names if name.resource == CRDS]

        def are_done() -> bool:
            left = filter(None, map(self.read, crds))
            return all(_CRD_CLEANUP not in crd["metadata"].get("finalizers", ()) for crd in left)

        holds_within(_CRD_GOES_WITHIN, are_done)

    def note_initial(self, names: Iterable[ObjectName]) -> None:
        """Read the objects that a run was the first to write. Call this between runs."""
        new = [name for name in names if name not in self.initial]
        self.initial |= self.snapshot(new, keep_original=True)

    def saved(
        self, name: ObjectName, item: Json | None, *, keep_original: bool = False
    ) -> SavedObject | None:
        if item is None:
            return None
        fields = _with_short_texts(self.comparable(name, item))
        return SavedObject(item["metadata"]["uid"], fields, item if keep_original else None)

    def comparable(self, name: ObjectName, item: Json) -> Json:
        """Return an object without the fields of the server and of kopf, and those to ignore."""
        return own_fields(item, [*self._ignore, *(["/status"] if name.resource == CRDS else [])])


def own_fields(item: Json, ignore: Iterable[str] = ()) -> Json:
    """Return the fields of an object that are the work of a program or of the test."""
    fields = _without_kopfs_entries(item)
    for path in (*map(steps, (*_LEFT_OUT, *ignore)), *bookkeeping.KOPF_FIELDS.copy()):
        fields = _without(fields, path)
    return {key: value for key, value in fields.items() if value != {}}


def _without_kopfs_entries(value: Any) -> Any:
    """Remove them at any depth, as an operator may copy its object's annotations."""
    if isinstance(value, list):
        return [_without_kopfs_entries(element) for element in value]
    if not isinstance(value, dict):
        return value
    kept = {
        key: _without_kopfs_entries(child)
        for key, child in value.items()
        # A null says the same as no key.
        if child is not None and not bookkeeping.is_kopfs_entry(key, child)
    }
    return _without_emptied(kept, value)


def _without(value: Any, path: tuple[str, ...]) -> Any:
    """Remove what is at `path`, in which `*` stands for any one step."""

    def kept(pairs: Iterable[tuple[Any, Any]]) -> Iterator[tuple[Any, Any]]:
        for key, child in pairs:
            if path[0] not in ("*", str(key)):
                yield key, child
            elif path[1:]:
                yield key, _without(child, path[1:])

    if isinstance(value, dict):
        # An empty map on the way may be what a removed entry has left behind.
        pairs = (pair for pair in value.items() if pair != (path[0], {}))
        return _without_emptied(dict(kept(pairs)), value)
    return [child for _, child in kept(enumerate(value))] if isinstance(value, list) else value


def _without_emptied(new: Json, old: Json) -> Json:
    """Remove each map or list that held only what was left out."""
    return {key: child for key, child in new.items() if child or not old[key]}


def _with_short_texts(value: Any) -> Any:
    """Put a digest in place of each long text, as many runs are held at once."""
    if isinstance(value, dict):
        return {key: _with_short_texts(child) for key, child in value.items()}
    if isinstance(value, list):
        return list(map(_with_short_texts, value))
    if isinstance(value, str) and len(value) > _LONGEST_KEPT_TEXT:
        return hashlib.sha256(value.encode(errors="surrogatepass")).hexdigest()
    return value
