"""What an adapter has to do to reach an object."""

import json
from typing import Any, NamedTuple, Protocol

from kconflict._json.encode import Json


class Request(NamedTuple):
    method: str
    path: str
    timeout: float
    body: Json | list[Json] | None = None
    resend: bool = True  # Whether the transport may repeat a GET. It never repeats a write.

    @property
    def content_type(self) -> str:
        return "application/json-patch+json" if self.method == "PATCH" else "application/json"

    @property
    def content(self) -> str | None:
        return None if self.body is None else json.dumps(self.body)


class Reply(NamedTuple):
    content: bytes
    warnings: str  # The Warning headers, joined.


class Adapter(Protocol):
    """One client's way to make a raw request. Raw, so that no field is lost in a model."""

    is_async: bool

    def locate(self, timeout: float) -> Any:
        """The `Target`, or an awaitable of it."""

    def send(self, request: Request) -> Any:
        """The `Reply`, or an awaitable of it. Raises the client's own error. Sends a write once."""

    def decode(self, content: bytes) -> Any:
        """The object as the user's read call would return it."""

    def with_body(self, error: Any, body: str) -> Exception:
        """A new error like one that `send` raised, had the response carried `body`."""
