"""What FakeApiServer does beyond the real server."""

import pytest
import urllib3
from kubernetes.client import CoreV1Api, V1ConfigMap, V1ObjectMeta

from kconflict.testing import FakeApiServer
from tests.support.objects import GIZMO, WIDGET, Thing
from tests.support.rest import Rest

STRATEGIC = "application/strategic-merge-patch+json"
COUNTER = "/api/v1/namespaces/default/configmaps/counter"


@pytest.fixture
def counter(fake):
    core = CoreV1Api(fake.api_client())
    body = V1ConfigMap(metadata=V1ObjectMeta(name="counter"), data={"count": "0"})
    core.create_namespaced_config_map("default", body)


@pytest.mark.parametrize(
    "request_",
    [
        ("GET", "/apis"),
        ("GET", "/api/v1/configmaps?watch=true"),
        ("GET", "/api/v1/configmaps?labelSelector=a+in+(b)"),
        ("GET", "/api/v1/pods?fieldSelector=spec.nodeName%3Da"),
        ("GET", "/apis/apps/v1/namespaces/default/deployments/web/proxy"),
        ("GET", "/apis/example.com/v1/namespaces/default/widgets/web/scale"),
        ("OPTIONS", COUNTER),
        ("DELETE", "/api/v1/namespaces/default/configmaps"),
        ("DELETE", f"{COUNTER}?dryRun=All"),
        ("PATCH", COUNTER, {}, "application/apply-patch+yaml"),
        ("PATCH", COUNTER, {"metadata": {"finalizers": []}}, STRATEGIC),
        ("PATCH", COUNTER, {"data": {"$patch": "replace"}}, STRATEGIC),
    ],
)
@pytest.mark.usefixtures("counter")
def test_what_is_not_modelled_is_a_501(fake, request_):
    code, body = Rest(fake.url).send(*request_)
    assert code == 501
    assert "FakeApiServer does not model" in body["message"]
    assert "RealApiServer" in body["message"]


def test_a_repeated_merge_key_is_a_501(fake):
    rest, services = Rest(fake.url), "/api/v1/namespaces/default/services"
    ports = [{"port": 53, "protocol": protocol} for protocol in ("TCP", "UDP")]
    dns = rest.create(services, {"metadata": {"name": "dns"}, "spec": {"ports": ports}})
    assert rest.send("PATCH", f"{services}/dns", dns, STRATEGIC).code == 501


def test_without_a_crd_a_custom_kind_has_a_status_and_is_discovered_by_its_objects(fake):
    rest = Rest(fake.url)
    assert not rest.exists("/apis/example.com/v1")
    gizmo = Thing(rest, GIZMO, "default", "a").create()
    Thing(rest, WIDGET, "default", "a").create()
    assert rest.exists(f"{gizmo.path}/status")
    found = rest.get("/apis/example.com/v1")["resources"]
    assert [(r["name"], r["kind"], r["namespaced"]) for r in found] == [
        ("gizmos", "Gizmo", False),
        ("gizmos/status", "Gizmo", False),
        ("widgets", "Widget", True),
        ("widgets/status", "Widget", True),
    ]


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


@pytest.mark.parametrize(
    ("group", "code"),
    [
        ("snapshot.storage.k8s.io", 415),
        ("lifecycle.k8s.io", 200),
        ("internal.apiserver.k8s.io", 200),
    ],
)
def test_only_a_built_in_group_takes_a_strategic_merge_patch(fake, group, code):
    rest, things = Rest(fake.url), f"/apis/{group}/v1/things"
    rest.create(things, {"kind": "Thing", "metadata": {"name": "a"}})
    assert rest.send("PATCH", f"{things}/a", {"spec": {"a": 1}}, STRATEGIC).code == code
