"""A client's seam is the one method that all of its requests pass through. Describe each."""

import functools
import inspect
import itertools
import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple
from weakref import WeakSet

from kconflict import _stack
from kconflict._clients.resends import by_urllib3
from kconflict._stack import Frame

Method = Callable[..., Any]

MOMENTS = itertools.count(1)  # Numbers events. Unlike a clock, it never gives two the same.
IN_REF = ContextVar("kconflict.in_ref", default=False)  # True while kconflict itself is sending.
# The caller that waits while a client sends its request from another thread. The list has one item
# during the call, and is then emptied, because a copy of the context can outlive the call.
WAITING_CALLER: ContextVar[list[tuple[Frame, BaseException | None]]] = ContextVar(
    "kconflict.caller"
)


class SeenRequest(NamedTuple):
    """A request that the user's own code has made, described for the follow-up."""

    method: str
    url: str
    query: Any  # The parameters that are not in `url` yet, as pairs or a mapping.
    body: object  # The request's body, as text or JSON.
    code: int
    headers: Any  # The response's headers: the same object that the client's exception will hold.
    stream: object = None  # The HTTP library's response. A watch lasts while it `is_open`.
    was_resent: bool = False  # It was sent twice, and the server may have stored the first.


# While the follow-up is on, it is shown each request, with the moment at which that was sent.
observer: Callable[[SeenRequest, int], None] | None = None


def look(sent: int, describe: Callable[..., SeenRequest], *args: object) -> None:
    """Show the request that `describe(*args)` gives to the observer, if any. Never raises."""
    if observer is not None:
        try:
            observer(describe(*args), sent)
        except Exception:  # Never fail the user's request. At worst, a retry goes unseen.
            return


class Seam(NamedTuple):
    """The one method of a client that all of its requests pass through."""

    module: str
    class_name: str
    method: str
    wrap: Callable[[Method], Method]  # Returns the wrapper.
    sees_resends: bool = False  # Whether only the wrapper can tell that a write was sent twice.


def wrap_once(
    holder: object, name: str, wrap: Callable[[Method], Method], wrappers: WeakSet[Method]
) -> Method | None:
    """Replace a method of a class or a module with `wrap(method)`, and return what is in place.

    The new wrapper is added to `wrappers`. A method that has one of those already is left as it is,
    even if another library has wrapped it in turn. Returns None for a mock or a missing method.
    """
    method: Method | None = getattr(holder, name, None)
    # With `autospec`, a mock is a function too.
    if not inspect.isfunction(method) or hasattr(method, "assert_called_with"):
        return None
    if inspect.unwrap(method, stop=wrappers.__contains__) in wrappers:
        return method
    wrappers.add(wrapper := functools.wraps(method)(wrap(method)))
    wrapper.__wrapped__ = inspect.getattr_static(holder, name)  # What an undo has to put back.
    setattr(holder, name, wrapper)
    return wrapper


# Describes a request, given its response or exception and the arguments of the seam's method.
Describe = Callable[..., SeenRequest]


def watching(describe: Describe, method: Method) -> Method:
    """Return a wrapper that calls `method`, and then shows its request to the follow-up."""

    def watched(*args: Any, **kwargs: Any) -> Any:
        sent = next(MOMENTS)
        try:
            response = method(*args, **kwargs)
        except Exception as error:
            look(sent, describe, error, args, kwargs)
            raise
        look(sent, describe, response, args, kwargs)
        return response

    return watched


def watching_async(describe: Describe, method: Method) -> Method:
    """Return the equivalent of `watching` for an async method."""

    async def watched(*args: Any, **kwargs: Any) -> Any:
        sent = next(MOMENTS)
        try:
            response = await method(*args, **kwargs)
        except Exception as error:
            look(sent, describe, error, args, kwargs)
            raise
        look(sent, describe, response, args, kwargs)
        return response

    return watched


def seen_in(response: Any, *_arguments: object) -> SeenRequest:
    """Describe the request behind a response of httpx or of requests."""
    request, body = response.request, None
    if request.method != "GET":
        body = request.body if hasattr(request, "body") else request.content
    url, code = str(request.url), response.status_code
    stream = getattr(response, "raw", response)  # In requests, urllib3 has the connection.
    resent = code == 409 and by_urllib3(stream)
    return SeenRequest(request.method, url, None, body, code, response.headers, stream, resent)


def is_open(stream: object) -> bool:
    """Return whether a response of httpx, urllib3 or aiohttp can still deliver data."""
    return not getattr(stream, "is_closed", getattr(stream, "closed", True))


def passing_caller_on(call: Method) -> Method:
    """Wrap a method that runs a request in another thread, so that its caller can still be seen."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        waiting = [(_stack.caller(), sys.exception())]
        token = WAITING_CALLER.set(waiting)
        try:
            return call(*args, **kwargs)
        finally:
            waiting.clear()
            WAITING_CALLER.reset(token)

    return wrapper
