"""Support for lightkube's `Client` and `AsyncClient`."""

import importlib
import json
from collections.abc import Mapping
from functools import partial
from typing import Any

from kconflict._address import Address
from kconflict._clients import base
from kconflict._clients.base import Adapter, BoundClient, Decode, ErrorAnswer, Reply, Request
from kconflict._clients.lightkube_generic import GenericEditContext
from kconflict._clients.seams import Method, Seam, seen_in, watching, watching_async

_GENERIC = "lightkube.core.generic_client"
_DEFAULT_TIMEOUT = 10  # lightkube's default, which cannot be told from a 10 that the user set.


class Lightkube(base.ClientLibrary):
    """Support for the errors, objects and requests of lightkube."""

    packages = ("lightkube",)
    http_libraries = ("httpx", "httpx2")
    client_name = "a lightkube client"
    read_examples = ('lightkube_client.get, Deployment, "web", namespace="default"',)
    seams = (
        Seam(_GENERIC, "GenericSyncClient", "send", partial(watching, seen_in)),
        Seam(_GENERIC, "GenericAsyncClient", "send", partial(watching_async, seen_in)),
    )

    def answer_in(self, error: Any) -> ErrorAnswer | None:
        if not self.is_a(error, "ApiError"):
            return None
        status = error.status if isinstance(error.status, Mapping) else error.status.to_dict()
        code = status.get("code") or getattr(error.response, "status_code", None)
        return ErrorAnswer.of(code, status)

    def as_status(self, value: Any) -> object:
        return value.to_dict() if self.is_a(value, "Status") else value

    def type_of(self, item: Any) -> tuple[str, str] | None:
        if not self.is_a(item, "Resource"):
            return None
        resource = importlib.import_module("lightkube.core.resource").api_info(type(item)).resource
        return resource.api_version, resource.kind

    def drops_attributes(self, mapping: Any) -> bool:
        return self.is_a(mapping, "Generic")

    def decoder(self, item: Any, client: Any, adapter: Adapter) -> Decode:
        return _decoder(type(item)) if self.is_a(item, "Resource", "DictMixin") else json.loads

    def edit_context(self, item: Any) -> base.EditContext:
        return GenericEditContext(item) if self.is_a(item, "Generic") else base.EditContext()

    def adapter_for(self, client: Any) -> Adapter | None:
        return LightkubeAdapter(client) if self.is_a(client, "Client", "AsyncClient") else None

    def bind_read(
        self, owner: Any, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> BoundClient | None:
        if method != "get" or not self.is_a(owner, "Client", "AsyncClient"):
            return None
        return _bind(owner, *args, **kwargs)

    def lease_read(self, client: Any) -> Method:
        resources = importlib.import_module("lightkube.resources.coordination_v1")
        return partial(client.get, resources.Lease)


def _decoder(resource: Any) -> Decode:
    return lambda content: resource.from_dict(json.loads(content))


def _bind(client: Any, res: Any, name: str, *, namespace: str | None = None) -> BoundClient:
    resources = importlib.import_module("lightkube.core.resource")
    if not (isinstance(res, type) and issubclass(res, resources.Resource)):
        raise TypeError("Its first argument has to be a lightkube resource class.")
    adapter, info = LightkubeAdapter(client), resources.api_info(res)
    owner = info.parent or info.resource
    scoped = issubclass(res, resources.NamespacedResource | resources.NamespacedSubResource)
    where = owner.group, owner.version, info.plural
    scope = (namespace or client.namespace) if scoped else None
    address = Address(adapter.server, *where, scope, name, info.action or "", info.resource.kind)
    return BoundClient(adapter, _decoder(res), base.known(address.checked()))


class LightkubeAdapter(Adapter):
    """Sends through the client's inner layer, as its public `delete` takes no preconditions."""

    def __init__(self, client: Any) -> None:
        self._generic = client._client
        self._http = self._generic._client
        self.is_async = ("lightkube", "AsyncClient") in base.lineage(client)
        self.dry_run = bool(self._generic._dry_run)

    @property
    def own_timeout(self) -> float | None:
        timeout = self._http.timeout
        return None if timeout == type(timeout)(_DEFAULT_TIMEOUT) else base.seconds_in(timeout)

    @property
    def server(self) -> str:
        return str(self._http.base_url)

    @property
    def identity(self) -> object:
        return id(self._generic)

    async def send(self, request: Request) -> Reply:
        manager = None if request.is_read else self._generic._field_manager
        built = self._http.build_request(
            request.method,
            request.path,
            params={**({"fieldManager": manager} if manager else {}), **request.query},
            content=request.content,
            headers=request.headers,
            timeout=request.timeout,
        )
        if self._http.follow_redirects and not request.is_read:
            sent = self._http.send(built, follow_redirects=False)
        else:
            # Go through the seam, so that the follow-up sees a NotFound.
            sent = self._generic.send(built)
        return base.reply_of(await sent if self.is_async else sent)

    def error(self, request: Request, reply: Reply) -> Exception:
        sent = self._http.build_request(request.method, request.path)
        try:
            self._generic.raise_for_status(base.httpx_response(sent, reply))
        except Exception as error:
            error.__cause__ = error.__context__ = None  # Drop httpx's error for the same reply.
            return error.with_traceback(None)
        raise AssertionError("The reply is no error.")
