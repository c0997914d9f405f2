"""Conflicts that arrive wrapped, or through requests, httpx and a client that is built on httpx."""

import json
import ssl

import easykube
import httpx
import pytest
import requests

import kconflict
from tests.follow_up.conftest import log
from tests.support.errors import STALE

STALE_BODY = {"metadata": {"name": "web", "resourceVersion": "1"}}


@pytest.fixture(autouse=True)
def _installed():
    kconflict.install()


@pytest.fixture(params=["requests", "httpx", "easykube"])
def put(request, web, plane):
    """Replaces the ConfigMap, and raises what the library raises."""
    url = f"{plane.url}{web.thing.collection}/web"
    headers = {"Authorization": f"Bearer {plane.token}"}
    if request.param == "requests":
        options = {"headers": headers, "verify": str(plane.ca)}
        yield lambda body: requests.put(url, json=body, **options).raise_for_status()
        return
    cls = httpx.Client if request.param == "httpx" else easykube.SyncClient
    trust = ssl.create_default_context(cafile=plane.ca)
    with cls(base_url=plane.url, headers=headers, verify=trust) as client:
        yield lambda body: client.put(url, json=body).raise_for_status()


def wrapped(call, *args):
    try:
        call(*args)
    except Exception as error:
        raise RuntimeError(f"The call failed: {error}")  # noqa: B904


@pytest.mark.parametrize("wrap", [lambda call, body: call(body), wrapped], ids=["bare", "wrapped"])
def test_decorator_retries_and_settles(put, wrap, wait, loud):
    bodies = [STALE_BODY, {"metadata": {"name": "web"}}]

    @kconflict.retry_on_conflict
    def write():
        try:
            wrap(put, bodies.pop(0))
        except Exception:
            log.exception("failed")
            raise

    write()
    wait(130)
    assert (bodies, loud()) == ([], [])


def test_guard_settles(put, wait, loud):
    with kconflict.ReconcileGuard() as guard:
        for body in (STALE_BODY, {"metadata": {"name": "web"}}):
            with guard.reconciling("web"):
                put(body)
    wait(130)
    assert loud() == []


@pytest.mark.parametrize("template", ["Update failed: {}", "Could not save {} for now"])
def test_follow_up_can_only_warn(put, web, wait, caplog, template):
    web.error()  # A 409 that was seen is not this one.
    try:
        put(STALE_BODY)
    except Exception as error:
        log.error(template.format(error))
    wait()
    [report] = caplog.records
    assert (report.levelname, report.conflict_namespace) == ("WARNING", web.where[1])
    assert "requests or httpx" in report.reason


@pytest.mark.parametrize("pause", [100, 300])
def test_conflicts_that_go_on_are_neither_an_error_nor_silent(put, wait, loud, pause):
    for _ in range(11):
        try:
            put(STALE_BODY)
        except Exception:
            log.exception("failed")
        wait(pause)
    assert set(loud()) == {"WARNING"}


def test_other_failures_stay_errors(put, loud):
    for body, template in ((STALE_BODY, "{}; no space"), ({"metadata": {"name": "no"}}, "{}")):
        try:
            put(body)
        except Exception as error:
            log.error(template.format(error))
    assert loud() == ["ERROR"] * 2


def test_wrapped_conflict_of_a_watched_client_is_followed_by_its_request(web, wait, loud):
    for then in (web.write, lambda: None):
        try:
            wrapped(web.conflict)
        except RuntimeError:
            log.exception("failed")
            then()
        assert loud() == []
        wait()
    assert loud() == ["ERROR"]


@pytest.mark.parametrize(
    "body",
    [
        STALE,
        json.dumps({"message": STALE, "reason": "Conflict", "code": 409}),
        json.dumps({"kind": "Error", "Status": 409}),
        json.dumps({"kind": "Status", "apiVersion": "example.com/v1"}),
        json.dumps(["Status"]),
    ],
)
def test_409_with_no_status_is_no_conflict(body):
    request = httpx.Request("PUT", "http://127.0.0.1/api/v1/namespaces/a/configmaps/b")
    with pytest.raises(httpx.HTTPStatusError) as raised:
        httpx.Response(409, text=body, request=request).raise_for_status()
    assert kconflict.classify(raised.value) is None
