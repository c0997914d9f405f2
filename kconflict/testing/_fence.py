"""Keep a test from reaching the user's own cluster.

While a fence is up, a client's request to anything but a running test server is refused before it
is sent. That takes a wrapper around each method by which a client sends. A wrapper is never
removed, as another library may have wrapped it in turn. With no fence up, it does nothing.
"""

import functools
import inspect
import re
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any
from urllib.parse import urlsplit

from kconflict._clients.seams import Method, wrap_once
from kconflict.testing._clients import SENDERS, Sender

_MODULES = {sender.module for sender in SENDERS}
_OTHER_LOOP = re.compile("to a different (event )?loop|Event loop is closed|used inside a task")

_test_servers: set[str] = set()  # The host and the port of each that is running.
_fences: list["Fence"] = []  # Those that are up.
_wrappers: weakref.WeakSet[Method] = weakref.WeakSet()


class Fence:
    """Refuses requests to other clusters for the length of a `with` block, and remembers them."""

    def __init__(self, on_request: Callable[[], None] = lambda: None) -> None:
        self.on_request = on_request  # It is called in the thread or task that sends.
        self.loop_error: BaseException | None = None  # From a client of another event loop.
        self.refused: set[str] = set()

    def __enter__(self) -> "Fence":
        if not _fences:
            sys.meta_path.insert(0, _WrapOnImport)
            for name in _MODULES & sys.modules.keys():
                _wrap_senders(sys.modules[name])
        _fences.append(self)
        return self

    def __exit__(self, *exc_info: object) -> None:
        _fences.remove(self)
        if not _fences and _WrapOnImport in sys.meta_path:
            sys.meta_path.remove(_WrapOnImport)

    def take_complaint(self) -> str | None:
        """Return the message for what was refused since the last call, if anything was."""
        hosts, self.refused = self.refused, set()
        return _complaint(" and ".join(sorted(hosts))) if hosts else None


@contextmanager
def fenced(on_request: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Put a fence around a block, and raise at its end if a request was refused.

    The program may have swallowed the error of the request itself, or turned it into another.
    """
    with Fence(on_request) as fence:
        try:
            yield
        except Exception as error:
            if complaint := fence.take_complaint():
                raise RuntimeError(complaint) from error
            if not fence.loop_error:
                raise
        if complaint := fence.take_complaint():
            raise RuntimeError(complaint)
        if fence.loop_error:
            raise RuntimeError(
                "An async client belongs to one event loop, and each run of a scenario or of "
                "run_kopf has a loop of its own. Make the client inside the scenario or a handler, "
                "not in the test, in a fixture or at import."
            ) from fence.loop_error


def note_if_from_another_loop(error: BaseException | None) -> None:
    """Have `fenced` name the cause, if this is how a client fails outside its own event loop."""
    if isinstance(error, RuntimeError) and _OTHER_LOOP.search(str(error)):
        for fence in _fences.copy():
            fence.loop_error = error


@contextmanager
def allowing(url: str) -> Iterator[None]:
    """Let requests through to the test server at `url`."""
    _test_servers.add(_host_in(url))
    try:
        yield
    finally:
        _test_servers.discard(_host_in(url))


def _refuse_unless_allowed(url: str) -> None:
    host = _host_in(url)
    if host.replace("localhost:", "127.0.0.1:") not in _test_servers:
        for fence in _fences.copy():
            fence.refused.add(host)
        raise RuntimeError(_complaint(host))


def _host_in(url: str) -> str:
    """Return the host and the port of a URL, without any credentials in it."""
    return urlsplit(url if "//" in url else f"//{url}").netloc.rpartition("@")[2] or "no host"


def _complaint(host: str) -> str:
    return (
        f"A request to {host} was refused before it was sent, as that is no running test server "
        "and may be a real cluster. Make the client inside the test or the scenario, not at "
        "import, and load no kubeconfig but `server.kubeconfig`; or use `server.api_client()`. "
        "A fixture that uses a client has to ask for `api_server` or `fake_api_server` itself."
    )


class _WrapOnImport:
    """An import hook, for a client that is first imported while a fence is up.

    The one in `_wrappers` acts only at the next import, by when a request may have gone out.
    """

    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _MODULES else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_wrap(module: ModuleType) -> None:
                execute(module)
                _wrap_senders(module)

            spec.loader.exec_module = execute_and_wrap  # type: ignore[method-assign]
        return spec


def _wrap_senders(module: ModuleType) -> None:
    for sender in (one for one in SENDERS if one.module == module.__name__):
        holder = getattr(module, sender.class_name) if sender.class_name else module
        # This leaves a mock alone, which sends nothing and so needs no fence.
        wrap_once(holder, sender.name, functools.partial(_checking, sender=sender), _wrappers)


def _checking(method: Method, sender: Sender) -> Method:
    names = list(inspect.signature(method).parameters)

    def check(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        url = sender.url_in(dict(zip(names, args, strict=False)) | kwargs) if _fences else None
        if url is not None:
            _refuse_unless_allowed(str(url))
            for fence in _fences.copy():
                fence.on_request()

    def checking(*args: Any, **kwargs: Any) -> Any:
        check(args, kwargs)
        return method(*args, **kwargs)

    async def checking_async(*args: Any, **kwargs: Any) -> Any:
        check(args, kwargs)
        try:
            return await method(*args, **kwargs)
        except RuntimeError as error:
            note_if_from_another_loop(error)
            raise

    return checking_async if inspect.iscoroutinefunction(method) else checking
