"""kr8s, sync and async.

An object class's `get` is never called: it lists, and polls for two seconds before a 404.
"""

import asyncio
import importlib
import json
from collections.abc import Hashable
from typing import Any

from kconflict import _checks
from kconflict._address import Address
from kconflict._recognise.client_errors import from_body
from kconflict._transport.clients.base import Adapter, Handle, Reply, Request, httpx_response


class Kr8sAdapter(Adapter):
    def __init__(self, api: Any, *, is_async: bool) -> None:
        self.is_async = is_async
        self._kr8s = importlib.import_module("kr8s")
        self._given_api = self.api = api

    @property
    def server(self) -> str:  # type: ignore[override]
        return str(self.api.auth.server)

    @property
    def sender(self) -> Hashable:
        return id(self.api)

    async def connect(self, timeout: float) -> None:
        """As kr8s does without `api=`: take the client that it has cached at this moment."""
        if self._given_api is None:
            api = self._run(self._cached_api, timeout)
            self.api = await api if self.is_async else api

    def send(self, request: Request) -> Any:
        return self._run(self._send, request)

    def error(self, request: Request, reply: Reply) -> Exception:
        url = self.server.rstrip("/") + request.path
        sent = importlib.import_module("httpx").Request(request.method, url)
        _, status, text = from_body(reply.status, reply.content, f"HTTP {reply.status}")
        message = status.get("message", text)
        error: Exception = self._kr8s.ServerError(
            message, status or text, httpx_response(sent, reply)
        )
        if reply.status == 404 and request.method != "POST":
            error, cause = self._kr8s.NotFoundError(message), error
            error.__cause__ = cause
        return error

    def _run(self, function: Any, *args: Any) -> Any:
        if self.is_async:
            return function(*args)
        # Sync kr8s keeps its connections on an event loop in a thread of its own.
        return importlib.import_module("kr8s._async_utils").Portal().call(function, *args)

    async def _cached_api(self, timeout: float) -> Any:
        async with asyncio.timeout(timeout):  # A new client asks the server for its version.
            return await self._kr8s.asyncio.api(_asyncio=self.is_async)

    async def _send(self, request: Request) -> Reply:
        # Left to check the status, kr8s logs in again after a 403, which closes the session under
        # every other request. Only a 401 is worth that.
        response = await self._call(request, raise_for_status=False)
        if response.status_code == 401:
            try:
                response = await self._call(request, raise_for_status=True)
            except self._kr8s.ServerError as error:
                response = error.response
        return Reply(response.status_code, response.headers, response.content)

    async def _call(self, request: Request, *, raise_for_status: bool) -> Any:
        base, _, url = request.path[1:].partition("/")
        async with self.api.call_api(
            request.method,
            version="",
            base=f"/{base}",
            url=url,
            params=dict(request.query),
            content=request.content,
            headers=request.headers,
            timeout=request.timeout,
            follow_redirects=request.is_read,
            raise_for_status=raise_for_status,
        ) as response:
            return response


def adapt(cls: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Handle | None:
    if name != "get" or not isinstance(cls, type):
        return None
    if not any(ancestor.__module__ == "kr8s._objects" for ancestor in cls.__mro__):
        return None
    return _handle(cls, *args, **kwargs)


def _handle(
    cls: Any, name: Any = None, namespace: str | None = None, api: Any = None, **_: Any
) -> Handle:
    _checks.text("The object's name", name)
    adapter = Kr8sAdapter(api, is_async=cls._asyncio)

    async def locate(requests: Any) -> Address:
        await adapter.connect(requests.timeout)
        group, _, version = cls.version.rpartition("/")
        scope = (namespace or adapter.api.namespace) if cls.namespaced else None
        return Address(
            adapter.server, group, version, cls.endpoint, scope, name, kind=cls.kind
        ).checked()

    return Handle(adapter, lambda content: cls(json.loads(content), api=adapter.api), locate)
