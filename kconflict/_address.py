"""The address of an object, as used by refs, the follow-up and the test servers."""

import functools
import operator
import re
from collections.abc import Mapping
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeVar
from urllib.parse import quote, unquote

from kconflict import _validate

# The subresources that can be patched, and the paths that each of them applies.
SUBRESOURCES = {
    "status": r"/status\b",
    "scale": r"/spec\b",
    "ephemeralcontainers": r"/spec/ephemeralContainers\b",
    "resize": r"/spec/(\w*[cC]ontainers/\d+/)?(resources|resizePolicy)\b",
    "approval": r"/status\b",
}
_PATH = re.compile(
    r"/(?:api|apis/(?P<group>[^/]+))/(?P<version>[^/]+)"
    # The lookahead keeps /namespaces/x/status a Namespace's own subresource.
    r"(?:/namespaces/(?P<namespace>[^/]+)(?=/(?!status$|finalize$).))?"
    r"/(?P<plural>[^/]+)(?:/(?P<name>[^/]+))?(?:/(?P<subresource>.+))?/?"
)
_SCHEME_AND_DEFAULT_PORT = re.compile(r"^https?://|:(?:80|443)(?=/|$)")
# The server's own URL can have a path, as behind Rancher, so the last root is the API's.
_ROOT = re.compile(r"(.*)((?<!/namespaces)/(?:api/v1|apis/[^/]+/[^/]+)/.+)")
# An explicit list, as some custom resources, such as Gateway, have a group under k8s.io too.
_K8S_IO_GROUPS = (
    "admissionregistration apiextensions apiregistration certificates coordination discovery "
    "events flowcontrol.apiserver internal.apiserver lifecycle networking node rbac.authorization "
    "resource scheduling storage storagemigration"
)
_BUILT_IN_GROUPS = {f"{group}.k8s.io" for group in _K8S_IO_GROUPS.split()}

_unquoted = functools.lru_cache(maxsize=256)(unquote)  # So that many addresses share one string.


class Address(NamedTuple):
    """Where an object is, or a collection if there is no name.

    A part that is empty is one that the address does not have, or that is not known.
    """

    server: str  # The base URL.
    group: str  # The core group's name is empty.
    version: str
    plural: str
    namespace: str | None
    name: str
    subresource: str = ""
    kind: str | None = None  # No URL has the kind, so it is known only if a client gives it.

    @classmethod
    def parse(cls, path: str, server: str = "") -> Self | None:
        """Parse the path of a request. Return None if it names no resource, as `/version` does."""
        if (match := _PATH.fullmatch(path)) is None:
            return None
        *common, name, subresource = match.groups("")
        group, version, namespace, plural = map(_unquoted, common)
        name, subresource = unquote(name), unquote(subresource)
        return cls(server, group, version, plural, namespace or None, name, subresource)

    def checked(self) -> Self:
        """Return this address if a ref can write to it, or raise an error that says why not."""
        _validate.text("The object's name", self.name)
        if self.namespace is not None:
            _validate.text("The object's namespace", self.namespace)
        if self.name in (".", "..") or "/" in self.name:
            raise ValueError("That is no object's name. Pass the namespace as its own argument.")
        if self.subresource and self.subresource not in SUBRESOURCES:
            raise TypeError(
                f"/{self.subresource} cannot be patched. Pass the call that reads the object."
            )
        return self

    @property
    def api_version(self) -> str:
        return f"{self.group}/{self.version}" if self.group else self.version

    @property
    def resource(self) -> str:
        """The plural and the group, as a Status names them: `deployments.apps`."""
        return qualified(self.plural, self.group)

    @property
    def is_built_in(self) -> bool:
        return "." not in self.group or self.group in _BUILT_IN_GROUPS

    @property
    def identity(self) -> tuple[str, str, str | None, str]:
        """A key that is the same for every API version and subresource of one object."""
        return self.server.rstrip("/"), self.resource, self.namespace, self.name

    @property
    def key(self) -> tuple[str, str, str | None, str, str]:
        """`identity` and the subresource: equal for two writes if one can repeat the other."""
        return *self.identity, self.subresource

    def may_be(self, seen: "Address") -> bool:
        """Return whether this can be the same object as `seen`, given the parts that it lacks."""
        if self.server:
            return self.identity == seen.identity
        in_namespace = self.namespace in (None, seen.namespace)
        return in_namespace and (self.resource, self.name) == (seen.resource, seen.name)

    def may_be_in(self, subresource: str) -> bool:
        """Return whether this is in `subresource`. With no server, it may be in any."""
        return not self.server or self.subresource == subresource

    @property
    def collection_path(self) -> str:
        scope = f"/namespaces/{quote(self.namespace, safe='')}" if self.namespace else ""
        return f"{api_path(self.api_version)}{scope}/{self.plural}"

    def path(self, subresource: str = "") -> str:
        return f"{self.collection_path}/{quote(self.name, safe='')}/{subresource}".rstrip("/")

    def __str__(self) -> str:
        name = f"{self.namespace}/{self.name}" if self.namespace else self.name
        return f'{self.resource} "{name}"'


