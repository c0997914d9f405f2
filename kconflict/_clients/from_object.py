"""Bind a client to an object that the user has in hand, as `ObjectRef.of` does."""

import re
from typing import Any, NamedTuple

from kconflict import _validate
from kconflict._address import Address
from kconflict._clients.base import Adapter, BoundClient
from kconflict._clients.registry import LIBRARIES, as_mapping, library_of

_API_VERSION = re.compile(r"(?:\w[\w.-]*/)?\w[\w-]*")
_CLIENTS = (
    f"Pass one of these: {', '.join(one.client_name for one in LIBRARIES if one.client_name)}. "
    "In tests, use a real client on kconflict.testing.FakeApiServer instead of a mock."
)


class Names(NamedTuple):
    """The names that an object gives for itself. Any of them may be missing."""

    api_version: str | None
    kind: str | None
    namespace: str | None
    name: str | None
    uid: str | None


def names_in(item: Any) -> Names:
    fields = as_mapping(item)
    if fields is None:
        raise TypeError(
            f"Expected a Kubernetes object, as a dict or a model, not {type(item).__name__}."
        )
    metadata = as_mapping(fields.get("metadata")) or {}
    # An item of a list has no apiVersion or kind, but its class may know them.
    stated = fields.get("apiVersion"), fields.get("kind")
    api_version, kind = library_of(item).type_of(item) or stated
    return Names(api_version, kind, *map(metadata.get, ("namespace", "name", "uid")))


def bind_object(
    item: Any, client: Any, default_namespace: str | None, *, is_async: bool
) -> BoundClient:
    """Check that `item` names one object, and bind `client`, or its own client, to that."""
    api_version, kind, namespace, name, uid = names_in(item)
    if not api_version or not kind:
        raise ValueError(
            "The object has no apiVersion or no kind. Set both: an item of a list lacks them, if "
            "it is a dict."
        )
    if not name:
        raise ValueError("The object has no metadata.name. Set it: a generateName names no object.")
    for label, value in (("apiVersion", api_version), ("kind", kind), ("metadata.name", name)):
        _validate.text(label, value)
    if not _API_VERSION.fullmatch(api_version):
        raise ValueError('The apiVersion must look like "v1" or "apps/v1".')
    if default_namespace is not None:
        _validate.text("namespace", default_namespace)
        if namespace and namespace != default_namespace:
            raise ValueError(
                f'The object is in the namespace "{namespace}", not in "{default_namespace}". '
                "Leave namespace= out."
            )
        namespace = default_namespace
    library = library_of(item)
    client = library.client_of(item) if client is None else client
    adapter = _adapter(client)
    if adapter.is_async != is_async:
        given, other = ("a sync", "ObjectRef") if is_async else ("an async", "AsyncObjectRef")
        raise TypeError(f"That is {given} client. Use {other}.of.")
    if (decode := library.decoder(item, client, adapter)) is None:
        raise TypeError(
            f"{type(item).__name__} belongs to another library than the client. Pass a dict."
        )
    group, _, version = api_version.rpartition("/")

    async def locate(timeout: float) -> Address:
        return Address(adapter.server, group, version, "", namespace, name, kind=kind)

    return BoundClient(adapter, decode, locate, uid or None)


def _adapter(client: Any) -> Adapter:
    if client is None:
        raise TypeError(f"Only some clients' objects carry their client. {_CLIENTS}")
    for candidate in (client, getattr(client, "api_client", None)):  # Accept a CoreV1Api too.
        if adapter := library_of(candidate).adapter_for(candidate):
            return adapter
    raise TypeError(f"{type(client).__name__} is no client. {_CLIENTS}")
