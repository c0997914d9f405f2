"""An edit is written as it was meant, or refused, or at the least reported."""

import base64

import kr8s
import pykube
import pytest
from kubernetes import client as k8s

from kconflict import KConflictError, ObjectRef
from tests.support.clients import dig, put
from tests.support.objects import DEPLOYMENT, NODE, POD, SECRET, WIDGET, Kind

ROLE_BINDING = Kind("rbac.authorization.k8s.io", "RoleBinding", "rolebindings")


def test_none_removes_a_label_or_an_annotation(client, web):
    web.merge({"metadata": {"labels": {"a": "1", "b": "2"}, "annotations": {"a": "1"}}})

    def remove(obj):
        for part in ("labels", "annotations"):
            if dig(obj, f"metadata.{part}"):
                put(obj, f"metadata.{part}.a", None)

    assert [client.ref(web).update(remove).outcome for _ in "ab"] == ["updated", "unchanged"]
    assert (web.metadata["labels"], web.metadata.get("annotations")) == ({"b": "2"}, None)


def test_none_removes_from_any_map_of_a_built_in_kind(client, thing):
    if client.is_custom:
        pytest.skip("This client does not reach Secrets.")
    secret = thing(SECRET).create({"stringData": {"a": "1", "b": "2"}})
    client.ref(secret).update(lambda obj: put(obj, "data.a", None))
    assert list(secret.get()["data"]) == ["b"]


def test_none_inside_a_list_and_in_a_create(thing, dict_ref):
    web = thing(DEPLOYMENT)
    manifest = DEPLOYMENT.manifest(web.name, labels={"a": None, "b": "1"})
    limits = manifest["spec"]["template"]["spec"]["containers"][0]["resources"] = {
        "limits": {"cpu": "1", "memory": "1Gi"}
    }
    dict_ref(web).create_if_absent(manifest)
    containers = lambda obj: obj["spec"]["template"]["spec"]["containers"]  # noqa: E731
    dict_ref(web).update(lambda obj: containers(obj)[0]["resources"]["limits"].update(cpu=None))
    assert containers(web.get())[0]["resources"] == {"limits": {"memory": "1Gi"}} != limits
    assert web.metadata["labels"] == {"b": "1"}


def test_string_data_that_is_stored_already_is_no_write(thing, dict_ref, relay):
    secret = thing(SECRET).create({"stringData": {"old": "1"}})

    def set_password(obj):
        obj["stringData"] = {"password": "é", "old": None}

    assert [dict_ref(secret).update(set_password).outcome for _ in "ab"] == ["updated", "unchanged"]
    assert secret.get()["data"] == {"password": base64.b64encode("é".encode()).decode()}
    assert len(relay.writes) == 1


@pytest.fixture(params=["kr8s", "pykube"])
def binding(request, thing, relay):
    """A RoleBinding, and a ref to it through a client that wraps a dict."""
    body = {"roleRef": {"kind": "Role", "name": "a"}, "subjects": [{"kind": "User", "name": "a"}]}
    item = thing(ROLE_BINDING).create(body)
    if request.param == "kr8s":
        api = kr8s.api(kubeconfig=relay.kubeconfig)
        return item, ObjectRef(kr8s.objects.RoleBinding.get, item.name, item.namespace, api)
    api = pykube.HTTPClient(pykube.KubeConfig.from_file(relay.kubeconfig))
    return item, ObjectRef.of(pykube.RoleBinding(api, item.get()))


@pytest.mark.parametrize("name", ["subjects", "stringData"])
def test_attribute_that_a_wrapper_does_not_store_is_refused(binding, name):
    _, ref = binding
    with pytest.raises(TypeError, match=rf'obj\.(raw|obj)\["{name}"\]'):
        ref.update(lambda obj: setattr(obj, name, []))


def test_first_annotation_of_a_wrapper_is_written(binding, relay):
    item, ref = binding
    assert ref.update(lambda obj: obj.labels.get("a")).outcome == "unchanged"
    assert not relay.writes
    ref.update(lambda obj: obj.annotations.update(k="v"))
    assert (item.metadata["annotations"], item.metadata.get("labels")) == ({"k": "v"}, None)