class _Addressed(Protocol):
    address: Address


_Item = TypeVar("_Item", bound=_Addressed)


_object_key = operator.itemgetter(1, 3, 4, 5)  # An address's group, plural, namespace and name.


class ByObject(Generic[_Item]):
    """A set of items that each have an `address`, which finds them by their object."""

    def __init__(self) -> None:
        self._items: dict[tuple[str | None, ...], list[_Item]] = {}

    def add(self, item: _Item) -> None:
        # Most objects have one item, and a list that starts empty would reserve room for four.
        if item not in (items := self._items.setdefault(_object_key(item.address), [item])):
            items.append(item)

    def discard(self, item: _Item) -> None:
        if item in (items := self._items.get(key := _object_key(item.address), [])):
            items.remove(item)
            if not items:
                del self._items[key]

    def all(self) -> list[_Item]:
        return [item for items in list(self._items.values()) for item in items]

    def about(self, seen: Address) -> list[_Item]:
        """Return the items of an object, including any with an unknown server or namespace."""
        found = self._items.get(_object_key(seen), [])
        if seen.namespace is not None:
            found = found + self._items.get((seen.group, seen.plural, None, seen.name), [])
        return [one for one in found if one.address.server in ("", seen.server)] if found else []


@functools.lru_cache(maxsize=64)
def server_of(url: str) -> str:
    """Normalise a server's URL, as each client spells it differently."""
    return _SCHEME_AND_DEFAULT_PORT.sub("", url.lower()).rstrip("/")


@functools.lru_cache(maxsize=512)
def address_in(url: str) -> Address | None:
    """Return the object or collection that a request's URL names, or None if it names none."""
    split = _ROOT.fullmatch(url.replace("/namespaces//", "/"))  # An empty one means all.
    return Address.parse(split[2], server_of(split[1])) if split else None


def selection(collection: Address, parameters: Mapping[str, Any]) -> tuple[Address, bool]:
    """Narrow `collection` by a request's selectors on the name and the namespace.

    Also returns whether the request covers all of the result. It does not if there is any other
    selector, as an object's labels and fields are not known.
    """
    is_whole = not parameters.get("labelSelector")
    for term in filter(None, (parameters.get("fieldSelector") or "").split(",")):
        field, _, value = term.replace("==", "=").partition("=")
        if field == "metadata.name" and value:
            collection = collection._replace(name=value)
        elif field == "metadata.namespace" and value and collection.namespace in (None, value):
            collection = collection._replace(namespace=value)
        else:
            is_whole = False
    return collection, is_whole


@functools.lru_cache(maxsize=256)  # Cached, so that the keys of many objects share one string.
def qualified(plural_or_kind: str, group: str) -> str:
    return f"{plural_or_kind}.{group}" if group else plural_or_kind


def api_path(api_version: str) -> str:
    return f"/{'apis' if '/' in api_version else 'api'}/{api_version}"


def usual_plural(kind: str) -> str:
    """Guess the plural of a kind. This is right for every built-in kind, but not for every CRD."""
    stem = re.sub(r"(?<![aeiou])y$", "ie", re.sub(r"(ss|x|ch|sh)$", r"\1e", kind.lower()))
    return f"{stem.removesuffix('s')}s"
