"""Each scenario runs on FakeApiServer and on the real server, and the answers must agree."""

import copy
import re

import pytest
from kubernetes import client

from tests.support.clients import dig
from tests.support.objects import (
    CONFIG_MAP,
    DEPLOYMENT,
    GIZMO,
    LEASE,
    NODE,
    SECRET,
    WIDGET,
    container,
    crd,
    install_crd,
)
from tests.support.private import BY_API_VERSION, ITSELF, merge_key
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
        has_spec = self.kind in (WIDGET, GIZMO, DEPLOYMENT)
        return {
            "identity": (answer["apiVersion"], answer["kind"], metadata.get("namespace")),
            "uid": self._alias(metadata["uid"]),
            "version": self._alias(metadata["resourceVersion"]),
            "deleting": "deletionTimestamp" in metadata,
            **{key: metadata.get(key) for key in ("name", "labels", "finalizers")},
            "generation": metadata.get("generation") if has_spec else None,
            "replicas": [answer.get(part, {}).get("replicas") for part in ("spec", "status")],
            "data": answer.get("data"),
            "selector": answer.get("status", {}).get("selector"),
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


def scale(s):
    s.send("GET", suffix="/scale")
    s.create()
    first = s.send("GET", suffix="/scale")
    s.send("PATCH", {"status": {"replicas": 1}}, MERGE, "/status")
    s.send("PUT", first | {"spec": {"replicas": 2}}, suffix="/scale")
    second = s.send("PATCH", {"spec": {"replicas": 3}, "status": {"replicas": 9}}, MERGE, "/scale")
    s.send("PUT", second, suffix="/scale")
    s.send("PUT", with_metadata(second, labels={"a": "b"}) | {"spec": {}}, suffix="/scale")
    s.send("GET")
    s.send("PUT", {**first, "metadata": {"name": s.name}}, suffix="/scale")
    for version in (first, s.send("GET", suffix="/scale")):
        guard = {
            "path": "/metadata/resourceVersion",
            "value": dig(version, "metadata.resourceVersion"),
        }
        patch = [{"path": "/spec/replicas", "value": 4}, guard]
        s.send("PATCH", [{"op": "replace", **one} for one in patch], JSON_PATCH, "/scale")
    s.send("PATCH", {"spec": {"replicas": 5}}, STRATEGIC, "/scale")
    s.send("GET")


def scale_without_replicas(s):
    s.send("POST", s.kind.manifest(s.name) | {"spec": {}})
    s.send("GET", suffix="/scale")
    s.send("PATCH", {"spec": {"replicas": 2}}, MERGE, "/scale")


def scale_with_expressions(s):
    manifest = s.kind.manifest(s.name)
    manifest["spec"]["selector"]["matchExpressions"] = [
        {"key": "zone", "operator": "NotIn", "values": ["b", "a"]},
        {"key": "absent", "operator": "DoesNotExist"},
    ]
    s.send("POST", manifest)
    s.send("GET", suffix="/scale")


def no_scale(s):
    s.create()
    s.send("GET", suffix="/scale")


def guards_by_test(s):
    s.create(labels={"a": "1"}, finalizers=["example.com/a"])
    for at, value in (
        ("labels/absent", None),
        ("labels/absent", "1"),
        ("labels/a", None),
        ("labels/a/below", None),
        ("labels", {"a": "1"}),
        ("labels", {}),
        ("annotations", None),
        ("annotations", {}),
        ("annotations/absent", None),
        ("finalizers", ["example.com/a"]),
        ("finalizers/1", None),
    ):
        s.send("PATCH", [{"op": "test", "path": f"/metadata/{at}", "value": value}], JSON_PATCH)
    s.send("PATCH", {"metadata": {"finalizers": None}}, MERGE)


def sent_back_whole(s):
    def pod(item):
        return item["spec"]["template"]["spec"]

    def variables(names):
        return [{"name": name, "value": name} for name in names]

    manifest = s.kind.manifest(s.name, finalizers=[HOLD], labels={"a": "1"})
    pod(manifest)["containers"] = [container("a", args=["1", "2"], env=variables("ABCD"))]
    first = item = s.send("POST", manifest)
    for edit in (
        lambda item: None,
        lambda item: item["spec"].update(replicas=3),
        lambda item: item["metadata"].update(labels={"b": "2"}, finalizers=["example.com/b"]),
        lambda item: pod(item)["containers"][0].update(image="new", args=["2"]),
        lambda item: pod(item)["containers"][0].update(env=variables("DXB")),
        lambda item: pod(item)["containers"][0].update(env=variables("YCZA")),
        lambda item: pod(item)["containers"][0].update(env=[{"name": "A", "value": None}]),
        lambda item: pod(item)["containers"][0].update(env=[]),
        lambda item: pod(item)["containers"][0].pop("args"),
        lambda item: pod(item)["containers"].append(container("b")),
        lambda item: pod(item)["containers"].reverse(),
        lambda item: pod(item)["containers"].pop(0),
    ):
        edit(item := copy.deepcopy(item))
        item = s.send("PATCH", item, STRATEGIC)
        shown = ("name", "image", "args", "env")
        s.transcript.append([[one.get(key) for key in shown] for one in pod(item)["containers"]])
    s.send("PATCH", first, STRATEGIC)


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
    (status, GIZMO),
    (lifecycle, GIZMO),
    (no_status, CONFIG_MAP),
    (scale, DEPLOYMENT),
    (scale, WIDGET),
    (scale_without_replicas, WIDGET),
    (scale_with_expressions, DEPLOYMENT),
    (no_scale, CONFIG_MAP),
    (no_scale, GIZMO),
    (guards_by_test, CONFIG_MAP),
    (guards_by_test, WIDGET),
    (sent_back_whole, DEPLOYMENT),
    (string_data, SECRET),
]


