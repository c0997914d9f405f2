"""Support for kr8s, sync and async."""

import asyncio
import importlib
import json
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeVar

from kconflict import _validate
from kconflict._address import Address
from kconflict._clients import base
from kconflict._clients.base import Adapter, BoundClient, Decode, ErrorAnswer, Reply, Request
from kconflict._clients.edit_context import WrapperEditContext, after_assignments
from kconflict._clients.seams import MOMENTS, Seam, SeenRequest, look, passing_caller_on, seen_in

T = TypeVar("T")

_EMPTY_LIST = 200  # In bytes. A list that holds any object is longer.
# The methods of an object that write it to the server.
_WRITES = (
    *("patch", "delete", "scale", "annotate", "label", "remove_label", "set_owner"),
    *("cordon", "uncordon", "taint", "tolerate"),
)


class _WatchedCall:
    """Wraps the context manager that `call_api` returns, to show its response to the follow-up."""

    def __init__(self, call: Any) -> None:
        self._call = call

    async def __aenter__(self) -> Any:
        sent = next(MOMENTS)
        try:
            response = await self._call.__aenter__()
        except Exception as error:
            look(sent, seen_in, getattr(error, "response", None))
            raise
        look(sent, _seen, response)
        return response

    async def __aexit__(self, *exc_info: object) -> Any:
        return await self._call.__aexit__(*exc_info)


def _seen(response: Any) -> SeenRequest:
    """Describe a request of kr8s, and report an empty list for one name as a 404.

    kr8s gets an object by listing those of its name, and raises NotFound if there is none.
    """
    seen = seen_in(response)
    if seen.method == "GET" and seen.code == 200 and "fieldSelector=metadata.name%3D" in seen.url:
        headers = seen.headers
        is_json = headers.get("content-type") == "application/json"
        is_short = int(headers.get("content-length", _EMPTY_LIST)) < _EMPTY_LIST
        if is_json and is_short and "content-encoding" not in headers and "watch=" not in seen.url:
            return seen._replace(code=404)
    return seen


