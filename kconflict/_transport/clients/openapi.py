"""Raw requests through the ApiClient of kubernetes, kubernetes.aio and kubernetes_asyncio.

The client adds its host and credentials, and a stand-in for its connection pool does the rest.
There are two generations of ApiClient: the newer one (kubernetes 37) has `param_serialize`.
"""

import importlib
import inspect
import re
from collections.abc import Callable, Hashable
from http.client import responses
from types import SimpleNamespace
from typing import Any

from kconflict._checks import lineage
from kconflict._transport.clients.base import Adapter, Reply, Request, stand_in

_BEFORE_KIND = re.compile(r"^\w*?V\d+(?:(?:alpha|beta)\d+)?")  # As in CoreV1Event.
_RAW = {"_preload_content": False, "_return_http_data_only": True}


def package_of(api_client: object) -> str:
    """`kubernetes`, `kubernetes.aio` or `kubernetes_asyncio`."""
    classes = lineage(api_client)
    for root in ("kubernetes", "kubernetes_asyncio"):
        if cls := classes.get((root, "ApiClient")):
            return cls.__module__.partition(".client")[0]
    raise TypeError("It has no real ApiClient behind it.")


def model_of(item: object) -> str | None:
    """The name of the generated model that `item` is, or extends."""
    generated = (cls for cls in type(item).__mro__ if ".client.models." in cls.__module__)
    return next((cls.__name__ for cls in generated), None)


def kind_of_model(model: str) -> str:
    return _BEFORE_KIND.sub("", model)


class OpenApiAdapter(Adapter):
    def __init__(self, api_client: Any, options: dict[str, Any] | None = None) -> None:
        self._client = api_client
        self._package = package_of(api_client)
        self._newer = hasattr(api_client, "param_serialize")
        self.is_async = self._package != "kubernetes"
        self.server = api_client.configuration.host

        # Whatever the read call says about who is asking holds for the writes too.
        options = options or {}
        self._headers = dict(options.get("_headers") or options.get("header_params") or {})
        self._auth = {key: options[key] for key in ("_request_auth",) if options.get(key)}
        own = options.get("_request_timeout")
        own = sum(own) if isinstance(own, tuple) and all(own) else own
        self.own_timeout = own if isinstance(own, int | float) else None

    @property
    def sender(self) -> Hashable:
        return id(self._client), repr((self._headers, self._auth))

    def send(self, request: Request) -> Any:
        return self._send_async(request) if self.is_async else self._send(request)

    def decoder(self, model: str) -> Callable[[bytes], Any]:
        deserialize = self._client.deserialize
        if self._newer:
            return lambda content: deserialize(content.decode(), model, "application/json")
        return lambda content: deserialize(SimpleNamespace(data=content), model)

    def error(self, request: Request, reply: Reply) -> Exception:
        api_exception = importlib.import_module(f"{self._package}.client.exceptions").ApiException
        response = SimpleNamespace(
            status=reply.status,
            reason=responses.get(reply.status, ""),
            headers=reply.headers,
            getheaders=lambda: reply.headers,
            data=reply.content.decode(errors="replace"),
        )
        if not self._newer:
            return api_exception(http_resp=response)  # type: ignore[no-any-return]
        try:
            raise api_exception.from_response(http_resp=response, body=response.data, data=None)
        except api_exception as error:  # It raises the subclass that it picks.
            return error.with_traceback(None)  # type: ignore[no-any-return]

    def _arguments(self, request: Request) -> dict[str, Any]:
        return {
            "resource_path": request.path + request.query_string,
            "method": request.method,
            "header_params": request.over(self._headers),
            "auth_settings": ["BearerToken"],
            **self._auth,
        }

    def _with_pool(self, pool: object, request: Request) -> Any:
        client, rest = self._client, self._client.rest_client
        # The client's own retries would resend a write, or sleep past the deadline.
        changes: dict[str, object] = {"_effective_retry_options": None}
        if getattr(client.configuration, "client_go_retries", False):
            changes["configuration"] = stand_in(client.configuration, client_go_retries=False)
        return stand_in(
            client,
            rest_client=stand_in(rest, pool_manager=pool, **changes),
            default_headers=request.over(client.default_headers),
        )

    def _send(self, request: Request) -> Reply:
        from kconflict._transport.clients.urllib3_pool import BoundedPool

        pool = BoundedPool(self._client.rest_client.pool_manager, request)
        client = self._with_pool(pool, request)
        try:
            if self._newer:
                client.call_api(*client.param_serialize(**self._arguments(request)))
            else:
                client.call_api(**self._arguments(request), **_RAW)
        except Exception as error:
            if not getattr(error, "status", None) or pool.response is None:
                raise  # Else it is the older generation, which raises for any answer but a 2xx.
        return Reply(pool.response.status, pool.response.headers, pool.response.data)

    async def _send_async(self, request: Request) -> Reply:
        from kconflict._transport.clients.aiohttp_pool import SendOnce

        client, rest, arguments = self._client, self._client.rest_client, self._arguments(request)
        if not request.is_read:
            if rest.pool_manager is None:  # The newer generation makes it at its first request.
                rest.pool_manager = rest._create_pool_manager()
            client = self._with_pool(SendOnce(rest.pool_manager, request), request)
        if self._newer:
            serialised = client.param_serialize(**arguments)
            if inspect.isawaitable(serialised):
                serialised = await serialised
            wrapped = await client.call_api(*serialised, _request_timeout=request.timeout)
            response = wrapped.response
        else:
            response = await client.call_api(**arguments, **_RAW, _request_timeout=request.timeout)
        return Reply(response.status, response.headers, await response.read())
