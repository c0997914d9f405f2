"""The pytest fixtures `api_server` and `fake_api_server`.

Every pytest run loads this module, by its entry point. So it stands outside the package, imports
kconflict only for a test that uses a fixture, and uses nothing that an older pytest would refuse.
"""

import sys
from collections.abc import Generator, Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from kconflict.testing import FakeApiServer, RealApiServer
    from kconflict.testing._fence import Fence
    from kconflict.testing._server import ApiServer


class _RunningTest:
    """What the plugin holds for one test, from its set-up to the end of its teardown."""

    def __init__(self) -> None:
        self.servers: list[ApiServer] = []
        self.fence: Fence | None = None
        self.cleanup = ExitStack()

    def raise_fence(self) -> None:
        from kconflict.testing._fence import Fence

        self.fence = self.fence or self.cleanup.enter_context(Fence())


_running: list[_RunningTest] = []  # A test can run pytest in its own process, so they nest.


@pytest.fixture
def _kconflict_test() -> _RunningTest:
    """Mark a test that uses a server. The name `api_server` may be a fixture of the user's own."""
    test = _running[-1]
    test.raise_fence()  # A fixture that is asked for with `getfixturevalue` was not foreseen.
    return test


@pytest.fixture(scope="session")
def _kconflict_real_server() -> Iterator["RealApiServer"]:
    from kconflict.testing import RealApiServer

    with RealApiServer() as server:
        yield server


@pytest.fixture
def api_server(
    request: "pytest.FixtureRequest",
    _kconflict_test: _RunningTest,
    _kconflict_real_server: "RealApiServer",
) -> Iterator["RealApiServer"]:
    """An empty `kconflict.testing.RealApiServer`, which each client reaches by default."""
    _kconflict_test.servers.append(_kconflict_real_server)
    with _kconflict_real_server._for_one_test(_Console(request)):
        yield _kconflict_real_server


@pytest.fixture
def fake_api_server(
    request: "pytest.FixtureRequest", _kconflict_test: _RunningTest
) -> Iterator["FakeApiServer"]:
    """An empty `kconflict.testing.FakeApiServer`, which each client reaches by default."""
    from kconflict.testing import FakeApiServer

    with FakeApiServer() as server, server._for_one_test(_Console(request)):
        _kconflict_test.servers.append(server)
        yield server


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_protocol(item: "pytest.Item") -> Iterator[None]:
    """Put the fence up before any fixture of the test, and take it down after the last."""
    _running.append(test := _RunningTest())
    with test.cleanup:
        test.cleanup.callback(_running.pop)
        if "_kconflict_test" in getattr(item, "fixturenames", ()):
            test.raise_fence()
        yield


@pytest.hookimpl(trylast=True)
def pytest_runtest_call() -> None:
    """Fail a test that has passed so far, if a fault that it ordered went wrong."""
    __tracebackhide__ = True
    for server in _running[-1].servers if _running else ():
        server._verify_faults()


@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_runtest_makereport() -> Generator[None, Any, None]:
    """Fail a test in which a request was refused, whatever the test has made of that error."""
    report = (yield).get_result()
    fence = _running[-1].fence if _running else None
    if complaint := fence and fence.take_complaint():
        if not report.failed:
            report.outcome, report.longrepr = "failed", complaint
            vars(report).pop("wasxfail", None)
        elif complaint not in report.longreprtext:
            report.longrepr = f"{complaint}\n\n{report.longreprtext}"


class _Console:
    """Shows a check's progress, and keeps the output of its many runs out of the test's report."""

    def __init__(self, request: "pytest.FixtureRequest") -> None:
        self._request = request
        self._capture = request.config.pluginmanager.getplugin("capturemanager")
        self._logging = request.config.pluginmanager.getplugin("logging-plugin")

    def say(self, line: str) -> None:
        """Print a line past pytest's capture, unless the test reads that capture."""
        fixtures = self._request.fixturenames
        if self._capture is None or any(one.startswith(("capsys", "capfd")) for one in fixtures):
            print(line, file=sys.stderr)
        else:
            with self._capture.global_and_fixture_disabled():
                print(f"\n{line}", end=" ", file=sys.stderr, flush=True)

    def take_output(self) -> str:
        if self._request.config.getoption("capture", "no") not in ("fd", "sys"):
            return ""  # The user has asked for live output.
        out, err = self._capture.read_global_capture()
        if not self._logging:
            return f"{out}{err}"
        handler = self._logging.report_handler
        log = handler.stream.getvalue()
        messages = [getattr(one, "message", "") for one in handler.records]
        handler.reset()
        # kopf, like many programs, writes its log to stderr too.
        logged = tuple({line for message in messages for line in message.splitlines() if line})
        rest = "".join(f"{x}\n" for x in err.splitlines() if not x.endswith(logged))
        return f"{log}{out}{rest}"

    def attach(self, title: str, text: str) -> None:
        self._request.node.add_report_section("call", title, text)