def _watched(call_api: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: _WatchedCall(call_api(*args, **kwargs))


class Kr8s(base.ClientLibrary):
    """Support for the errors, objects and requests of kr8s."""

    packages = ("kr8s",)
    http_libraries = ("httpx", "httpx2")
    client_name = "the API object of kr8s"
    read_examples = ('kr8s.objects.Deployment.get, "web", namespace="default"',)
    seams = (
        Seam("kr8s._api", "Api", "call_api", _watched),
        # The sync API sends from a thread of its own, whose stack has none of the user's code.
        Seam("kr8s._async_utils", "Portal", "call", passing_caller_on),
    )

    def answer_in(self, error: Any) -> ErrorAnswer | None:
        if self.is_a(error, "NotFoundError"):
            return self.answer_in(error.__cause__) or ErrorAnswer(404, {})
        if not self.is_a(error, "ServerError"):
            return None
        stated = error.status.get("code") if isinstance(error.status, Mapping) else error.status
        code = getattr(error.response, "status_code", stated)
        return ErrorAnswer.of(code, error.status, str(error))

    def contents_of(self, item: Any) -> Mapping[str, Any] | None:
        return item.raw if self.is_a(item, "APIObject") else None

    def decoder(self, item: Any, client: Any, adapter: Adapter) -> Decode | None:
        if not self.is_a(item, "APIObject"):
            return json.loads
        if not self.is_a(client, "Api"):
            return None
        cls = type(item)
        return lambda content: cls(json.loads(content), api=client)

    def edit_context(self, item: Any) -> base.EditContext:
        return _edit_context(item) if self.is_a(item, "APIObject") else base.EditContext()

    def client_of(self, item: Any) -> object:
        return getattr(item, "api", None) if self.is_a(item, "APIObject") else None

    def adapter_for(self, client: Any) -> Adapter | None:
        return Kr8sAdapter(client, is_async=client._asyncio) if self.is_a(client, "Api") else None

    def bind_read(
        self, owner: Any, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> BoundClient | None:
        """Bind to an object class's `get`, without calling it: it polls for 2 s before a 404."""
        if method != "get" or not isinstance(owner, type):
            return None
        if not any(ancestor.__module__ == "kr8s._objects" for ancestor in owner.__mro__):
            return None
        return _bind(owner, *args, **kwargs)


def _bind(
    cls: Any, name: Any = None, namespace: str | None = None, api: Any = None, **_: Any
) -> BoundClient:
    _validate.text("The object's name", name)
    adapter = Kr8sAdapter(api, is_async=cls._asyncio)

    async def locate(timeout: float) -> Address:
        await adapter.connect(timeout)
        group, _, version = cls.version.rpartition("/")
        scope = (namespace or adapter.api.namespace) if cls.namespaced else None
        address = Address(adapter.server, group, version, cls.endpoint, scope, name, kind=cls.kind)
        return address.checked()

    return BoundClient(adapter, lambda content: cls(json.loads(content), api=adapter.api), locate)


class Kr8sAdapter(Adapter):
    """Sends through the `call_api` of a kr8s API object."""

    def __init__(self, api: Any, *, is_async: bool) -> None:
        self.is_async = is_async
        self._kr8s = importlib.import_module("kr8s")
        self._given_api = self.api = api

    @property
    def own_timeout(self) -> float | None:
        return base.seconds_in(self.api.timeout)

    @property
    def server(self) -> str:
        return str(self.api.auth.server)

    @property
    def identity(self) -> object:
        return id(self.api)

    async def connect(self, timeout: float) -> None:
        """Take the client that kr8s has cached at this moment, unless the user gave `api=`."""
        if self._given_api is None:
            self.api = await self._run(self._cached_api, timeout)

    async def send(self, request: Request) -> Reply:
        return await self._run(self._send, request)

    def error(self, request: Request, reply: Reply) -> Exception:
        url = self.server.rstrip("/") + request.path
        sent = importlib.import_module("httpx").Request(request.method, url)
        _, status, text = ErrorAnswer.of(reply.status, reply.content, f"HTTP {reply.status}")
        message = status.get("message", text)
        response = base.httpx_response(sent, reply)
        error: Exception = self._kr8s.ServerError(message, status or text, response)
        if reply.status == 404 and request.method != "POST":
            error, cause = self._kr8s.NotFoundError(message), error
            error.__cause__ = cause
        return error

    async def _run(self, function: Callable[..., Awaitable[T]], *args: object) -> T:
        if self.is_async:
            return await function(*args)
        # Sync kr8s keeps its connections on an event loop in a thread of its own.
        portal = importlib.import_module("kr8s._async_utils").Portal()
        return portal.call(function, *args)  # type: ignore[no-any-return]

    async def _cached_api(self, timeout: float) -> Any:
        async with asyncio.timeout(timeout):  # A new client asks the server for its version.
            return await self._kr8s.asyncio.api(_asyncio=self.is_async)

    async def _send(self, request: Request) -> Reply:
        # Check the status here. Otherwise kr8s logs in again after a 403, which closes the session
        # under every other request. Only a 401 is worth that.
        response = await self._call(request, raise_for_status=False)
        if response.status_code == 401:
            try:
                response = await self._call(request, raise_for_status=True)
            except self._kr8s.ServerError as error:
                response = error.response
        return base.reply_of(response)

    async def _call(self, request: Request, *, raise_for_status: bool) -> Any:
        root, _, url = request.path[1:].partition("/")
        async with self.api.call_api(
            request.method,
            version="",
            base=f"/{root}",
            url=url,
            params=dict(request.query),
            content=request.content,
            headers=request.headers,
            timeout=request.timeout,
            follow_redirects=request.is_read,
            raise_for_status=raise_for_status,
        ) as response:
            return response


def _edit_context(item: Any) -> base.EditContext:
    _box_contents(item, "raw", item.raw)
    after_assignments(item.__class__, _box_contents)
    return WrapperEditContext(item, "raw", (*_WRITES, *(f"async_{name}" for name in _WRITES)))


def _box_contents(item: Any, name: str, contents: object) -> None:
    """Keep the contents of `item` in an `EditedBox`, also after `mutate` has replaced them."""
    from kconflict._clients.kr8s_box import EditedBox

    if name == "raw":
        item._raw = EditedBox(contents)
