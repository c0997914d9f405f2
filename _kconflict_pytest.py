"""The pytest fixtures `api_server` and `fake_api_server`.

Every pytest run loads this module, by its entry point. So it imports no client and starts nothing,
and it uses nothing of pytest that an older release would refuse.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import pytest

from kconflict.testing._fake.server import FakeApiServer
from kconflict.testing._real.server import RealApiServer
from kconflict.testing._server import ApiServer

_in_use: list[ApiServer] = []  # The running test has these servers.


@pytest.fixture(scope="session")
def _kconflict_real_server() -> Iterator[tuple[RealApiServer, Callable[[], None]]]:
    with RealApiServer() as server:
        yield server, server._checkpoint()


@pytest.fixture
def api_server(
    request: "pytest.FixtureRequest",
    _kconflict_real_server: tuple[RealApiServer, Callable[[], None]],
) -> Iterator[RealApiServer]:
    """An empty `kconflict.testing.RealApiServer`, which each client reaches by default."""
    server, empty = _kconflict_real_server
    server._activity.wait_until_idle()
    empty()
    server.requests.clear()
    with _lent(server, request):
        yield server


@pytest.fixture
def fake_api_server(request: "pytest.FixtureRequest") -> Iterator[FakeApiServer]:
    """An empty `kconflict.testing.FakeApiServer`, which each client reaches by default."""
    with FakeApiServer() as server, _lent(server, request):
        yield server


@pytest.hookimpl(trylast=True)
def pytest_runtest_call() -> None:
    """pytest calls this after a test that has passed, which can then still fail."""
    __tracebackhide__ = True
    for server in _in_use:
        server._faults.raise_rival_error()
        server._faults.assert_all_spent()


@contextmanager
def _lent(server: ApiServer, request: "pytest.FixtureRequest") -> Iterator[None]:
    server._show_progress = lambda line: _show(line, request)
    with server._as_default_cluster(), server._faults.set_aside():
        _in_use.append(server)
        try:
            yield
        finally:
            _in_use.remove(server)
    server._faults.raise_rival_error()  # It may be why the test failed.


def _show(line: str, request: "pytest.FixtureRequest") -> None:
    """Progress is of use only now, so it goes past pytest's capture, unless the test reads that."""
    capture = request.config.pluginmanager.getplugin("capturemanager")
    if capture is None or any(
        name.startswith(("capsys", "capfd")) for name in request.fixturenames
    ):
        print(line, file=sys.stderr)
    else:
        with capture.global_and_fixture_disabled():
            print(f"\n{line}", end=" ", file=sys.stderr, flush=True)
