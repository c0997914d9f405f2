"""lightkube's `Client` and `AsyncClient`.

Requests go through the client's inner layer, because its `delete` takes no preconditions.
"""

import importlib
import json
from collections.abc import Hashable
from typing import Any

from kconflict._address import Address
from kconflict._checks import lineage
from kconflict._transport.clients.base import Adapter, Handle, Reply, Request, httpx_response, known

CLIENTS = {("lightkube", "Client"), ("lightkube", "AsyncClient")}


class LightkubeAdapter(Adapter):
    def __init__(self, client: Any) -> None:
        self._generic = client._client
        self._http = self._generic._client
        self.is_async = ("lightkube", "AsyncClient") in lineage(client)
        self.dry_run = bool(self._generic._dry_run)
        self.own_timeout = self._http.timeout.read
        self.server = str(self._http.base_url)

    @property
    def sender(self) -> Hashable:
        return id(self._generic)

    def send(self, request: Request) -> Any:
        manager = None if request.is_read else self._generic._field_manager
        built = self._http.build_request(
            request.method,
            request.path,
            params={**({"fieldManager": manager} if manager else {}), **request.query},
            content=request.content,
            headers=request.headers,
            timeout=request.timeout,
        )
        sent = self._http.send(built, **({} if request.is_read else {"follow_redirects": False}))
        return _reply_to(sent) if self.is_async else _reply(sent)

    def error(self, request: Request, reply: Reply) -> Exception:
        response = httpx_response(self._http.build_request(request.method, request.path), reply)
        try:
            self._generic.raise_for_status(response)
        except Exception as error:
            error.__cause__ = error.__context__ = None  # httpx's, for the same reply.
            return error.with_traceback(None)
        raise AssertionError("The reply is no error.")


def _reply(response: Any) -> Reply:
    return Reply(response.status_code, response.headers, response.content)


async def _reply_to(sent: Any) -> Reply:
    return _reply(await sent)


def adapt(client: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Handle | None:
    if name != "get" or CLIENTS.isdisjoint(lineage(client)):
        return None
    return _handle(client, *args, **kwargs)


def _handle(client: Any, res: Any, name: str, *, namespace: str | None = None) -> Handle:
    resources = importlib.import_module("lightkube.core.resource")
    if not (isinstance(res, type) and issubclass(res, resources.Resource)):
        raise TypeError("Its first argument has to be a lightkube resource class.")
    adapter, info = LightkubeAdapter(client), resources.api_info(res)
    owner = info.parent or info.resource
    scoped = issubclass(res, resources.NamespacedResource | resources.NamespacedSubResource)
    address = Address(
        adapter.server,
        owner.group,
        owner.version,
        info.plural,
        (namespace or client.namespace) if scoped else None,
        name,
        info.action or "",
        info.resource.kind,
    )
    resource: Any = res
    return Handle(
        adapter, lambda content: resource.from_dict(json.loads(content)), known(address.checked())
    )
