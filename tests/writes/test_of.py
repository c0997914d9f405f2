"""A ref from an object in hand."""

import types
import uuid
from unittest import mock

import kopf
import pytest
from kubernetes import client as k8s

from kconflict import AsyncObjectRef, KConflictError, ObjectRef, ObjectReplaced
from tests.support import objects
from tests.support.clients import dig, raises_http, scale_up
from tests.support.helpers import api_client
from tests.support.objects import CONFIG_MAP, DEPLOYMENT, NODE, Kind, Thing
from tests.support.private import discovery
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
        result = ref.update(lambda obj, seen=seen: seen.append(obj) or scale_up(obj))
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
        (k8s.V1Pod(metadata=k8s.V1ObjectMeta(name="a")), ValueError, "no kind"),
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
