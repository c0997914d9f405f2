"""Tell whether a 409 answers a write that the HTTP library had sent before, and may have stored.

urllib3 and aiohttp resend a PUT whose answer was lost, and a user's retry settings add more cases.
urllib3 leaves its earlier tries on the response. aiohttp leaves nothing, so the session of a
Kubernetes client is traced while that client writes.
"""

import functools
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from kconflict._concurrency import BoundedMap

# The headers of each such 409, by id. The client's exception holds the same object.
_resent = BoundedMap[int, object](1000)
# For each try of the current write, whether the server may have stored it.
_tries: ContextVar[list[bool] | None] = ContextVar("kconflict.tries", default=None)
_writes = Counter[int]()  # How many are under way, by the id of their session's list of traces.


def by_urllib3(response: Any) -> bool:
    """Return whether a response of urllib3 follows a try that the server may have stored."""
    history = getattr(getattr(response, "retries", None), "history", None)
    if not history or not any(map(_may_be_stored, history)):
        return False
    _resent.put(id(response.headers), response.headers)  # In case the traceback is dropped.
    return True


def _may_be_stored(earlier_try: Any) -> bool:
    if earlier_try.error is None:
        return bool(earlier_try.status >= 500)
    error = getattr(earlier_try.error, "original_error", earlier_try.error)  # Unwrap a ProxyError.
    return not isinstance(error, sys.modules["urllib3"].exceptions.ConnectTimeoutError)


def is_known(headers: object) -> bool:
    """Return whether the 409 with these headers was seen to follow a try that may be stored."""
    return id(headers) in _resent


def tracing_writes(request: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the `request` method of an async official client, so that `is_known` can answer."""

    async def traced(rest: Any, *args: Any, **kwargs: Any) -> Any:
        is_write = str(args[0] if args else kwargs.get("method")).upper() != "GET"
        if is_write and getattr(rest, "pool_manager", False) is None:
            rest.pool_manager = rest._create_pool_manager()  # As its first request is about to.
        pool = getattr(rest, "pool_manager", None)
        session = getattr(pool, "_client", pool)  # The user may have set a RetryClient.
        traces = getattr(session, "trace_configs", None)
        # A ref sends through a stand-in, which has no traces and resends nothing.
        if not is_write or not isinstance(traces, list):
            return await request(rest, *args, **kwargs)
        if not _writes[id(traces)]:
            traces.append(_trace())
        _writes[id(traces)] += 1
        _tries.set([])
        try:
            return await request(rest, *args, **kwargs)
        finally:
            _tries.set(None)
            _writes[id(traces)] -= 1
            if not _writes[id(traces)]:
                del _writes[id(traces)]
                with suppress(ValueError):
                    traces.remove(_trace())

    return traced


@functools.cache
def _trace() -> object:
    """Return the `TraceConfig` that keeps `_tries`. It ignores the session's other requests."""

    async def on_try(*_: object) -> None:
        if (tries := _tries.get()) is not None:
            tries.append(True)

    async def on_answer(_session: object, _context: object, answer: Any) -> None:
        if tries := _tries.get():
            tries[-1] = answer.response.status >= 500
            if answer.response.status == 409 and any(tries):
                _resent.put(id(answer.response.headers), answer.response.headers)

    trace = sys.modules["aiohttp"].TraceConfig()
    trace.on_request_headers_sent.append(on_try)
    trace.on_request_redirect.append(on_answer)
    trace.on_request_end.append(on_answer)
    trace.freeze()
    return trace