@pytest.fixture
def fake(fake):
    """With the CRDs that the real server has."""
    for kind in (WIDGET, GIZMO):
        install_crd(Rest(fake.url), crd(kind))
    return fake


@pytest.mark.parametrize(
    ("scenario", "kind"), SCENARIOS, ids=lambda value: getattr(value, "kind", None)
)
def test_fake_answers_as_the_real_server_does(scenario, kind, fake, rest, namespace):
    on_fake, on_real = Script(Rest(fake.url), kind, namespace), Script(rest, kind, namespace)
    scenario(on_fake)
    scenario(on_real)
    assert len(on_real.transcript) > 1
    assert on_fake.transcript == on_real.transcript


def discovered(rest, api_version):
    code, body = rest.send("GET", f"/{'apis' if '/' in api_version else 'api'}/{api_version}")
    return code, {
        (one["name"], one["kind"], one["namespaced"])
        for one in (body["resources"] if code == 200 else ())
        if "/" not in one["name"].removesuffix("/status") and "patch" in one["verbs"]
    }


@pytest.mark.parametrize("api_version", [*BY_API_VERSION, "v2", "apps/v9", "missing.example/v1"])
def test_discovery(api_version, fake, rest):
    assert discovered(Rest(fake.url), api_version) == discovered(rest, api_version)


def test_a_crd_declares_each_version_apart(fake, rest, namespace):
    kind = WIDGET._replace(group=f"{namespace}.example.com")
    manifest = crd(kind)
    [v1] = versions = manifest["spec"]["versions"]
    versions.append(v1 | {"name": "v2", "storage": False, "subresources": {}})
    versions.append(v1 | {"name": "v3", "storage": False, "served": False})

    def answers(rest):
        install_crd(rest, manifest)
        found = [discovered(rest, f"{kind.group}/{one['name']}") for one in versions]
        rest.create(kind.collection(namespace), kind.manifest("a"))
        status = f"{kind.collection(namespace)}/a/status"
        return found, rest.exists(status), rest.exists(status.replace("/v1/", "/v2/"))

    assert answers(Rest(fake.url)) == answers(rest)


@pytest.mark.parametrize("api_version", BY_API_VERSION)
def test_subresources_and_merge_keys_of_the_built_in_kinds(api_version, fake, rest):
    root = f"/{'apis' if '/' in api_version else 'api'}/{api_version}"
    served = {one["name"] for one in rest.get(root)["resources"]}
    schemas = rest.get(f"/openapi/v3{root}")["components"]["schemas"]
    for resource in BY_API_VERSION[api_version]:
        for subresource in ("status", "scale"):
            answer = Rest(fake.url).send("GET", f"{root}/{resource.plural}/a/{subresource}").body
            assert ("name" in answer.get("details", {})) == (
                f"{resource.plural}/{subresource}" in served
            )
        [name] = [name for name in schemas if name.endswith(f".{resource.kind}")]
        keys = dict(lists_in(schemas, schemas[name], resource.kind))
        assert {path: merge_key(path) for path in keys} == keys
        assert keys[f"{resource.kind}.metadata.finalizers"] == ITSELF


def lists_in(schemas, schema, path):
    """Each list that a strategic merge can reach, and its merge key."""
    if reference := schema.get("allOf", [schema])[0].get("$ref"):
        yield from lists_in(schemas, schemas[reference.rpartition("/")[2]], path)
    elif "merge" in schema.get("x-kubernetes-patch-strategy", ""):
        yield path, schema.get("x-kubernetes-patch-merge-key", ITSELF)
        yield from lists_in(schemas, schema["items"], path)
    elif "items" in schema:
        yield path, None
    for name, field in schema.get("properties", {}).items():
        yield from lists_in(schemas, field, f"{path}.{name}")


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


def test_typed_client_sends_back_a_whole_object_and_scales_it(fake, api, namespace):
    def edit_and_scale(api_client):
        apps = client.AppsV1Api(api_client)
        web = apps.create_namespaced_deployment(namespace, DEPLOYMENT.manifest("web"))
        web.spec.template.spec.containers[0].image = "new"
        apps.patch_namespaced_deployment("web", namespace, web)
        scale = apps.read_namespaced_deployment_scale("web", namespace)
        scale.spec.replicas = 4
        apps.patch_namespaced_deployment_scale("web", namespace, scale)
        spec = apps.read_namespaced_deployment("web", namespace).spec
        return spec.replicas, spec.template.spec.containers[0].image

    assert edit_and_scale(fake.api_client()) == edit_and_scale(api) == (4, "new")
