"""`Client.get` and `AsyncClient.get` of lightkube.

Requests go through the client's inner layer, because its `delete` takes no preconditions.
"""

import importlib
import json
from typing import Any

from kconflict._address import Target
from kconflict._checks import lineage
from kconflict._transport.clients.base import Reply, Request


class LightkubeAdapter:
    def __init__(
        self, client: Any, is_async: bool, res: Any, name: str, *, namespace: str | None = None
    ) -> None:
        resources = importlib.import_module("lightkube.core.resource")
        if not (isinstance(res, type) and issubclass(res, resources.Resource)):
            raise TypeError("Its first argument has to be a lightkube resource class.")
        self.is_async = is_async
        self._resource: Any = res
        self._generic = client._client
        self._http = self._generic._client
        info = resources.api_info(res)
        owner = info.parent or info.resource
        scoped = issubclass(res, resources.NamespacedResource | resources.NamespacedSubResource)
        self._target = Target(
            str(self._http.base_url),
            owner.group,
            owner.version,
            info.plural,
            (namespace or self._generic.namespace) if scoped else None,
            name,
            info.action or "",
            info.resource.kind,
        )

    def locate(self, timeout: float) -> Target:
        return self._target

    def send(self, request: Request) -> Any:
        sent = self._http.send(self._build(request))
        return self._finish(sent) if self.is_async else self._reply(sent)

    def decode(self, content: bytes) -> Any:
        return self._resource.from_dict(json.loads(content))

    def with_body(self, error: Any, body: str) -> Exception:
        response = type(error.response)(error.response.status_code, text=body)
        return type(error)(request=error.request, response=response)  # type: ignore[no-any-return]

    def _build(self, request: Request) -> Any:
        params = {}
        if request.method != "GET" and self._generic._field_manager:
            params["fieldManager"] = self._generic._field_manager
        if request.method != "GET" and self._generic._dry_run:
            params["dryRun"] = "All"
            if request.method == "DELETE" and isinstance(request.body, dict):
                # A DELETE with a body has its query ignored.
                request = request._replace(body=request.body | {"dryRun": ["All"]})
        return self._http.build_request(
            request.method,
            request.path,
            params=params,
            content=request.content,
            headers={"Content-Type": request.content_type},
            timeout=min(request.timeout, self._http.timeout.read or request.timeout),
        )

    async def _finish(self, sent: Any) -> Reply:
        return self._reply(await sent)

    def _reply(self, response: Any) -> Reply:
        self._generic.raise_for_status(response)
        return Reply(response.content, response.headers.get("warning", ""))


def adapt(client: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    classes = lineage(client)
    is_async = ("lightkube", "AsyncClient") in classes
    if name != "get" or not (is_async or ("lightkube", "Client") in classes):
        return None
    return LightkubeAdapter(client, is_async, *args, **kwargs)
