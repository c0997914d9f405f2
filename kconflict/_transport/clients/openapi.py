"""Raw requests through the ApiClient of kubernetes, kubernetes.aio and kubernetes_asyncio.

Their generated methods cannot send a JSON patch to a custom object in every version, and hide
the response's unknown fields and warnings. There are two generations of ApiClient: the newer
one (kubernetes 37) has `param_serialize`.
"""

import copy
import importlib
import inspect
import json
from types import SimpleNamespace
from typing import Any

from kconflict._address import Target
from kconflict._checks import lineage
from kconflict._transport.clients.base import Reply, Request


def package_of(api_client: object) -> str:
    """`kubernetes`, `kubernetes.aio` or `kubernetes_asyncio`."""
    classes = lineage(api_client)
    for root in ("kubernetes", "kubernetes_asyncio"):
        if cls := classes.get((root, "ApiClient")):
            return cls.__module__.partition(".client")[0]
    raise TypeError("It has no real ApiClient behind it.")


class OpenApiAdapter:
    def __init__(
        self,
        api_client: Any,
        target: Target,
        model: str | None = None,
        options: dict[str, Any] | None = None,
    ) -> None:
        self._client = api_client
        self._target = target
        self._model = model
        self._package = package_of(api_client)
        self._newer = hasattr(api_client, "param_serialize")
        self.is_async = self._package != "kubernetes"

        # Whatever the read call says about who is asking holds for the writes too.
        options = options or {}
        headers = options.get("_headers") or options.get("header_params") or {}
        self._headers = {k: v for k, v in headers.items() if k.lower() != "accept"}
        self._auth = {key: options[key] for key in ("_request_auth",) if options.get(key)}
        own = options.get("_request_timeout")
        self._own_timeout = sum(own) if isinstance(own, tuple) and all(own) else own

    def locate(self, timeout: float) -> Target:
        return self._target

    def send(self, request: Request) -> Any:
        if isinstance(self._own_timeout, int | float) and 0 < self._own_timeout < request.timeout:
            request = request._replace(timeout=float(self._own_timeout))
        return self._send_async(request) if self.is_async else self._send(request)

    def decode(self, content: bytes) -> Any:
        if self._model is None:
            return json.loads(content)
        if self._newer:
            return self._client.deserialize(content.decode(), self._model, "application/json")
        return self._client.deserialize(SimpleNamespace(data=content), self._model)

    def with_body(self, error: Any, body: str) -> Exception:
        return self._error(error.status, error.reason, error.headers, body.encode())

    def _arguments(self, request: Request) -> dict[str, Any]:
        headers = {"Accept": "application/json", "Content-Type": request.content_type}
        return {
            "resource_path": request.path,
            "method": request.method,
            "header_params": self._headers | headers,
            "body": request.body,
            "auth_settings": ["BearerToken"],
            **self._auth,
        }

    def _with_pool(self, pool: object) -> Any:
        # Shallow copies share the connections and the credentials, and leave the user's client be.
        client = copy.copy(self._client)
        client.rest_client = copy.copy(client.rest_client)
        client.rest_client.pool_manager = pool
        return client

    def _send(self, request: Request) -> Reply:
        from kconflict._transport.clients.urllib3_pool import BoundedPool

        client = self._with_pool(BoundedPool(self._client.rest_client.pool_manager, request))
        if self._newer:
            response = client.call_api(*client.param_serialize(**self._arguments(request))).response
            return self._reply(response, response.data)
        try:
            response = client.call_api(**self._arguments(request), **_RAW)
        except Exception as error:
            if not getattr(error, "status", None):
                raise
            failure: Any = error
        else:
            return self._reply(response, response.data)
        raise self._error(failure.status, failure.reason, failure.headers, failure.body)

    async def _send_async(self, request: Request) -> Reply:
        client, arguments = self._client, self._arguments(request)
        if request.method == "DELETE":
            from kconflict._transport.clients.aiohttp_pool import SendOnce

            # The read that comes before every delete has made the session.
            client = self._with_pool(SendOnce(client.rest_client.pool_manager))
            # Or `Configuration.retries` would resend it.
            client.rest_client._effective_retry_options = None
        if self._newer:
            serialised = client.param_serialize(**arguments)
            if inspect.isawaitable(serialised):
                serialised = await serialised
            response = (
                await client.call_api(*serialised, _request_timeout=request.timeout)
            ).response
        else:
            response = await client.call_api(**arguments, **_RAW, _request_timeout=request.timeout)
        return self._reply(response, await response.read())

    def _reply(self, response: Any, content: bytes) -> Reply:
        if not 200 <= response.status <= 299:
            raise self._error(response.status, response.reason, response.headers, content)
        warnings = (value for key, value in response.headers.items() if key.lower() == "warning")
        return Reply(content, ", ".join(warnings))

    def _error(self, status: int, reason: str, headers: Any, body: bytes | str) -> Exception:
        """The exception that a generated method raises for this response."""
        api_exception = importlib.import_module(f"{self._package}.client.exceptions").ApiException
        response = SimpleNamespace(
            status=status,
            reason=reason,
            headers=headers,
            getheaders=lambda: headers,
            data=body.decode(errors="replace") if isinstance(body, bytes) else body,
        )
        if not self._newer:
            return api_exception(http_resp=response)  # type: ignore[no-any-return]
        try:
            raise api_exception.from_response(http_resp=response, body=response.data, data=None)
        except api_exception as error:  # It raises the subclass that it picks.
            return error.with_traceback(None)  # type: ignore[no-any-return]


_RAW = {"_preload_content": False, "_return_http_data_only": True}
