"""Make a handle from an object that the user has, and its client."""

import importlib
import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from kconflict import _checks
from kconflict._address import Address
from kconflict._checks import lineage
from kconflict._json.encode import as_mapping
from kconflict._transport import discovery
from kconflict._transport.clients import dynamic, lightkube
from kconflict._transport.clients.base import Adapter, Handle
from kconflict._transport.clients.kr8s import Kr8sAdapter
from kconflict._transport.clients.openapi import OpenApiAdapter, model_of
from kconflict._transport.clients.pykube import PykubeAdapter

_API_VERSION = re.compile(r"(?:[\w.-]+/)?\w+")
_CLIENTS = (
    "Pass an ApiClient of kubernetes or kubernetes_asyncio, a lightkube client, or the API "
    "object of kr8s or pykube. In tests, use a real client on kconflict.testing.FakeApiServer "
    "instead of a mock."
)


class Names(NamedTuple):
    """What an object says about itself. Any of it may be missing."""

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
    api_version, kind = fields.get("apiVersion"), fields.get("kind")
    # An item of a list has neither, but these classes know.
    classes = lineage(item)
    if ("pykube", "APIObject") in classes:
        api_version, kind = item.version, item.kind
    elif ("lightkube", "Resource") in classes:
        resource = importlib.import_module("lightkube.core.resource").api_info(type(item)).resource
        api_version, kind = resource.api_version, resource.kind
    return Names(api_version, kind, *map(metadata.get, ("namespace", "name", "uid")))


def handle_of(item: Any, client: Any, *, is_async: bool) -> Handle:
    api_version, kind, namespace, name, uid = names_in(item)
    if not api_version or not kind:
        raise ValueError(
            "The object has no apiVersion or no kind. Set both: a typed model that you have built "
            "yourself, or taken from a list, lacks them."
        )
    if not name:
        raise ValueError("The object has no metadata.name. Set it: a generateName names no object.")
    for label, value in (("apiVersion", api_version), ("kind", kind), ("metadata.name", name)):
        _checks.text(label, value)
    if not _API_VERSION.fullmatch(api_version):
        raise ValueError('The apiVersion must look like "v1" or "apps/v1".')
    own = getattr(item, "api", None) if _is_wrapper(item) else None
    adapter = _adapter(own if client is None else client)
    if adapter.is_async != is_async:
        given, other = ("a sync", "ObjectRef") if is_async else ("an async", "AsyncObjectRef")
        raise TypeError(f"That is {given} client. Use {other}.of.")

    async def locate(requests: Any) -> Address:
        return await discovery.locate(requests, api_version, kind, namespace, name)

    return Handle(adapter, _decoder(item, adapter, client or own), locate, uid or None)


def _is_wrapper(item: object) -> bool:
    return not {("kr8s", "APIObject"), ("pykube", "APIObject")}.isdisjoint(lineage(item))


def _adapter(client: Any) -> Adapter:
    if client is None:
        raise TypeError(f"Only objects of kr8s and pykube carry their client. {_CLIENTS}")
    classes = lineage(client)
    if not lightkube.CLIENTS.isdisjoint(classes):
        return lightkube.LightkubeAdapter(client)
    if not dynamic.CLIENTS.isdisjoint(classes):
        return dynamic.DynamicAdapter(client.client)
    if ("kr8s", "Api") in classes:
        return Kr8sAdapter(client, is_async=client._asyncio)
    if ("pykube", "HTTPClient") in classes:
        return PykubeAdapter(client)
    try:
        return OpenApiAdapter(getattr(client, "api_client", client))  # As a CoreV1Api has.
    except TypeError:
        raise TypeError(f"{type(client).__name__} is no client. {_CLIENTS}") from None


def _decoder(item: Any, adapter: Adapter, client: Any) -> Callable[[bytes], Any]:
    cls, classes = type(item), lineage(item)
    if ("lightkube", "Resource") in classes or ("lightkube", "DictMixin") in classes:
        return lambda content: cls.from_dict(json.loads(content))
    if ("kr8s", "APIObject") in classes:
        if isinstance(adapter, Kr8sAdapter):
            return lambda content: cls(json.loads(content), api=client)
    elif ("pykube", "APIObject") in classes:
        if isinstance(adapter, PykubeAdapter):
            return lambda content: cls(client, json.loads(content))
    elif (model := model_of(item)) is None:
        return json.loads
    elif isinstance(adapter, OpenApiAdapter):
        return adapter.decoder(model)
    raise TypeError(f"{cls.__name__} belongs to another library than the client. Pass a dict.")
