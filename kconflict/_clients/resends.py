"""Notice a 409 that a write may have caused itself, because the HTTP library sent it twice.

urllib3 and aiohttp resend a PUT whose answer was lost, and a user's retry settings add more cases.
They do that below the client's seam, and the client's exception keeps no trace of it. So one
method of each library is wrapped, once the follow-up is on or a function with `retry_on_conflict`
has been called. The wrappers only observe.
"""

import functools
import importlib
import sys
import weakref
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, Self

from kconflict._clients.base import Method, wrap_once
from kconflict._clients.registry import library_of
from kconflict._concurrency import BoundedMap

_wrappers: weakref.WeakSet[Method] = weakref.WeakSet()
_attempt: "ContextVar[ResendWatch | None]" = ContextVar("kconflict.attempt", default=None)
# The headers of each suspect 409, by id. They identify its exception even if the request ran in a
# thread that does not share the attempt's context.
_suspect_headers = BoundedMap[int, object](1000)
# A hash of this task's latest aiohttp request, for as long as it has had no usable answer.
_unanswered: ContextVar[int | None] = ContextVar("kconflict.unanswered", default=None)


class ResendWatch:
    """A context manager that watches the requests of one attempt of a decorated function."""

    def __init__(self, *, is_async: bool) -> None:
        self._is_async = is_async
        self.saw_one = False

    def __enter__(self) -> Self:
        _load("urllib3")
        if self._is_async:
            _load("aiohttp")
        wrap_http_libraries()
        self._handled = sys.exception()
        self._token = _attempt.set(self)
        return self

    def __exit__(self, *exc_info: object) -> None:
        with suppress(ValueError):  # An abandoned coroutine is closed in another context.
            _attempt.reset(self._token)

    def may_have_caused(self, conflict: BaseException) -> bool:
        """Return whether `conflict` may be the answer to a write that was sent twice."""
        error: BaseException | None = conflict
        seen = {id(self._handled)}  # Stop at the exception that the caller was already handling.
        while error is not None and id(error) not in seen:
            seen.add(id(error))
            if answers_a_resend(error):
                return True
            error = error.__cause__ or error.__context__
        return self.saw_one


def answers_a_resend(error: BaseException) -> bool:
    """Return whether a client's exception is the 409 of a write that may be stored already."""
    return bool(_suspect_headers) and id(library_of(error).headers_in(error)) in _suspect_headers


def _note_suspect(response: Any) -> None:
    _suspect_headers.put(id(response.headers), response.headers)
    if (attempt := _attempt.get()) is not None:
        attempt.saw_one = True


def _watch_urllib3(urlopen: Method) -> Method:
    def watched(*args: Any, **kwargs: Any) -> Any:
        response = urlopen(*args, **kwargs)
        with suppress(Exception):  # A mock's response need not have these attributes.
            if response.status == 409 and any(map(_may_be_stored, response.retries.history)):
                _note_suspect(response)
        return response

    return watched


def _may_be_stored(earlier_try: Any) -> bool:
    """Return whether the server may have applied a try that is in urllib3's history."""
    if earlier_try.error is None:
        return bool(earlier_try.status >= 500)
    error = getattr(earlier_try.error, "original_error", earlier_try.error)  # Unwrap a ProxyError.
    return not isinstance(error, sys.modules["urllib3"].exceptions.ConnectTimeoutError)


def _watch_aiohttp(start: Method) -> Method:
    """Wrap the method that awaits an answer. aiohttp keeps no history, but calls it on each try."""

    async def watched(response: Any, *args: Any, **kwargs: Any) -> Any:
        request, earlier = hash((response.method, response.url)), _unanswered.get()
        _unanswered.set(request)
        result = await start(response, *args, **kwargs)
        if response.status == 409 and earlier == request:
            _note_suspect(response)
        if response.status < 500:
            # A 429 says nothing about the try before it.
            _unanswered.set(earlier if response.status == 429 else None)
        return result

    return watched


def wrap_http_libraries() -> None:
    """Wrap those that are loaded. The end of a test's patch can remove a wrapper, so check anew."""
    for module, class_name, name, wrap in (
        ("urllib3", "HTTPConnectionPool", "urlopen", _watch_urllib3),
        ("aiohttp", "ClientResponse", "start", _watch_aiohttp),
    ):
        wrap_once(getattr(sys.modules.get(module), class_name, None), name, wrap, _wrappers)


@functools.cache
def _load(module: str) -> None:
    """Import `module` if it is installed, as the function may import its client only as it runs."""
    with suppress(ImportError):
        importlib.import_module(module)
