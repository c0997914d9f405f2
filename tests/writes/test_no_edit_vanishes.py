"""An edit is written as it was meant, or refused, or at the least reported."""

import base64
import copy

import kr8s
import lightkube
import pykube
import pytest
from kubernetes import client as k8s
from lightkube.generic_resource import create_namespaced_resource
from lightkube.models.meta_v1 import ObjectMeta, OwnerReference

from kconflict import KConflictError, ObjectRef
from tests.support.clients import dig, put, scale_up, wait
from tests.support.objects import DEPLOYMENT, NODE, POD, SECRET, WIDGET, Kind

ROLE_BINDING = Kind("rbac.authorization.k8s.io", "RoleBinding", "rolebindings")


def test_none_removes_a_label_or_an_annotation(client, web):
    web.merge({"metadata": {"labels": {"a": "1", "b": "2"}, "annotations": {"a": "1"}}})

    def remove(obj):
        for part in ("labels", "annotations"):
            if dig(obj, f"metadata.{part}"):
                put(obj, f"metadata.{part}.a", None)

    assert [client.ref(web).update(remove).outcome for _ in range(2)] == ["updated", "unchanged"]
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

    def containers(obj):
        return obj["spec"]["template"]["spec"]["containers"]

    dict_ref(web).update(lambda obj: containers(obj)[0]["resources"]["limits"].update(cpu=None))
    assert containers(web.get())[0]["resources"] == {"limits": {"memory": "1Gi"}} != limits
    assert web.metadata["labels"] == {"b": "1"}


def test_string_data_that_is_stored_already_is_no_write(thing, dict_ref, relay):
    secret = thing(SECRET).create({"stringData": {"old": "1"}})

    def set_password(obj):
        obj["stringData"] = {"password": "é", "old": None}

    assert [dict_ref(secret).update(set_password).outcome for _ in range(2)] == [
        "updated",
        "unchanged",
    ]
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


def test_returned_part_is_ignored_in_every_client(client, web):
    def assigned(obj):
        labels = {"a": "1"}
        put(obj, "metadata.labels", labels)
        return labels

    def removed(obj):
        labels = dig(obj, "metadata.labels")
        put(obj, "metadata.labels", None)
        return labels

    mutates = [assigned, assigned, lambda obj: dig(obj, "spec"), removed]
    outcomes = [client.ref(web).update(mutate).outcome for mutate in mutates]
    assert outcomes == ["updated", "unchanged", "unchanged", "updated"]


def test_returned_copy_of_the_whole_is_written_and_a_copy_of_a_part_ignored(client, web):
    def scaled_copy(obj):
        new = copy.copy(obj) if client.package in ("kr8s", "pykube") else copy.deepcopy(obj)
        scale_up(new)
        return new

    client.ref(web).update(scaled_copy)
    assert web.replicas == 2
    assert client.ref(web).update(lambda o: copy.deepcopy(dig(o, "spec"))).outcome == "unchanged"


def test_a_returned_part_gets_the_same_verdict_when_there_is_nothing_to_do(thing, dict_ref):
    def set_free(obj):
        wanted = {"phase": "Ready"}
        if obj["spec"].get("free") != wanted:
            obj["spec"]["free"] = wanted
        return wanted

    ref = dict_ref(thing(WIDGET).create())
    assert [ref.update(set_free).outcome for _ in range(2)] == ["updated", "unchanged"]


def edit_dict_after_assigning(obj):
    labels = {"a": "1"}
    put(obj, "metadata.labels", labels)
    labels["b"] = "hunter2"


def edit_list_after_assigning(obj):
    finalizers = []
    put(obj, "metadata.finalizers", finalizers)
    finalizers.append("example.com/hunter2")


def edit_inside_after_assigning(obj):
    owner = {"apiVersion": "v1", "kind": "Pod", "name": "a", "uid": "a"}
    put(obj, "metadata.ownerReferences", [owner])
    owner["name"] = "hunter2"


@pytest.mark.parametrize(
    "mutate", [edit_dict_after_assigning, edit_list_after_assigning, edit_inside_after_assigning]
)
def test_edit_of_a_value_that_was_assigned_is_written_or_refused(client, web, relay, mutate):
    try:
        client.ref(web).update(mutate)
    except TypeError as error:
        refusal = str(error)
    else:
        assert "hunter2" in str(web.metadata)
        return
    assert ("stores a copy" in refusal, "hunter2" in refusal, relay.writes) == (True, False, [])


def test_value_that_is_assigned_again_or_edited_through_the_object(client, web):
    def mutate(obj):
        labels = {"a": "1"}
        put(obj, "metadata.labels", labels)
        labels["b"] = "2"
        put(obj, "metadata.labels", labels)
        put(obj, "metadata.labels.c", "3")

    client.ref(web).update(mutate)
    assert web.metadata["labels"] == {"a": "1", "b": "2", "c": "3"}


kr8s_only = pytest.mark.parametrize("client", ["kr8s:sync", "kr8s:async"], indirect=True)


@kr8s_only
@pytest.mark.parametrize(
    "store",
    [
        lambda obj, value: obj.spec.template.spec.containers.append(value),
        lambda obj, value: obj.spec.setdefault("extra", value),
        lambda obj, value: obj.spec.update(extra=value),
        lambda obj, value: setattr(obj, "raw", obj.raw.to_dict() | {"extra": value}),
    ],
)
def test_each_way_in_which_kr8s_copies_a_value(client, web, store):
    def mutate(obj):
        value = {"name": "second"}
        store(obj, value)
        value["image"] = "a"

    with pytest.raises(TypeError, match="stores a copy"):
        client.ref(web).update(mutate)


