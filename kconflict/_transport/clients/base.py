"""What every client's adapter provides: raw requests, so that no field is lost in a model."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Hashable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlencode

from kconflict._address import Address
from kconflict._json import spelling

T = TypeVar("T")
# Takes the call's `Patience`, as it may have to ask the server.
Locate = Callable[[Any], Coroutine[Any, Any, Address]]

_SENDING = {"call_api", "request", "send", "GET", "POST", "PUT", "PATCH", "DELETE"}


class Request(NamedTuple):
    method: str
    path: str
    timeout: float
    body: Any = None
    query: Mapping[str, str] = MappingProxyType({})
    resend: bool = True  # Whether the transport may repeat a GET. It never repeats a write.

    @property
    def is_read(self) -> bool:
        return self.method == "GET"

    @property
    def query_string(self) -> str:
        return f"?{urlencode(self.query)}" if self.query else ""

    @property
    def headers(self) -> dict[str, str]:
        content_type = "json"
        if self.method == "PATCH":
            content_type = "json-patch+json" if isinstance(self.body, list) else "apply-patch+yaml"
        return {"Accept": "application/json", "Content-Type": f"application/{content_type}"}

    @property
    def content(self) -> bytes | None:
        if isinstance(self.body, list):
            return spelling.patch(self.body)
        return None if self.body is None else spelling.dumps(self.body)

    def over(self, headers: Mapping[str, str]) -> dict[str, str]:
        """`headers`, with ours in place of any default that the user has set for them."""
        ours = self.headers
        return {name: value for name, value in headers.items() if name.title() not in ours} | ours


class Reply(NamedTuple):
    """Any HTTP answer."""

    status: int
    headers: Mapping[str, str]  # Case-insensitive.
    content: bytes


class Adapter(ABC):
    """One client's way to reach its server."""

    is_async = False
    dry_run = False
    own_timeout: float | None = None  # What the user has allowed for one request.
    server: str

    @property
    @abstractmethod
    def sender(self) -> Hashable:
        """Equal for two adapters only if the server cannot tell their requests apart."""

    @abstractmethod
    def send(self, request: Request) -> Any:
        """The `Reply`, or an awaitable of it. A write is sent once, and follows no redirect."""

    @abstractmethod
    def error(self, request: Request, reply: Reply) -> Exception:
        """The exception that the client raises for `reply`."""


class Handle(NamedTuple):
    """One object, as a client reaches it."""

    adapter: Adapter
    decode: Callable[[bytes], Any]  # Into the type that the user works with.
    locate: Locate
    uid: str | None = None


def known(address: Address) -> Locate:
    """A `locate` that has nothing to look up."""

    async def locate(requests: object) -> Address:
        return address

    return locate


def stand_in(original: T, **changes: object) -> T:
    """A copy of a part of a client, which shares its connections and credentials.

    A sending method that was set on the instance is left out, as it is bound to the original.
    `kubernetes.stream` leaves one behind.
    """
    duplicate = object.__new__(type(original))
    kept = {name: value for name, value in vars(original).copy().items() if name not in _SENDING}
    vars(duplicate).update(kept, **changes)
    return duplicate


def httpx_response(sent: Any, reply: Reply) -> Any:
    """`reply` as the answer to `sent`, which is a request of httpx or of its fork."""
    httpx = importlib.import_module(type(sent).__module__.partition(".")[0])
    # The content is decoded by now.
    framing = ("content-encoding", "content-length")
    headers = {name: value for name, value in reply.headers.items() if name not in framing}
    return httpx.Response(reply.status, headers=headers, content=reply.content, request=sent)
