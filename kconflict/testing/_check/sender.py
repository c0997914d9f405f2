"""Find the code in this process that has sent a request, while it waits for the answer.

One stack, of a thread or of a task, then holds the client's end of the request's connection. That
works for any HTTP client below, with no wrapper around it.
"""

import asyncio
import threading
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import suppress
from itertools import takewhile
from typing import Any, NamedTuple

from kconflict._stack import CallPath, Stack, gc_paused, of_coroutine, of_threads
from kconflict.testing._blame import is_own
from kconflict.testing._check import scenario
from kconflict.testing._http import HttpRequest

# By module, how the variables of a frame lead to the local address of its connection.
_ADDRESS_IN: dict[str, Callable[[Mapping[str, Any]], object]] = {
    "http.client": lambda v: v["self"].sock.getsockname(),
    "urllib3.connectionpool": lambda v: v["conn"].sock.getsockname(),
    "aiohttp.client": lambda v: v["conn"].transport.get_extra_info("sockname"),
    **dict.fromkeys(
        (f"httpcore{n}._{colour}.http11" for n in ("", "2") for colour in ("sync", "async")),
        lambda v: v["self"]._network_stream.get_extra_info("client_addr"),
    ),
}


class Sender(NamedTuple):
    thread: int | None = None  # None for another process.
    code: CallPath = ()  # The user's own lines.


@gc_paused()
def sender_of(request: HttpRequest, packages: Container[str] = ()) -> Sender:
    """Return who has sent a request. `packages` are the user's own, wherever they are installed."""
    stacks = list(_stacks())
    for thread, stack in stacks:
        if request.ends and _holds(stack, request.ends[0]):
            sender = Sender(thread, _own_lines(stack, packages))
            if sender.code or "kr8s._api" not in _modules(stack):
                return sender
            # kr8s makes a sync call in a thread of its own, for which the caller waits.
            callers = [
                Sender(other, code)
                for other, frames in stacks
                if "kr8s._async_utils" in _modules(frames)
                and (code := _own_lines(frames, packages))
            ]
            return callers[0] if len(callers) == 1 else sender
    return Sender()


def _stacks() -> Iterator[tuple[int, Stack]]:
    stacks = of_threads()
    del stacks[threading.get_ident()]  # The server's own would keep the request alive, in a cycle.
    for thread, stack in stacks.items():
        yield thread, stack
        for frame, _ in stack:
            if frame.f_code is asyncio.BaseEventLoop.run_forever.__code__:
                for task in asyncio.all_tasks(frame.f_locals["self"]):
                    yield thread, of_coroutine(task.get_coro())


def _modules(stack: Stack) -> list[str]:
    return [frame.f_globals.get("__name__", "") for frame, _ in stack]


def _holds(stack: Stack, address: object) -> bool:
    for (frame, _), module in zip(stack, _modules(stack), strict=True):
        if module in _ADDRESS_IN:
            with suppress(LookupError, AttributeError, OSError):  # It has no connection yet.
                if _ADDRESS_IN[module](frame.f_locals) == address:
                    return True
    return False


def _own_lines(stack: Stack, packages: Container[str]) -> CallPath:
    inside = takewhile(lambda one: one[0].f_code is not scenario.call.__code__, reversed(stack))
    return tuple(
        (frame.f_code.co_filename, line, frame.f_code.co_qualname)
        for frame, line in inside
        if is_own(frame, packages)
    )
