"""What FakeApiServer does beyond the real server."""

import pytest
import urllib3
from kubernetes.client import CoreV1Api, V1ConfigMap, V1ObjectMeta

from kconflict import ObjectRef, OutcomeUnknown
from kconflict.testing import FakeApiServer
from tests.support.objects import increment
from tests.support.rest import Rest

COUNTER = "/api/v1/namespaces/default/configmaps/counter"


@pytest.fixture
def counter(fake):
    core = CoreV1Api(fake.api_client())
    body = V1ConfigMap(metadata=V1ObjectMeta(name="counter"), data={"count": "0"})
    core.create_namespaced_config_map("default", body)
    return ObjectRef(core.read_namespaced_config_map, "counter", "default")


def test_conflict_next_lets_a_rival_in_that_many_times(fake, counter):
    fake.conflict_next(3)
    result = counter.update(increment)
    assert (result.attempts, result.object.data) == (4, {"count": "1"})
    assert [r.status for r in fake.requests if r.method == "PATCH"] == [409, 409, 409, 200]


def test_lost_response_is_that_of_a_write_which_committed(fake, counter):
    fake.conflict_next(1)
    fake.lose_next_response()
    with pytest.raises(OutcomeUnknown):
        counter.update(increment)
    assert counter.update(increment).object.data == {"count": "2"}


@pytest.mark.parametrize(
    "request_",
    [
        ("GET", "/apis"),
        ("GET", "/api/v1/configmaps?watch=true"),
        ("GET", "/api/v1/configmaps?labelSelector=a+in+(b)"),
        ("GET", "/api/v1/pods?fieldSelector=spec.nodeName%3Da"),
        ("GET", "/apis/apps/v1/namespaces/default/deployments/web/proxy"),
        ("DELETE", "/api/v1/namespaces/default/configmaps"),
        ("DELETE", f"{COUNTER}?dryRun=All"),
        ("PATCH", COUNTER, {}, "application/apply-patch+yaml"),
        (
            "PATCH",
            COUNTER,
            {"metadata": {"finalizers": []}},
            "application/strategic-merge-patch+json",
        ),
    ],
)
@pytest.mark.usefixtures("counter")
def test_what_is_not_modelled_is_a_501(fake, request_):
    code, body = Rest(fake.url).send(*request_)
    assert code == 501
    assert "FakeApiServer does not model" in body["message"]


def test_malformed_body_is_a_400(fake):
    assert Rest(fake.url).send("POST", "/api/v1/namespaces/a/configmaps", ["list"]).code == 400


def test_stops_with_its_block():
    with FakeApiServer() as server:
        rest = Rest(server.url)
        assert not rest.exists(COUNTER)
    with pytest.raises(urllib3.exceptions.HTTPError):
        rest.exists(COUNTER)
    with pytest.raises(RuntimeError, match="with FakeApiServer"):
        server.api_client()
