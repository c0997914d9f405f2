"""The interface that each client's module fills in, and the values that pass through it."""

import functools
import importlib
import itertools
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Mapping
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple, Self, TypeVar
from urllib.parse import urlencode

from kconflict._address import Address

T = TypeVar("T")

# Turns the server's JSON into the type that the user works with.
Decode = Callable[[bytes], Any]
# Gives an object's address, within so many seconds: a client may have to connect for that.
Locate = Callable[[float], Coroutine[None, None, Address]]

_SENDING = {"call_api", "request", "send", "GET", "POST", "PUT", "PATCH", "DELETE"}


class Request(NamedTuple):
    """A request is sent as raw bytes, so that no field is lost in a client's model."""

    method: str
    path: str
    timeout: float
    content: bytes | None = None
    content_type: str = "application/json"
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
        return {"Accept": "application/json", "Content-Type": self.content_type}

    def over(self, headers: Mapping[str, str]) -> dict[str, str]:
        """`headers`, with ours in place of any default that the user has set for them."""
        ours = self.headers
        return {name: value for name, value in headers.items() if name.title() not in ours} | ours


class Reply(NamedTuple):
    """A reply is any HTTP answer to a `Request`, a success or not."""

    status: int
    headers: Mapping[str, str]  # Case-insensitive.
    content: bytes


class ErrorAnswer(NamedTuple):
    """This is what the server said about a failed request, in one form for every client."""

    code: int | None
    status: Mapping[str, Any]  # The body as a Kubernetes Status. Empty if it was none.
    text: str = ""  # All that there is to go by in that case.

    @classmethod
    def of(cls, code: object, body: object, phrase: object = "") -> Self:
        """From whatever a client has kept. `phrase` is the text to use if there is no body."""
        if isinstance(body, bytes):
            body = body.decode(errors="replace")
        if isinstance(code, str) and code.isdecimal():
            code = int(code)
        text = phrase if isinstance(phrase, str) else ""
        if isinstance(body, str) and body:
            try:
                body = json.loads(body)
            except ValueError:
                text = body
        status = body if isinstance(body, (dict, Mapping)) else {}
        return cls(code if isinstance(code, int) else None, status, text)

    @property
    def details(self) -> Mapping[str, Any]:
        details = self.status.get("details")
        return details if isinstance(details, dict) else {}

    @property
    def causes(self) -> list[Mapping[str, Any]]:
        return [cause for cause in self.details.get("causes") or () if isinstance(cause, Mapping)]


class Adapter(ABC):
    """An adapter sends requests through one of the user's clients, with its credentials."""

    is_async = False
    dry_run = False  # The user has set the client to write nothing.

    @property
    @abstractmethod
    def own_timeout(self) -> float | None:
        """The seconds that the user has allowed for one request. A client's default is none."""

    @property
    @abstractmethod
    def server(self) -> str:
        """The base URL of the API server."""

    @property
    @abstractmethod
    def identity(self) -> object:
        """Equal for two adapters only if the server cannot tell their requests apart."""

    @abstractmethod
    async def send(self, request: Request) -> Reply:
        """Send a write once, and follow no redirect for it. A sync client never suspends here."""

    @abstractmethod
    def error(self, request: Request, reply: Reply) -> Exception:
        """The exception that the client raises for `reply`."""


class BoundClient(NamedTuple):
    """This is the user's client, bound to one object. It is all that a ref holds."""

    adapter: Adapter
    decode: Decode
    locate: Locate  # An address with a kind but no plural is completed by discovery.
    uid: str | None = None  # That of the object which the ref was made from.


class SeenRequest(NamedTuple):
    """This is a request that the user's own code has made, as the follow-up gets to see it."""

    method: str
    url: str
    query: Any  # The parameters that are not in `url` yet, as pairs or a mapping.
    body: object  # What was sent, as text or JSON. Only a POST and a DELETE need it.
    code: int
    headers: Any  # The very object that the client's exception will hold.
    stream: object = None  # The HTTP library's own response. A watch lasts while that `is_open`.


