"""Support for pykube-ng. It has no read call that names one object, so refs come from `of`."""

import importlib
import json
from collections.abc import Mapping
from functools import partial
from typing import Any

from kconflict._clients import base
from kconflict._clients.base import Adapter, Decode, ErrorAnswer, Reply, Request, stand_in
from kconflict._clients.edit_context import WrapperEditContext
from kconflict._clients.seams import Seam, seen_in, watching


class Pykube(base.ClientLibrary):
    """Support for the errors, objects and requests of pykube-ng."""

    packages = ("pykube",)
    http_libraries = ("requests",)
    client_name = "the HTTPClient of pykube"
    seams = (Seam("pykube.http", "KubernetesHTTPAdapter", "send", partial(watching, seen_in)),)

    def answer_in(self, error: Any) -> ErrorAnswer | None:
        if self.is_a(error, "HTTPError"):
            return ErrorAnswer.of(error.code, {"message": str(error)})
        return ErrorAnswer(404, {}) if self.is_a(error, "ObjectDoesNotExist") else None

    def headers_in(self, error: Any) -> object:
        """Take the headers from the chained error of requests, as pykube's own has no response."""
        return super().headers_in(error.__context__)

    def was_resent(self, error: Any) -> bool:
        return super().was_resent(error.__context__)

    def contents_of(self, item: Any) -> Mapping[str, Any] | None:
        return item.obj if self.is_a(item, "APIObject") else None

    def type_of(self, item: Any) -> tuple[str, str] | None:
        return (item.version, item.kind) if self.is_a(item, "APIObject") else None

    def decoder(self, item: Any, client: Any, adapter: Adapter) -> Decode | None:
        if not self.is_a(client, "HTTPClient"):
            return None
        cls = type(item)
        return lambda content: cls(client, json.loads(content))

    def edit_context(self, item: Any) -> base.EditContext:
        return WrapperEditContext(item, "obj", ("patch", "delete"))

    def client_of(self, item: Any) -> object:
        return getattr(item, "api", None)

    def adapter_for(self, client: Any) -> Adapter | None:
        return PykubeAdapter(client) if self.is_a(client, "HTTPClient") else None


class PykubeAdapter(Adapter):
    """Sends through the requests session of an `HTTPClient`."""

    def __init__(self, api: Any) -> None:
        self._api = api
        self.dry_run = bool(api.dry_run)

    @property
    def own_timeout(self) -> float | None:
        # Compare by identity, as nothing else shows whether the user has set the timeout.
        default = importlib.import_module("pykube.http").DEFAULT_HTTP_TIMEOUT
        return None if self._api.timeout is default else base.seconds_in(self._api.timeout)

    @property
    def server(self) -> str:
        return str(self._api.url)

    @property
    def identity(self) -> object:
        return id(self._api)

    async def send(self, request: Request) -> Reply:
        session = self._api.session
        if not request.is_read:  # Turn off the user's `max_retries`, which would resend a write.
            once = importlib.import_module("urllib3").Retry(0, read=False)
            adapters = {at: stand_in(one, max_retries=once) for at, one in session.adapters.items()}
            session = stand_in(session, adapters=adapters)
        response = session.request(
            request.method,
            self.server.rstrip("/") + request.path + request.query_string,
            data=request.content,
            headers=request.headers,
            timeout=request.timeout,
            allow_redirects=request.is_read,
        )
        return base.reply_of(response)

    def error(self, request: Request, reply: Reply) -> Exception:
        _, status, text = ErrorAnswer.of(reply.status, reply.content, f"HTTP {reply.status}")
        http_error = importlib.import_module("pykube.exceptions").HTTPError
        return http_error(reply.status, status.get("message", text))  # type: ignore[no-any-return]