def test_wrapper_cannot_write_itself_inside_mutate_but_can_afterwards(binding, relay):
    item, ref = binding
    kept = []
    writes = [lambda obj: obj.patch({"metadata": {"labels": {"a": "1"}}}), lambda obj: obj.delete()]
    if hasattr(ref.update(kept.append).object, "annotate"):
        writes += [lambda obj: obj.annotate(a="1"), lambda obj: obj.label(a="1")]
    for write in writes:
        with pytest.raises(KConflictError, match="writes the object by itself"):
            ref.update(write)
    assert not relay.writes
    writes[0](kept[0])
    assert item.metadata["labels"] == {"a": "1"}


@pytest.mark.parametrize("way", ["edit", "append", "create", "apply"])
def test_field_that_the_server_drops_inside_a_list_is_a_warning(thing, dict_ref, logged, way):
    """Behind a feature gate that is off, the field is dropped without a Warning header."""
    web = thing(DEPLOYMENT)
    manifest = DEPLOYMENT.manifest(web.name)

    def mutate(obj):
        containers = obj["spec"]["template"]["spec"]["containers"]
        if way == "append":
            containers.append({"name": "second", "image": "a"})
        containers[-1]["lifecycle"] = {"stopSignal": "SIGINT"}

    if way == "apply":
        mutate(manifest)
        dict_ref(web).apply(manifest, field_manager="a")
    else:
        if way != "create":
            web.create()
        dict_ref(web).create_or_update(mutate, initial=manifest)
    assert "stopSignal" not in str(web.get()["spec"])
    [warning] = logged("WARNING")
    assert "fields=spec" in warning


def test_defaults_and_rewritten_values_are_no_warning(thing, api, dict_ref, logged):
    node, pod = thing(NODE), thing(POD)
    status = {"capacity": {"cpu": "1000m"}, "addresses": [{"type": "Hostname", "address": "a"}]}
    ObjectRef(k8s.CoreV1Api(api).read_node, node.name).create_or_update(
        lambda obj: None, initial={"status": status}
    )
    assert node.get()["status"]["capacity"] == {"cpu": "1"}
    manifest = POD.manifest(pod.name)
    manifest["spec"] |= {
        "hostNetwork": False,
        "tolerations": [{"operator": "Exists"}],
        "volumes": [],
    }
    manifest["spec"]["containers"][0] |= {
        "ports": [{"containerPort": 80}],
        "env": [{"name": "A", "value": ""}],
    }
    dict_ref(pod).create_if_absent(manifest)
    assert not logged("WARNING")


def test_text_arrives_as_it_is(thing, dict_ref):
    text = '😀 é <&> \u2028 \x00 \x1b \x7f \x85 \ufeff \ufffe \\ " / \n'
    widget = thing(WIDGET)
    dict_ref(widget).apply({"spec": {"free": {text: text}}}, field_manager="a")
    dict_ref(widget).update(lambda obj: obj["spec"]["free"].update(b=text))
    assert widget.get()["spec"]["free"] == {text: text, "b": text}


def test_markup_is_not_sent_at_six_times_its_size(counter, dict_ref):
    page = "<&>" * 300_000
    dict_ref(counter).update(lambda obj: obj["data"].update(page=page))
    assert counter.get()["data"]["page"] == page


def test_wrapper_shows_that_it_has_no_labels(binding):
    item, ref = binding
    ref.update(lambda obj: obj.metadata.setdefault("labels", {"a": "b"}))
    assert item.metadata["labels"] == {"a": "b"}


def test_returned_labels_are_refused_though_the_selector_looks_the_same(thing, dict_ref):
    with pytest.raises(TypeError, match="would be lost"):
        dict_ref(thing(DEPLOYMENT).create()).update(
            lambda obj: obj["metadata"].get("labels", {}) | {"app": "web"}
        )
