"""The `get` of a kr8s object class, sync and async.

`get` itself is never called: it lists, and polls for two seconds before it reports a 404.
"""

import asyncio
import importlib
import json
from typing import Any

from kconflict import _checks
from kconflict._address import Target
from kconflict._transport.clients.base import Reply, Request


class Kr8sAdapter:
    def __init__(
        self, cls: Any, name: Any = None, namespace: str | None = None, api: Any = None, **_: Any
    ) -> None:
        _checks.text("The object's name", name)
        self.is_async: bool = cls._asyncio
        self._kr8s = importlib.import_module("kr8s")
        self._class = cls
        self._name = name
        self._namespace = namespace
        self._given_api = self._api = api

    def locate(self, timeout: float) -> Any:
        return self._run(self._locate, timeout)

    def send(self, request: Request) -> Any:
        return self._run(self._send, request)

    def decode(self, content: bytes) -> Any:
        return self._class(json.loads(content), api=self._api)

    def with_body(self, error: Any, body: str) -> Exception:
        status = json.loads(body)
        response = type(error.response)(error.response.status_code, text=body)
        return type(error)(status["message"], status, response)  # type: ignore[no-any-return]

    def _run(self, function: Any, *args: Any) -> Any:
        if self.is_async:
            return function(*args)
        # Sync kr8s keeps its connections on an event loop in a thread of its own.
        return importlib.import_module("kr8s._async_utils").Portal().call(function, *args)

    async def _locate(self, timeout: float) -> Target:
        # As `get` does: without api=, the client that kr8s has cached at the time of the call.
        async with asyncio.timeout(timeout):  # A new client asks the server for its version.
            api = self._given_api or await self._kr8s.asyncio.api(_asyncio=self.is_async)
        self._api, cls = api, self._class
        group, _, version = cls.version.rpartition("/")
        namespace = (self._namespace or api.namespace) if cls.namespaced else None
        return Target(
            api.auth.server, group, version, cls.endpoint, namespace, self._name, kind=cls.kind
        )

    async def _send(self, request: Request) -> Reply:
        base, _, url = request.path[1:].partition("/")
        try:
            async with self._api.call_api(
                request.method,
                version="",
                base=f"/{base}",
                url=url,
                content=request.content,
                headers={"Content-Type": request.content_type},
                timeout=request.timeout,
            ) as response:
                return Reply(response.content, response.headers.get("warning", ""))
        except self._kr8s.ServerError as error:
            if error.response.status_code == 404 and request.method != "POST":
                raise self._kr8s.NotFoundError(str(error)) from error
            raise


def adapt(cls: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if name != "get" or not isinstance(cls, type):
        return None
    if not any(ancestor.__module__ == "kr8s._objects" for ancestor in cls.__mro__):
        return None
    return Kr8sAdapter(cls, *args, **kwargs)