# Shows a request to the follow-up. It is described only if somebody follows, and cannot raise.
Look = Callable[[Callable[[], SeenRequest]], None]
Method = Callable[..., Any]


class Seam(NamedTuple):
    """A seam is the one method of a client that all of its requests pass through."""

    module: str
    class_name: str
    method: str
    wrap: Callable[[Method, Look], Method]  # Gives a stand-in, which calls it and then looks.


# Describes a request, given the arguments of the seam's method and its response or exception.
Describe = Callable[[tuple[Any, ...], dict[str, Any], Any], SeenRequest]


def watching(describe: Describe, *, is_async: bool) -> Callable[[Method, Look], Method]:
    """Return a `Seam.wrap` that calls the method, and then shows the request to the follow-up."""

    def wrap(method: Method, look: Look) -> Method:
        def watched(*args: Any, **kwargs: Any) -> Any:
            try:
                response = method(*args, **kwargs)
            except Exception as error:
                look(functools.partial(describe, args, kwargs, error))
                raise
            look(functools.partial(describe, args, kwargs, response))
            return response

        async def watched_async(*args: Any, **kwargs: Any) -> Any:
            try:
                response = await method(*args, **kwargs)
            except Exception as error:
                look(functools.partial(describe, args, kwargs, error))
                raise
            look(functools.partial(describe, args, kwargs, response))
            return response

        return watched_async if is_async else watched

    return wrap


def describe_response(args: object, kwargs: object, response: Any) -> SeenRequest:
    """The `Describe` of a method that returns a response of httpx or of requests."""
    return seen_in(response)