@kr8s_only
@pytest.mark.parametrize("replaced", ["metadata", "raw"])
def test_first_label_in_kr8s_after_its_contents_were_replaced(client, web, replaced):
    def mutate(obj):
        setattr(obj, replaced, getattr(obj, replaced).to_dict())
        obj.labels["a"] = "1"
        obj.annotations["b"] = "2"

    client.ref(web).update(mutate)
    assert (web.metadata["labels"], web.metadata["annotations"]) == ({"a": "1"}, {"b": "2"})


@kr8s_only
@pytest.mark.parametrize("method", ["annotate", "label", "patch", "scale", "async_annotate"])
def test_write_of_kr8s_that_is_not_awaited_is_refused(client, web, method):
    def mutate(obj):
        getattr(obj, method)({"a": "1"})

    with pytest.raises(KConflictError, match="writes the object by itself"):
        wait(client.ref(web).inner.update(mutate))


@pytest.fixture
def generic(thing, relay):
    """A Widget with a label, and a ref that gives it as one of lightkube's generic resources."""
    widget = thing(WIDGET).create(labels={"old": "1"})
    resource = create_namespaced_resource("example.com", "v1", "Widget", "widgets")
    api = lightkube.Client(lightkube.KubeConfig.from_file(relay.kubeconfig))
    return widget, ObjectRef(api.get, resource, widget.name, namespace=widget.namespace)


def test_metadata_of_a_generic_resource_is_written(generic):
    widget, ref = generic

    def mutate(obj):
        assert isinstance(obj.metadata, ObjectMeta)
        obj.metadata.annotations = {"a": "1"}
        obj["metadata"]["annotations"]["b"] = "2"
        obj.metadata.annotations["c"] = obj.metadata.annotations["b"]
        if obj.metadata.labels:
            obj.metadata.labels["old"] = None
        obj.metadata.ownerReferences = [OwnerReference("v1", "Pod", "a", "a")]

    assert [ref.update(mutate).outcome for _ in range(2)] == ["updated", "unchanged"]
    assert widget.metadata["annotations"] == {"a": "1", "b": "2", "c": "2"}
    assert ("labels" in widget.metadata, len(widget.metadata["ownerReferences"])) == (False, 1)
    ref.update(lambda obj: obj.metadata.ownerReferences.pop())
    ref.update(lambda obj: setattr(obj.metadata, "annotations", None))
    assert not widget.metadata.keys() & {"ownerReferences", "annotations"}
    assert ref.update(lambda obj: obj.metadata).outcome == "unchanged"


@pytest.mark.parametrize("way", ["copy", "dict", "assigned"])
def test_metadata_of_a_generic_resource_in_a_new_version(generic, way):
    widget, ref = generic

    def mutate(obj):
        obj = copy.deepcopy(obj) if way == "copy" else obj
        metadata = obj.metadata
        metadata.labels = {"new": "1"}
        if way == "assigned":
            obj["metadata"] = metadata
        return {**obj} if way == "dict" else obj

    ref.update(mutate)
    assert widget.metadata["labels"] == {"new": "1"}


def test_metadata_of_a_generic_resource_that_is_edited_in_two_ways(generic):
    _, ref = generic

    def mutate(obj):
        metadata = obj.metadata
        obj["metadata"]["finalizers"] = ["example.com/a"]
        metadata.finalizers = ["example.com/b"]

    with pytest.raises(TypeError, match="Use one of the two"):
        ref.update(mutate)
    with pytest.raises((TypeError, AttributeError), match="label"):
        ref.update(lambda obj: setattr(obj.metadata, "label", {}))


@pytest.mark.parametrize(
    ("name", "value", "edit"),
    [
        ("labels", {"b": "1"}, lambda metadata: metadata.labels.update(c="1")),
        ("finalizers", ["example.com/b"], lambda metadata: metadata.finalizers.clear()),
    ],
)
def test_earlier_copy_of_generic_metadata_is_not_edited_in_vain(generic, name, value, edit):
    widget, ref = generic
    widget.merge({"metadata": {"finalizers": ["example.com/a"]}})

    def too_late(obj):
        metadata = obj.metadata
        obj["metadata"][name] = value
        edit(metadata)

    def in_order(obj):
        edit(obj.metadata)
        obj["metadata"][name] = value
        assert getattr(obj.metadata, name) == value

    with pytest.raises(TypeError, match="Use one of the two"):
        ref.update(too_late)
    ref.update(in_order)
    assert widget.metadata[name] == value


def test_generic_metadata_is_converted_once_however_often_it_is_used(generic, monkeypatch):
    widget, ref = generic
    converted = []
    for name in ("to_dict", "from_dict"):
        real = getattr(ObjectMeta, name)
        monkeypatch.setattr(ObjectMeta, name, lambda x, real=real: converted.append(1) or real(x))

    def mutate(obj):
        obj["spec"]["free"] = {}
        for n in range(1500):
            obj["spec"]["free"][f"k{n}"] = obj.metadata.name
            obj.metadata.labels[f"a{n}"] = "1"
            obj["metadata"]["labels"][f"b{n}"] = obj.metadata.labels[f"a{n}"]

    ref.update(mutate)
    assert (len(converted), len(widget.metadata["labels"])) == (1, 3001)
