"""The interface that each client's module fills in, and the values that pass through it."""

import functools
import importlib
import itertools
import json
import re
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Mapping
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple, Self, TypeVar
from urllib.parse import urlencode

from kconflict._address import Address
from kconflict._clients.resends import by_urllib3
from kconflict._clients.seams import Method, Seam

T = TypeVar("T")

# Turns the server's JSON into the type that the user works with.
Decode = Callable[[bytes], Any]
# Returns an object's address. It takes a timeout in seconds, as a client may have to connect first.
Locate = Callable[[float], Coroutine[None, None, Address]]

_SENDING = {"call_api", "request", "send", "GET", "POST", "PUT", "PATCH", "DELETE"}


class Request(NamedTuple):
    """A request for an adapter to send. Its body is raw bytes, so no model can drop a field."""

    method: str
    path: str
    timeout: float
    content: bytes | None = None
    content_type: str = "application/json"
    query: Mapping[str, str] = MappingProxyType({})
    resend: bool = True  # Whether the transport may repeat a GET. Writes are never repeated.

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
        """Return `headers`, with this request's own replacing any that the user has set."""
        ours = self.headers
        return {name: value for name, value in headers.items() if name.title() not in ours} | ours


class Reply(NamedTuple):
    """Any HTTP answer to a `Request`, successful or not."""

    status: int
    headers: Mapping[str, str]  # Case-insensitive.
    content: bytes


class ErrorAnswer(NamedTuple):
    """The server's answer to a failed request, in the same form for every client."""

    code: int | None
    status: Mapping[str, Any]  # The body as a Kubernetes Status, or empty if it was not one.
    text: str = ""  # The plain text of the answer, for when there is no Status.

    @classmethod
    def of(cls, code: object, body: object, phrase: object = "") -> Self:
        """Build one from a client's exception. `phrase` is the text to use if there is no body."""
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
    """Sends requests through one of the user's clients, with that client's credentials."""

    is_async = False
    dry_run = False  # Whether the user has set the client to write nothing.

    @property
    @abstractmethod
    def own_timeout(self) -> float | None:
        """The seconds that the user allows for one request. A client's default does not count."""

    @property
    @abstractmethod
    def server(self) -> str:
        """The base URL of the API server."""

    @property
    @abstractmethod
    def identity(self) -> object:
        """A value that two adapters share only if the server cannot tell their requests apart."""

    @abstractmethod
    async def send(self, request: Request) -> Reply:
        """Send `request`. A write goes out once and follows no redirect.

        With a sync client this never suspends.
        """

    @abstractmethod
    def error(self, request: Request, reply: Reply) -> Exception:
        """Return the exception that the client would raise for `reply`."""


class BoundClient(NamedTuple):
    """The user's client, bound to one object. A ref holds nothing else."""

    adapter: Adapter
    decode: Decode
    locate: Locate  # An address with a kind but no plural is completed by discovery.
    uid: str | None = None  # The uid of the object that the ref was made from, if any.


