"""A ref from an object in hand."""

import importlib
import re
import types
import uuid
from unittest import mock

import kopf
import pytest
from kubernetes import client as k8s

from kconflict import AsyncObjectRef, KConflictError, ObjectRef, ObjectReplaced
from tests.support import clients, objects
from tests.support.clients import dig, raises_http, scale_up
from tests.support.helpers import api_client
from tests.support.objects import CONFIG_MAP, DEPLOYMENT, NODE, Kind, Thing
from tests.support.private import discovery, names_in
from tests.support.rest import Rest


def test_mutate_gets_the_type_that_was_given(client, web):
    model = client.model(web.get())
    for given, expected in (
        (model, type(model)),
        (web.get(), dict),
        (kopf.Body(web.get()), dict),
        (types.MappingProxyType(web.get()), dict),
    ):
        seen, ref = [], client.of(given)
        ref.update(seen.append)
        result = ref.update(scale_up)
        assert type(seen[0]) is type(result.object) is type(ref.get()) is expected
    assert web.replicas == 5


def test_uid_is_pinned_if_there_is_one(client, web):
    pinned = client.of(client.model(web.get()))
    free = client.of(web.kind.manifest(web.name, namespace=web.namespace))
    web.recreate()
    for call in (pinned.get, lambda: pinned.update(scale_up)):
        with pytest.raises(ObjectReplaced):
            call()
    assert pinned.delete().outcome == "gone"
    assert dig(free.get(), "metadata.uid") == web.metadata["uid"]
    web.delete()
    with raises_http(404, client):
        free.get()


def test_discovery_is_cached_and_a_late_crd_is_found(rest, relay, thing, namespace):
    kind = Kind(f"g{uuid.uuid4().hex[:8]}.example.com", "Goose", "geese")
    manifest, api = kind.manifest("a", namespace=namespace), api_client(relay.kubeconfig)
    with pytest.raises(KConflictError, match=r"no kind Goose.*CRD"):
        ObjectRef.of(manifest, api).get()
    objects.install_crd(rest, objects.crd(kind))
    assert ObjectRef.of(manifest, api).create_if_absent(manifest).outcome == "created"
    ObjectRef.of(manifest, api_client(relay.kubeconfig)).get()
    assert relay.requests.count(("GET", f"/apis/{kind.api_version}")) == 2
    assert thing(kind, "a").exists()


def test_adopted_object_of_a_cluster_wide_kind(thing, api, logged):
    node, owner = thing(NODE), kopf.Body(thing(CONFIG_MAP).create().get())
    manifest = NODE.manifest(node.name)
    kopf.adopt(manifest, owner=owner)
    assert (
        ObjectRef.of(manifest, k8s.CoreV1Api(api)).create_if_absent(manifest).outcome == "created"
    )
    assert (node.metadata["ownerReferences"][0]["uid"], logged("WARNING")) == (owner.meta.uid, [])


@pytest.mark.parametrize(
    ("item", "error", "says"),
    [
        ({"metadata": {"name": "a"}, "apiVersion": "v1"}, ValueError, "no kind"),
        (k8s.V1Pod(metadata=k8s.V1ObjectMeta(name="a")), ValueError, "is namespaced"),
        (
            k8s.V1Pod(kind="Widget", metadata=k8s.V1ObjectMeta(name="a")),
            ValueError,
            "no apiVersion",
        ),
        (k8s.V1PodTemplateSpec(metadata=k8s.V1ObjectMeta(name="a")), ValueError, "no kind"),
        ({"apiVersion": "v1", "kind": "Pod"}, ValueError, "metadata.name"),
        (DEPLOYMENT.manifest("a"), ValueError, "is namespaced"),
        (DEPLOYMENT.manifest("a/b", namespace="a"), ValueError, "name"),
        (NODE.manifest("a") | {"kind": "Scale"}, ValueError, "no kind Scale in v1"),
        (NODE.manifest("a") | {"apiVersion": "../v1?"}, ValueError, "apiVersion"),
        ("web", TypeError, "Kubernetes object"),
    ],
)
def test_object_that_names_nothing(api, item, error, says):
    with pytest.raises(error, match=says):
        ObjectRef.of(item, api).get()


def test_client_that_is_missing_or_wrong(api):
    node = NODE.manifest("a")
    with pytest.raises(TypeError, match="carry their client"):
        ObjectRef.of(node)
    with pytest.raises(TypeError, match="FakeApiServer"):
        ObjectRef.of(node, mock.MagicMock())
    with pytest.raises(TypeError, match=r"Use ObjectRef\.of"):
        AsyncObjectRef.of(node, api)


def test_get_works_inside_a_mutate(counter, ref_to):
    ref = ref_to(counter)
    assert ref.update(lambda obj: obj.data.update(copy=ref.get().data["count"])).attempts == 1


def test_subclass_of_a_model_stands_for_that_model(counter, api):
    settings = type("Settings", (k8s.V1ConfigMap,), {})
    metadata = k8s.V1ObjectMeta(name=counter.name, namespace=counter.namespace)
    ref = ObjectRef.of(settings(api_version="v1", kind="ConfigMap", metadata=metadata), api)
    assert ref.get().data == {"count": "0"}


def test_of_two_resources_of_one_kind_the_readable_one_is_meant(fake, monkeypatch):
    """As OpenShift lists its templates."""
    template = Kind("template.openshift.io", "Template", "templates")
    item = Thing(Rest(fake.url), template, "default", "a").create()
    resources = [
        {"name": name, "kind": "Template", "namespaced": True, "verbs": verbs}
        for name, verbs in (("processedtemplates", ["create"]), ("templates", ["create", "get"]))
    ]
    monkeypatch.setitem(discovery._cache, (fake.url, template.api_version), resources)
    assert ObjectRef.of(item.get(), fake.api_client()).add_finalizer("a.io/b").outcome == "updated"


