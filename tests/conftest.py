import gc
import logging
import os
import time
import uuid

import certifi
import hypothesis
import pytest
import structlog

import kconflict
from tests.support import objects
from tests.support.helpers import api_client
from tests.support.private import ControlPlane, lists, programs, streaks, table
from tests.support.relay import Relay
from tests.support.rest import Rest

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

# A client that is not told its kubeconfig must find none, rather than the developer's cluster.
os.environ["KUBECONFIG"] = os.devnull
os.environ.pop("KUBERNETES_SERVICE_HOST", None)
os.environ["NO_PROXY"] = os.environ["no_proxy"] = "127.0.0.1,localhost"
# The suite keeps every core busy. On one thread, a server spends a third less on each request.
os.environ.setdefault("GOMAXPROCS", "1")


def pytest_collection_finish():
    """Spares each full garbage collection a walk through the clients' thousands of classes."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def unavailable():
    """Skips a test for want of a program. In CI, fails it."""
    return pytest.fail if os.environ.get("CI") == "true" else pytest.skip


@pytest.fixture(scope="session")
def program(unavailable):
    """The path of a control-plane program."""

    def find(name):
        try:
            return str(programs.find(name))
        except RuntimeError as error:
            unavailable(str(error))

    return find


def trust_one_authority(folder):
    """Most clients load every public authority when they are made, which takes longer than a test.

    Not the control plane's own, or a client that ignored its kubeconfig's would pass.
    """
    end = "-----END CERTIFICATE-----\n"
    (folder / "unrelated.crt").write_text(certifi.contents().partition(end)[0] + end)
    os.environ["SSL_CERT_FILE"] = str(folder / "unrelated.crt")


@pytest.fixture(scope="session")
def plane(program):
    """kube-apiserver itself, without the proxy that RealApiServer puts before it."""
    program("etcd")
    program("kube-apiserver")
    with ControlPlane() as plane:
        trust_one_authority(plane.folder)
        rest = Rest(plane.url, plane.token, plane.ca)
        for kind in (objects.WIDGET, objects.GIZMO):
            objects.install_crd(rest, objects.crd(kind))
        yield plane


@pytest.fixture(scope="session")
def rest(plane):
    return Rest(plane.url, plane.token, plane.ca)


@pytest.fixture(scope="session")
def api(plane):
    return api_client(plane.kubeconfig)


@pytest.fixture
def relay(plane):
    with Relay(plane) as relay:
        yield relay


@pytest.fixture
def namespace(rest):
    name = f"test-{uuid.uuid4().hex[:10]}"
    rest.create("/api/v1/namespaces", {"metadata": {"name": name}})
    return name


@pytest.fixture
def thing(rest, namespace):
    """Names an object of a kind. It exists after `.create()`."""
    return lambda kind, name=namespace: objects.Thing(rest, kind, namespace, name)


@pytest.fixture
def fake():
    with kconflict.testing.FakeApiServer() as server:
        yield server


@pytest.fixture
def clock(monkeypatch):
    """Stops time.monotonic(). Only time.sleep() moves it, and at once."""

    class Clock:
        now = 1000.0

        def __init__(self):
            self.sleeps = []

        def sleep(self, seconds):
            self.sleeps.append(seconds)
            self.now += seconds

    clock = Clock()
    monkeypatch.setattr(time, "monotonic", lambda: clock.now)
    monkeypatch.setattr(time, "sleep", clock.sleep)
    yield clock
    # By the real clock, open conflicts are overdue, and a report could land in the next test.
    table.forget()


@pytest.fixture
def logged(caplog):
    """The messages that were logged at a level."""
    caplog.set_level(logging.DEBUG, "kconflict")
    return lambda level: [r.getMessage() for r in caplog.records if r.levelname == level]


@pytest.fixture(autouse=True)
def _clean_logging():
    yield
    kconflict.install()()
    structlog.reset_defaults()
    table.forget()  # Or a processor's open conflicts would be reported in a later test.
    lists.forget()  # Or one test's lists would make the process look as if it polled.
    # The suite runs for minutes, and reports the same object all along.
    vars(streaks.DEFAULT_ESCALATION).pop("_streaks", None)
