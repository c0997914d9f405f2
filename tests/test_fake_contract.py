"""Each scenario runs on FakeApiServer and on the real server, and the answers must agree."""

import re

import pytest
from kubernetes import client

from tests.support.clients import dig
from tests.support.objects import CONFIG_MAP, DEPLOYMENT, LEASE, NODE, SECRET, WIDGET
from tests.support.rest import JSON_PATCH, MERGE, Rest

STRATEGIC = "application/strategic-merge-patch+json"
HOLD = "example.com/hold"
OTHER_UID = "00000000-0000-0000-0000-000000000000"


class Script:
    """Sends requests about one object, and keeps what the fake promises of each answer."""

    def __init__(self, rest, kind, namespace):
        self.rest, self.kind, self.name = rest, kind, namespace
        self.collection = kind.collection(namespace)
        self.transcript = []
        self._aliases = {}

    def send(self, method, body=None, content_type="application/json", suffix=""):
        path = self.collection + ("" if method == "POST" else f"/{self.name}") + suffix
        code, answer = self.rest.send(method, path, body, content_type)
        self.transcript.append((method, code, self._essence(answer)))
        return answer

    def create(self, **metadata):
        return self.send("POST", self.kind.manifest(self.name, **metadata))

    def label(self, value, **metadata):
        return self.send("PATCH", {"metadata": {"labels": {"a": value}, **metadata}}, MERGE)

    def _alias(self, value):
        return self._aliases.setdefault(value, f"#{len(self._aliases)}")

    def _essence(self, answer):
        if answer["kind"] == "Status":
            details = answer.get("details", {})
            if "causes" in details:  # The real server may repeat a cause.
                details["causes"] = details["causes"][:1]
            return re.sub(
                r"[0-9a-f]{8}-[0-9a-f-]{27}|(?<=\()\d+(?=\))",
                lambda match: self._alias(match[0]),
                str(sorted({**answer, "details": sorted(details.items())}.items())),
            )
        metadata = answer["metadata"]
        has_spec = self.kind in (WIDGET, DEPLOYMENT)
        return {
            "identity": (answer["apiVersion"], answer["kind"], metadata.get("namespace")),
            "uid": self._alias(metadata["uid"]),
            "version": self._alias(metadata["resourceVersion"]),
            "deleting": "deletionTimestamp" in metadata,
            **{key: metadata.get(key) for key in ("name", "labels", "finalizers")},
            "generation": metadata.get("generation") if has_spec else None,
            "replicas": [answer.get(part, {}).get("replicas") for part in ("spec", "status")],
            "data": answer.get("data"),
        }


def with_metadata(item, **changes):
    return {**item, "metadata": {**item["metadata"], **changes}}


def lifecycle(s):
    s.send("GET")
    s.create()
    s.create()
    s.send("GET")
    s.send("DELETE")
    s.send("DELETE")
    s.label("gone")
    s.create()


def versions(s):
    first = s.create()
    second = s.label("1")
    s.label("1")
    s.send("PUT", with_metadata(first, labels={"a": "stale"}))
    s.label("stale", resourceVersion=first["metadata"]["resourceVersion"])
    s.send("PUT", second)
    s.send("PUT", with_metadata(second, labels={"a": "2"}))
    s.send("PUT", with_metadata(second, labels={"a": "3"}, resourceVersion=None))
    s.send("PUT", with_metadata(second, name="another"))
    s.label(None)


def json_patches(s):
    old = s.create(labels={"a/b": "1"}, finalizers=["example.com/a"])["metadata"]["resourceVersion"]
    for operations in (
        [("replace", "labels/a~1b", "2"), ("replace", "resourceVersion", old)],
        [("replace", "labels/a~1b", "3"), ("replace", "resourceVersion", old)],
        [("test", "resourceVersion", old)],
        [("remove", "labels/missing", None)],
        [("add", "annotations/missing", "parent")],
        [("add", "finalizers/0", "example.com/b"), ("add", "finalizers/-", "example.com/c")],
        [("add", "finalizers/9", "example.com/d")],
        [("test", "labels/a~1b", "2"), ("remove", "finalizers/1", None)],
    ):
        patch = [{"op": op, "path": f"/metadata/{at}", "value": v} for op, at, v in operations]
        s.send("PATCH", patch, JSON_PATCH)
    s.send("PATCH", {"metadata": {"labels": {"c": "4"}}}, STRATEGIC)


def uids(s):
    old = s.create()
    s.send("DELETE")
    new = s.create()["metadata"]
    s.label("1", uid=old["metadata"]["uid"], resourceVersion=old["metadata"]["resourceVersion"])
    s.send("DELETE", {"preconditions": {"uid": OTHER_UID}})
    s.send("DELETE", {"preconditions": {"resourceVersion": old["metadata"]["resourceVersion"]}})
    s.send("DELETE", {"preconditions": {key: new[key] for key in ("uid", "resourceVersion")}})


