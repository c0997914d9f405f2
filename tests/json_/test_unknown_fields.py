"""Fields that a client's models do not know survive an edit."""

import copy

import lightkube
import pytest
from kubernetes import client as k8s
from lightkube.resources.apps_v1 import Deployment

from kconflict import ObjectRef
from tests.support.helpers import write_kubeconfig
from tests.support.objects import DEPLOYMENT, Kind, Thing, container
from tests.support.rest import Rest


def remove_first(items, new, edit):
    del items[0]


def insert_first(items, new, edit):
    items.insert(0, new)


def remove_first_and_edit_next(items, new, edit):
    del items[0]
    edit(items[0])


def replace_first(items, new, edit):
    items[0] = new


def reverse_and_edit_all(items, new, edit):
    items.reverse()
    for item in items:
        edit(item)


# The elements start with unknown values 1, 2 and 3. These are the values afterwards.
edits = pytest.mark.parametrize(
    ("change", "expected"),
    [
        (remove_first, [2, 3]),
        (insert_first, [None, 1, 2, 3]),
        (remove_first_and_edit_next, [2, 3]),
        (replace_first, [None, 2, 3]),
        (reverse_and_edit_all, [3, 2, 1]),
    ],
)
in_place_or_copied = pytest.mark.parametrize("version", [lambda obj: obj, copy.deepcopy])


def test_top_level_field_on_the_real_server(thing, api):
    """Client 31 does not know pod-level resources, and its read and replace erases them."""
    web = thing(DEPLOYMENT)
    manifest = DEPLOYMENT.manifest(web.name)
    manifest["spec"]["template"]["spec"]["resources"] = resources = {"limits": {"cpu": "2"}}
    web.create(manifest)
    ref = ObjectRef(k8s.AppsV1Api(api).read_namespaced_deployment, web.name, web.namespace)
    ref.update(lambda obj: setattr(obj.spec.template.spec, "hostname", "web"))
    pod = web.get()["spec"]["template"]["spec"]
    assert (pod["hostname"], pod["resources"]) == ("web", resources)


@edits
@in_place_or_copied
def test_inside_a_list_on_the_real_server(thing, rest, api, change, expected, version):
    """Client 31 does not know a Pod condition's observedGeneration."""
    pod = thing(Kind("", "Pod", "pods")).create({"spec": {"containers": [container("a")]}})
    conditions = [{"type": f"T{n}", "status": "True", "observedGeneration": n} for n in (1, 2, 3)]
    rest.merge(f"{pod.path}/status", {"status": {"conditions": conditions}})

    def mutate(obj):
        obj = version(obj)
        new = k8s.V1PodCondition(type="New", status="True")
        change(obj.status.conditions, new, lambda item: setattr(item, "status", "False"))
        return obj

    ObjectRef(k8s.CoreV1Api(api).read_namespaced_pod, pod.name, pod.namespace).update_status(mutate)
    stored = pod.get()["status"]["conditions"]
    assert [item.get("observedGeneration") for item in stored] == expected


@pytest.fixture(params=["kubernetes", "lightkube"])
def future(request, fake, tmp_path):
    """A Deployment from a server newer than any client, and a ref to it."""
    web = Thing(Rest(fake.url), DEPLOYMENT, "default", "web")
    manifest = DEPLOYMENT.manifest("web") | {"future": 0}
    manifest["spec"]["template"]["spec"] = {
        "containers": [container(f"c{n}", future=n) for n in (1, 2, 3)],
        "tolerations": [{"operator": "Exists", "future": n} for n in (1, 2)],
    }
    web.create(manifest)
    if request.param == "kubernetes":
        read = k8s.AppsV1Api(fake.api_client()).read_namespaced_deployment
        return web, ObjectRef(read, "web", "default")
    kubeconfig = lightkube.KubeConfig.from_file(write_kubeconfig(tmp_path / "kc", fake.url, "t"))
    return web, ObjectRef(lightkube.Client(kubeconfig).get, Deployment, "web")


@edits
@in_place_or_copied
@pytest.mark.parametrize("start", ["read", "seen", "seen in a scope"])
def test_inside_a_list_for_any_client_version(future, change, expected, version, start):
    web, ref = future

    def mutate(obj):
        obj = version(obj)
        items = obj.spec.template.spec.containers
        new = type(items[0])(name="new", image=items[0].image)
        change(items, new, lambda item: setattr(item, "image", "edited"))
        return obj

    options = {"seen": ref.get()} if "seen" in start else {}
    assert ref.update(mutate, scope="/spec" if "scope" in start else None, **options).attempts == 1
    stored = web.get()
    assert [c.get("future") for c in stored["spec"]["template"]["spec"]["containers"]] == expected
    assert stored["future"] == 0


def test_typed_seen_needs_no_read_for_an_edit_that_moves_nothing(future, fake):
    web, ref = future
    seen = ref.get()
    fake.requests.clear()
    ref.update(lambda obj: setattr(obj.spec.template.spec.containers[1], "image", "b"), seen=seen)
    assert [request.method for request in fake.requests] == ["PATCH"]
    assert web.get()["spec"]["template"]["spec"]["containers"][1]["future"] == 2


@pytest.mark.parametrize("from_seen", [False, True])
def test_elements_that_look_alike_or_are_renamed_keep_their_own(future, from_seen):
    web, ref = future

    def mutate(obj):
        del obj.spec.template.spec.tolerations[0]
        obj.spec.template.spec.containers[1].name = "renamed"

    ref.update(mutate, seen=ref.get() if from_seen else None)
    pod = web.get()["spec"]["template"]["spec"]
    assert pod["tolerations"] == [{"operator": "Exists", "future": 2}]
    assert pod["containers"][1] == container("c2", future=2) | {"name": "renamed"}


def test_typed_seen_does_not_let_a_dict_ref_overwrite_what_its_model_lacks(future, fake):
    web, typed = future
    ref = ObjectRef.of(web.get(), fake.api_client())
    ref.update(lambda obj: obj.update(future=obj.get("future", 100) + 1), seen=typed.get())
    assert web.get()["future"] == 1
