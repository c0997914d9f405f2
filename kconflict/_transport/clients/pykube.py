"""pykube-ng's `HTTPClient`. It has no read call that names one object, so only `of` gets here."""

import importlib
from collections.abc import Hashable
from typing import Any

from kconflict._recognise.client_errors import from_body
from kconflict._transport.clients.base import Adapter, Reply, Request, stand_in


class PykubeAdapter(Adapter):
    def __init__(self, api: Any) -> None:
        self._api = api
        self.server = api.url
        self.dry_run = bool(api.dry_run)
        self.own_timeout = api.timeout if isinstance(api.timeout, int | float) else None

    @property
    def sender(self) -> Hashable:
        return id(self._api)

    def send(self, request: Request) -> Reply:
        session = self._api.session
        if not request.is_read:  # The user's `max_retries` would resend it.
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
        return Reply(response.status_code, response.headers, response.content)

    def error(self, request: Request, reply: Reply) -> Exception:
        _, status, text = from_body(reply.status, reply.content, f"HTTP {reply.status}")
        http_error = importlib.import_module("pykube.exceptions").HTTPError
        return http_error(reply.status, status.get("message", text))  # type: ignore[no-any-return]