class Loan:
    """A loan lasts while `mutate` has an object, so that a client can catch lost edits."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        pass

    def collect_edits(self, edited: Any) -> None:
        """After `mutate`, bring in the edits that the client would drop, or raise for them.

        `edited` is the object that was lent, or the new version of it that `mutate` returned.
        """


class ClientLibrary:
    """A subclass says how to deal with one Kubernetes client.

    Each method is asked only about values whose class comes from `packages`, or extends such a
    class. This class itself answers for all other values. A client needs `packages`, `answer_in`,
    `adapter_for` and `seams`. The rest is for what sets it apart.
    """

    packages: ClassVar[tuple[str, ...]] = ()  # Top-level, as in `import kr8s`.

    def is_a(self, value: object, *class_names: str) -> bool:
        """`isinstance` for any of this client's classes of those names, without the import."""
        return not lineage(value).keys().isdisjoint(itertools.product(self.packages, class_names))

    # Its errors.

    # The HTTP libraries whose own error for the same response it leaves in the chain.
    http_libraries: ClassVar[tuple[str, ...]] = ()

    def answer_in(self, error: Any) -> ErrorAnswer | None:
        """What the server said, if `error` is the client's exception for an HTTP error."""
        return None

    def body_of_409(self, error: Any) -> str | None:
        """An optional shortcut for `answer_in`: the body as text, if the code is 409."""
        return None

    def headers_in(self, error: Any) -> object:
        """The very object that held the headers of the response behind `error`, else None."""
        if (headers := getattr(error, "headers", None)) is not None:
            return headers
        return getattr(getattr(error, "response", None), "headers", None)

    def unwatched_url_in(self, error: Any) -> str | None:
        """The URL of the request behind `error`, if no seam would see a retry of it."""
        return None

    def errors_collected_in(self, error: Any) -> list[BaseException]:
        """The members of `error`, if it is one that stands for several failed requests."""
        return []

    def as_status(self, value: Any) -> object:
        """`value` as a mapping if it is the client's model of a Status, else as it is."""
        return value

    # Its objects.

    def contents_of(self, item: Any) -> Mapping[str, Any] | None:
        """The JSON inside `item`, if it is an object that wraps a dict."""
        return None

    def type_of(self, item: Any) -> tuple[str, str] | None:
        """The apiVersion and the kind, where the class of `item` knows them."""
        return None

    def drops_attributes(self, mapping: Any) -> bool:
        """Whether `mapping` lets an attribute be set as if it were a key, and does not store it."""
        return False

    def decoder(self, item: Any, client: Any, adapter: Adapter) -> Decode | None:
        """How to make further objects like `item`. None if it does not go with `client`."""
        return json.loads

    def lend(self, item: Any) -> Loan:
        return Loan()

    # Its requests.

    client_name: ClassVar[str] = ""  # What an error message calls its client object.
    read_examples: ClassVar[tuple[str, ...]] = ()  # The calls that an error message suggests.

    def client_of(self, item: Any) -> object:
        """The client that `item` carries, if it carries one."""
        return None

    def adapter_for(self, client: Any) -> Adapter | None:
        """None if `client` is no client."""
        return None

    def bind_read(
        self, owner: Any, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> BoundClient | None:
        """Bind to the object that `owner.method(*args, **kwargs)` would read, if it is a read."""
        return None

    def lease_read(self, client: Any) -> Method:
        """The call that reads a Lease, given its name and `namespace=`."""
        return client.read_namespaced_lease  # type: ignore[no-any-return]

    # What the follow-up wraps.

    seams: ClassVar[tuple[Seam, ...]] = ()


def lineage(value: object) -> Mapping[tuple[str, str], type]:
    """The classes of `value` by (top-level package, name): isinstance without the import."""
    cls: type = type(value)
    return _lineage(cls)


@functools.lru_cache(maxsize=256)
def _lineage(cls: type) -> Mapping[tuple[str, str], type]:
    return {(one.__module__.partition(".")[0], one.__name__): one for one in cls.__mro__}


def known(address: Address) -> Locate:
    """A `locate` that has nothing to look up."""

    async def locate(timeout: float) -> Address:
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


def complaint(error: Exception) -> str:
    """What a client's validation found, without the values that its own text quotes."""
    if not hasattr(error, "errors"):
        named = re.search(r"`(\w+)`", str(error))
        return f"{named[1] if named else 'a field'} is missing or has the wrong type."
    problems = error.errors(include_input=False)  # pydantic
    return " ".join(f"{next(iter(p['loc']), 'input')}: {p['msg']}." for p in problems[:3])


def seconds_in(timeout: Any) -> float | None:
    """How long an answer may take, by a number, a (connect, read) pair or a timeout object."""
    if isinstance(timeout, tuple):
        connect, read = timeout
        timeout = read and read + (connect or 0)
    limits = (timeout, *(getattr(timeout, name, None) for name in ("total", "read", "sock_read")))
    return min((one for one in limits if isinstance(one, int | float)), default=None)


def reply_of(response: Any) -> Reply:
    """From a response of httpx or of requests."""
    return Reply(response.status_code, response.headers, response.content)


def seen_in(response: Any) -> SeenRequest:
    """From a response of httpx or of requests."""
    request, body = response.request, None
    if request.method in ("POST", "DELETE"):
        body = request.body if hasattr(request, "body") else request.content
    url, code = str(request.url), response.status_code
    stream = getattr(response, "raw", response)  # requests leaves the connection to urllib3.
    return SeenRequest(request.method, url, None, body, code, response.headers, stream)


def is_open(stream: object) -> bool:
    """Whether more can come of a response of httpx, or of urllib3 or aiohttp."""
    return not getattr(stream, "is_closed", getattr(stream, "closed", True))


def httpx_response(sent: Any, reply: Reply) -> Any:
    """`reply` as the answer to `sent`, which is a request of httpx or of its fork."""
    httpx = importlib.import_module(type(sent).__module__.partition(".")[0])
    # The content is decoded by now.
    framing = ("content-encoding", "content-length")
    headers = {name: value for name, value in reply.headers.items() if name not in framing}
    return httpx.Response(reply.status, headers=headers, content=reply.content, request=sent)