class EditContext:
    """A context manager around `mutate`, in which a client guards against losing edits."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        pass

    def collect_edits(self, edited: Any) -> None:
        """After `mutate`, bring in the edits that the client would drop, or raise for them.

        `edited` is the object that `mutate` was given, or the new version that it returned.
        """


class ClientLibrary:
    """The interface to one Kubernetes client. Each client has a subclass.

    Each method is asked only about values whose class comes from `packages`, or extends such a
    class. This class itself answers for all other values. A client needs `packages`, `answer_in`,
    `adapter_for` and `seams`. The rest is for what sets it apart.
    """

    packages: ClassVar[tuple[str, ...]] = ()  # Top-level package names, as in `import kr8s`.

    def is_a(self, value: object, *class_names: str) -> bool:
        """Return whether `value` is an instance of one of these classes, without importing them."""
        return not lineage(value).isdisjoint(itertools.product(self.packages, class_names))

    # The client's errors.

    # The HTTP libraries whose error for the same response the client chains to its own.
    http_libraries: ClassVar[tuple[str, ...]] = ()

    def answer_in(self, error: Any) -> ErrorAnswer | None:
        """Return the server's answer, if `error` is the client's exception for an HTTP error."""
        return None

    def body_of_409(self, error: Any) -> str | None:
        """Return the body as text if `error` is a 409. An optional shortcut for `answer_in`."""
        return None

    def headers_in(self, error: Any) -> object:
        """Return the headers object of the response behind `error`, not a copy, or None."""
        if (headers := getattr(error, "headers", None)) is not None:
            return headers
        return getattr(getattr(error, "response", None), "headers", None)

    def was_resent(self, error: Any) -> bool:
        """Return whether the 409 in `error` answers a write that may have been stored before."""
        return by_urllib3(getattr(getattr(error, "response", None), "raw", None))

    def unwatched_url_in(self, error: Any) -> str | None:
        """Return the URL of the request behind `error`, if no seam would see a retry of it."""
        return None

    def errors_collected_in(self, error: Any) -> list[BaseException]:
        """Return the errors inside `error`, if it stands for several failed requests."""
        return []

    def as_status(self, value: Any) -> object:
        """Return `value` as a mapping if it is the client's model of a Status, else unchanged."""
        return value

    # The client's objects.

    def contents_of(self, item: Any) -> Mapping[str, Any] | None:
        """Return the dict inside `item`, if it is an object that wraps one."""
        return None

    def type_of(self, item: Any) -> tuple[str, str] | None:
        """Return the apiVersion and the kind, if the class of `item` knows them."""
        return None

    def drops_attributes(self, mapping: Any) -> bool:
        """Return whether `mapping` accepts `mapping.key = value` without storing the key."""
        return False

    def decoder(self, item: Any, client: Any, adapter: Adapter) -> Decode | None:
        """Return a function that decodes objects like `item`, or None if `client` cannot."""
        return json.loads

    def edit_context(self, item: Any) -> EditContext:
        """Return the `EditContext` under which `mutate` gets `item`."""
        return EditContext()

    # The client's requests.

    client_name: ClassVar[str] = ""  # What an error message calls the client object.
    read_examples: ClassVar[tuple[str, ...]] = ()  # The calls that an error message suggests.

    def client_of(self, item: Any) -> object:
        """Return the client that `item` carries, if any."""
        return None

    def adapter_for(self, client: Any) -> Adapter | None:
        """Return an adapter that sends through `client`, or None if that is not a client."""
        return None

    def bind_read(
        self, owner: Any, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> BoundClient | None:
        """Bind to the object that `owner.method(*args, **kwargs)` would read, if it is a read."""
        return None

    def lease_read(self, client: Any) -> Method:
        """Return the call that reads a Lease, given its name and `namespace=`."""
        return client.read_namespaced_lease  # type: ignore[no-any-return]

    # The methods that the follow-up wraps.

    seams: ClassVar[tuple[Seam, ...]] = ()


def cached_by_class(function: Callable[[Any], T]) -> Callable[[type], T]:
    """Cache a function of a class, but not keep the class: a reconcile may make one each time."""
    cached = functools.lru_cache(maxsize=1024)(lambda reference: function(reference()))
    return lambda cls: cached(weakref.ref(cls))


def lineage(value: object) -> frozenset[tuple[str, str]]:
    """Return the classes of `value` as (top-level package, name), to test without an import."""
    return _lineage(type(value))


@cached_by_class
def _lineage(cls: type) -> frozenset[tuple[str, str]]:
    return frozenset((one.__module__.partition(".")[0], one.__name__) for one in cls.__mro__)


def known(address: Address) -> Locate:
    """Return a `Locate` for an address that needs no look-up."""

    async def locate(timeout: float) -> Address:
        return address

    return locate


def stand_in(original: T, **changes: object) -> T:
    """Return a shallow copy of a part of a client, with `changes` to its attributes.

    The copy shares the original's connections and credentials. A sending method that was set on the
    instance, as `kubernetes.stream` does, is left out, because it is bound to the original.
    """
    duplicate = object.__new__(type(original))
    kept = {name: value for name, value in vars(original).copy().items() if name not in _SENDING}
    vars(duplicate).update(kept, **changes)
    return duplicate


def complaint(error: Exception) -> str:
    """Describe a client's validation error, without the values that its own text quotes."""
    if not hasattr(error, "errors"):
        named = re.search(r"`(\w+)`", str(error))
        return f"{named[1] if named else 'a field'} is missing or has the wrong type."
    problems = error.errors(include_input=False)  # Only pydantic's errors have this.
    return " ".join(f"{next(iter(p['loc']), 'input')}: {p['msg']}." for p in problems[:3])


def seconds_in(timeout: Any) -> float | None:
    """Return the seconds that a number, a (connect, read) pair or a timeout object allows."""
    if isinstance(timeout, tuple):
        connect, read = timeout
        timeout = read and read + (connect or 0)
    limits = (timeout, *(getattr(timeout, name, None) for name in ("total", "read", "sock_read")))
    return min((one for one in limits if isinstance(one, int | float)), default=None)


def reply_of(response: Any) -> Reply:
    """Convert a response of httpx or of requests to a `Reply`."""
    return Reply(response.status_code, response.headers, response.content)


def httpx_response(sent: Any, reply: Reply) -> Any:
    """Build the httpx response to `sent` from `reply`, in httpx or its fork httpx2."""
    httpx = importlib.import_module(type(sent).__module__.partition(".")[0])
    # Drop the framing headers, as the content is already decoded.
    framing = ("content-encoding", "content-length")
    headers = {name: value for name, value in reply.headers.items() if name not in framing}
    return httpx.Response(reply.status, headers=headers, content=reply.content, request=sent)