TYPED = [name for name in clients.NAMES if name.endswith(":typed")]


@pytest.mark.parametrize("client", TYPED, indirect=True)
def test_item_of_a_list_and_a_model_that_was_built(client, web, relay):
    models = client._module("client")
    [item] = client.call(
        models.AppsV1Api(client.api).list_namespaced_deployment, web.namespace
    ).items
    ref = client.of(item)
    ref.get()
    relay.requests.clear()
    assert (item.kind, ref.update(scale_up, seen=item).outcome) == (None, "updated")
    assert (web.replicas, len(relay.requests)) == (2, 1)

    built = models.V1Secret(metadata=models.V1ObjectMeta(name="built"), string_data={"a": "b"})
    secret = clients.Blocking(client._ref_class.of(built, client.api, namespace=web.namespace))
    assert secret.create_if_absent(built).outcome == "created"
    assert secret.apply(built, field_manager="a").object.data == {"a": "Yg=="}
    assert (built.kind, built.metadata.namespace) == (None, None)
    with pytest.raises(ValueError, match="another apiVersion"):
        ref.apply(models.V1Secret(), field_manager="a")


@pytest.mark.parametrize("package", [name.partition(":")[0] for name in TYPED])
def test_every_model_that_the_server_stores_knows_its_type(package, rest):
    models = importlib.import_module(f"{package}.client")
    groups = rest.get("/apis")["groups"]
    versions = ["v1", *(one["groupVersion"] for group in groups for one in group["versions"])]
    served = {
        (version, resource["kind"])
        for version in versions
        if "example.com" not in version
        for resource in rest.get("/api/v1" if version == "v1" else f"/apis/{version}")["resources"]
        if "get" in resource["verbs"] and "/" not in resource["name"]
    }
    kinds, found = {kind for _, kind in served}, set()
    for name in dir(models):
        if (match := re.fullmatch(r"(?:Core|Events)?V\d(\w+)", name)) and match[1] in kinds:
            model = getattr(models, name)
            if "kind" not in model.attribute_map:  # A Pod's spec has a ResourceClaim of its own.
                continue
            item = (
                model.model_construct()
                if hasattr(model, "model_construct")
                else model.__new__(model)
            )
            vars(item).update({f"_{field}": None for field in model.attribute_map})
            vars(item).update(dict.fromkeys(model.attribute_map))
            found.add(names_in(item)[:2])
    assert found <= served
    missed = [getattr(models, f"V1{kind}", None) for _, kind in served - found]
    assert [model for model in missed if model and "kind" in model.attribute_map] == []
    assert {("v1", "Event"), ("events.k8s.io/v1", "Event")} <= found


def test_seen_model_of_another_api_version_is_read_again(api, relay, namespace):
    target = {"kind": "Deployment", "name": "web", "apiVersion": "apps/v1"}
    manifest = {"metadata": {"name": "a"}, "spec": {"maxReplicas": 2, "scaleTargetRef": target}}
    v1 = k8s.AutoscalingV1Api(api)
    v1.create_namespaced_horizontal_pod_autoscaler(namespace, manifest)
    [old] = v1.list_namespaced_horizontal_pod_autoscaler(namespace).items
    v2 = k8s.AutoscalingV2Api(api_client(relay.kubeconfig))
    ObjectRef(v2.read_namespaced_horizontal_pod_autoscaler, "a", namespace).add_finalizer(
        "a.io/b", seen=old
    )
    assert [method for method, _ in relay.requests] == ["GET", "PATCH"]


def test_namespace_may_repeat_the_objects_but_not_contradict_it(counter, api):
    assert ObjectRef.of(counter.get(), api, namespace=counter.namespace).get() == counter.get()
    with pytest.raises(ValueError, match='not in "other"'):
        ObjectRef.of(counter.get(), api, namespace="other")
    with pytest.raises(ValueError, match="namespace must not be empty"):
        ObjectRef.of(counter.get(), api, namespace="")


def test_api_version_with_a_hyphen(rest, api, namespace):
    kind = Kind(f"g{uuid.uuid4().hex[:8]}.example.com", "Gadget", "gadgets")
    crd = objects.crd(kind)
    crd["spec"]["versions"][0]["name"] = "v1-x"
    objects.install_crd(rest, crd)
    manifest = kind.manifest("a", namespace=namespace) | {"apiVersion": f"{kind.group}/v1-x"}
    ref = ObjectRef.of(manifest, api)
    ref.create_if_absent({"spec": {"replicas": 1}})
    assert ref.update(scale_up).object["spec"] == {"replicas": 2}


def test_scale_is_sent_to_the_call_that_reads_it(thing, rest, api):
    web = thing(DEPLOYMENT).create()
    typed = k8s.AppsV1Api(api).read_namespaced_deployment_scale(web.name, web.namespace)
    for scale in (typed, rest.get(f"{web.path}/scale")):
        with pytest.raises(ValueError, match=r"subresource.*read_namespaced_deployment_scale"):
            ObjectRef.of(scale, api).get()


def test_no_crd_is_blamed_in_a_built_in_group(api):
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "a"}}
    with pytest.raises(ValueError, match="no kind Eviction") as raised:
        ObjectRef.of(eviction, api).get()
    assert "CRD" not in str(raised.value)
