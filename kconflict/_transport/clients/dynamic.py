"""`resource.get` of the dynamic clients, which is a partial of `DynamicClient.get`."""

import importlib
import json
from typing import Any

from kconflict._address import Address
from kconflict._checks import lineage
from kconflict._transport.clients.base import Handle, Reply, Request, known
from kconflict._transport.clients.openapi import OpenApiAdapter

CLIENTS = {("kubernetes", "DynamicClient"), ("kubernetes_asyncio", "DynamicClient")}


class DynamicAdapter(OpenApiAdapter):
    def error(self, request: Request, reply: Reply) -> Exception:
        errors = importlib.import_module(f"{self._package}.dynamic.exceptions")
        return errors.api_exception(super().error(request, reply))  # type: ignore[no-any-return]


def adapt(client: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Handle | None:
    if name != "get" or CLIENTS.isdisjoint(lineage(client)):
        return None
    return _handle(client, *args, **kwargs)


def _handle(
    client: Any, resource: Any, name: Any = None, namespace: Any = None, **options: Any
) -> Handle:
    if resource.namespaced and not namespace:
        raise TypeError(f"{resource.kind} is namespaced, so it needs namespace=.")
    plural, _, subresource = resource.name.partition("/")
    address = Address(
        client.client.configuration.host,
        resource.group or "",
        resource.api_version,
        plural,
        namespace if resource.namespaced else None,
        name,
        subresource,
        resource.kind,
    )
    return Handle(DynamicAdapter(client.client, options), json.loads, known(address.checked()))
