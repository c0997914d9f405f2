"""`resource.get` of the dynamic clients, which is a partial of `DynamicClient.get`."""

import importlib
from typing import Any

from kconflict._address import Target
from kconflict._checks import lineage
from kconflict._transport.clients.openapi import OpenApiAdapter

_CLIENTS = {("kubernetes", "DynamicClient"), ("kubernetes_asyncio", "DynamicClient")}


class DynamicAdapter(OpenApiAdapter):
    def _error(self, status: int, reason: str, headers: Any, body: bytes | str) -> Exception:
        errors = importlib.import_module(f"{self._package}.dynamic.exceptions")
        plain = super()._error(status, reason, headers, body)
        return errors.api_exception(plain)  # type: ignore[no-any-return]


def adapt(client: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if name != "get" or _CLIENTS.isdisjoint(lineage(client)):
        return None
    return _adapter(client, *args, **kwargs)


def _adapter(
    client: Any, resource: Any, name: Any = None, namespace: Any = None, **options: Any
) -> DynamicAdapter:
    if resource.namespaced and not namespace:
        raise TypeError(f"{resource.kind} is namespaced, so it needs namespace=.")
    plural, _, subresource = resource.name.partition("/")
    target = Target(
        client.client.configuration.host,
        resource.group or "",
        resource.api_version,
        plural,
        namespace if resource.namespaced else None,
        name,
        subresource,
        resource.kind,
    )
    return DynamicAdapter(client.client, target, options=options)