def replace_after_recreate(s):
    old = s.create()
    s.send("DELETE")
    s.create()
    s.send("PUT", old)


def finalizers(s):
    s.create(finalizers=[HOLD])
    s.send("DELETE")
    s.send("DELETE")
    s.create()
    s.label("writable")
    s.send("PATCH", {"metadata": {"finalizers": [HOLD, "example.com/late"]}}, MERGE)
    s.send("PATCH", [{"op": "add", "path": "/metadata/finalizers", "value": []}], JSON_PATCH)
    s.send("GET")


def status(s):
    first = s.send("POST", s.kind.manifest(s.name) | {"status": {"replicas": 9}})
    both = {"spec": {"replicas": 5}, "status": {"replicas": 2}}
    s.send("PATCH", both, MERGE, "/status")
    s.send("PATCH", {"status": {"replicas": 3}}, MERGE)
    s.send("PATCH", {"spec": {"replicas": 6}, "status": {"replicas": 4}}, MERGE)
    s.send("PUT", first, suffix="/status")
    s.send("GET", suffix="/status")


def no_status(s):
    s.create()
    s.send("GET", suffix="/status")


def string_data(s):
    s.send("POST", {"metadata": {"name": s.name}, "stringData": {"password": "one"}})
    s.send("PATCH", {"stringData": {"token": "two"}}, MERGE)


def lists(s):
    for name, labels in (("b", {"app": "x"}), ("a", {"app": "y"}), ("c", {})):
        s.rest.create(s.collection, s.kind.manifest(name, labels=labels))
    for query in (
        "",
        "labelSelector=app%3Dx",
        "labelSelector=app!%3Dx",
        "labelSelector=app",
        "labelSelector=!app",
        "fieldSelector=metadata.name%3Dc",
    ):
        found = s.rest.get(f"{s.collection}?{query}")
        s.transcript.append((found["kind"], [item["metadata"]["name"] for item in found["items"]]))


SCENARIOS = [
    *((lifecycle, kind) for kind in (CONFIG_MAP, DEPLOYMENT, WIDGET, NODE)),
    *((versions, kind) for kind in (CONFIG_MAP, DEPLOYMENT, WIDGET, LEASE)),
    *(
        (scenario, kind)
        for scenario in (json_patches, uids, replace_after_recreate, lists)
        for kind in (CONFIG_MAP, WIDGET)
    ),
    (finalizers, CONFIG_MAP),
    (finalizers, DEPLOYMENT),
    (status, DEPLOYMENT),
    (status, WIDGET),
    (no_status, CONFIG_MAP),
    (string_data, SECRET),
]


@pytest.mark.parametrize(
    ("scenario", "kind"), SCENARIOS, ids=lambda value: getattr(value, "kind", None)
)
def test_fake_answers_as_the_real_server_does(scenario, kind, fake, rest, namespace):
    on_fake, on_real = Script(Rest(fake.url), kind, namespace), Script(rest, kind, namespace)
    scenario(on_fake)
    scenario(on_real)
    assert len(on_real.transcript) > 1
    assert on_fake.transcript == on_real.transcript


POD = DEPLOYMENT.manifest("")["spec"]["template"]
WORKLOAD = {"selector": {"matchLabels": POD["metadata"]["labels"]}, "template": POD}


@pytest.mark.parametrize(
    ("api_class", "kind", "body"),
    [
        ("AppsV1Api", "stateful_set", {"spec": WORKLOAD | {"serviceName": "web"}}),
        ("AppsV1Api", "daemon_set", {"spec": WORKLOAD}),
        ("AppsV1Api", "replica_set", {"spec": WORKLOAD}),
        ("PolicyV1Api", "pod_disruption_budget", {"spec": {"minAvailable": 1}}),
        (
            "AutoscalingV2Api",
            "horizontal_pod_autoscaler",
            {
                "spec": {
                    "maxReplicas": 2,
                    "scaleTargetRef": {"apiVersion": "apps/v1", "kind": "Deployment", "name": "a"},
                }
            },
        ),
        ("CoreV1Api", "pod", {"spec": POD["spec"]}),
        ("CoreV1Api", "service", {"spec": {"ports": [{"port": 80}]}}),
        ("CoreV1Api", "service_account", {}),
        ("CoreV1Api", "resource_quota", {}),
    ],
)
def test_typed_client_can_read_the_answers(api_class, kind, body, fake, api, namespace):
    def create_and_delete(api_client):
        typed = getattr(client, api_class)(api_client)
        created = getattr(typed, f"create_namespaced_{kind}")(
            namespace, {"metadata": {"name": "a"}, **body}
        )
        return created.kind, dig(
            getattr(typed, f"delete_namespaced_{kind}")("a", namespace), "kind"
        )

    assert create_and_delete(fake.api_client()) == create_and_delete(api)
