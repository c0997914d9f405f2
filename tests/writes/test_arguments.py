"""What a ref accepts as its read call, and what it makes of a mutate."""

import asyncio
import copy
import dataclasses
import datetime
import functools
import sys
import weakref
from unittest import mock

import kr8s
import lightkube
import pytest
from kubernetes import client as k8s
from kubernetes.dynamic import DynamicClient, exceptions
from kubernetes_asyncio import client as k8s_asyncio
from lightkube.generic_resource import create_namespaced_resource
from lightkube.resources.core_v1 import ConfigMap

from kconflict import AsyncObjectRef, KConflictError, ObjectRef, retry_on_conflict
from tests.support.errors import api_error
from tests.support.helpers import api_client, write_kubeconfig
from tests.support.objects import CONFIG_MAP, WIDGET, Thing
from tests.support.rest import Rest


@pytest.fixture
def core(fake):
    return k8s.CoreV1Api(fake.api_client())


@pytest.fixture
def widget(fake):
    return Thing(Rest(fake.url), WIDGET, "default", "web").create()


@pytest.fixture
def ref(fake, widget):
    read = k8s.CustomObjectsApi(fake.api_client()).get_namespaced_custom_object
    return ObjectRef(read, "example.com", "v1", "default", "widgets", "web")


def test_partial_and_wrapped_read_calls_are_unwrapped(core):
    read = core.read_namespaced_config_map
    wrapped = functools.wraps(read)(lambda *args: read(*args))
    refs = [
        ObjectRef(functools.partial(read, "a"), namespace="default"),
        ObjectRef(functools.partial(wrapped, namespace="default"), "a"),
        ObjectRef(retry_on_conflict(read), "a", "default", _request_timeout=5),
    ]
    outcomes = [ref.create_or_update(lambda obj: None, initial={}).outcome for ref in refs]
    assert outcomes == ["created", "unchanged", "unchanged"]


def test_read_call_that_is_not_understood(core, fake):
    for call in (
        (lambda: core.read_namespaced_config_map("a", "default"),),
        (mock.MagicMock().read_namespaced_config_map, "a", "default"),
        (mock.create_autospec(core.read_namespaced_config_map), "a", "default"),
        (k8s.CoreV1Api(mock.MagicMock()).read_namespaced_config_map, "a", "default"),
        (core.list_namespaced_config_map, "default"),
        (core.get_api_resources,),
        (core.read_namespaced_pod_log, "a", "default"),
        (core.read_namespaced_config_map_with_http_info, "a", "default"),
        (core.read_namespaced_config_map, "a"),
        (core.read_namespaced_config_map, None, "default"),
        (functools.partial(core.read_namespaced_config_map, _preload_content=False), "a", "b"),
        (kr8s.objects.ConfigMap.get,),
        ({"kind": "ConfigMap"},),
    ):
        with pytest.raises(
            TypeError, match=r"(?s)dynamic_resource.*retry_on_conflict.*FakeApiServer"
        ):
            ObjectRef(*call)
    assert not fake.requests


@pytest.mark.parametrize(
    ("name", "namespace"), [("", "a"), ("a", ""), ("default/web", "a"), ("..", "a")]
)
def test_name_that_would_reach_another_path(core, name, namespace):
    with pytest.raises(ValueError, match="name"):
        ObjectRef(core.read_namespaced_config_map, name, namespace)


def test_sync_client_in_an_async_ref_and_the_reverse(core, fake):
    async def main():
        async with k8s_asyncio.ApiClient(k8s_asyncio.Configuration(host=fake.url)) as api:
            ObjectRef(k8s_asyncio.CoreV1Api(api).read_namespaced_config_map, "a", "default")

    with pytest.raises(TypeError, match="Use AsyncObjectRef"):
        asyncio.run(main())
    with pytest.raises(TypeError, match="Use ObjectRef"):
        AsyncObjectRef(core.read_namespaced_config_map, "a", "default")


def test_lightkube_clients_field_manager_and_dry_run_hold(plane, counter):
    config = lightkube.KubeConfig.from_file(plane.kubeconfig)

    def ref(**options):
        client = lightkube.Client(config, namespace=counter.namespace, **options)
        return ObjectRef(client.get, ConfigMap, counter.name)

    assert ref(dry_run=True).update(lambda obj: obj.data.clear()).outcome == "updated"
    assert (
        ref(dry_run=True).update(lambda obj: setattr(obj, "binaryData", {})).outcome == "unchanged"
    )
    assert ref(dry_run=True).apply({"data": {"a": "1"}}, field_manager="a").outcome == "updated"
    assert ref(dry_run=True).delete().outcome == "deleted"
    assert counter.get()["data"] == {"count": "0"}
    ref(field_manager="mine").add_finalizer("example.com/hold")
    assert "mine" in [entry["manager"] for entry in counter.metadata["managedFields"]]


def test_headers_of_the_read_call_hold_for_the_write(relay, counter, tmp_path):
    dynamic = DynamicClient(api_client(relay.kubeconfig), cache_file=str(tmp_path / "cache"))
    read = dynamic.resources.get(api_version="v1", kind="ConfigMap").get
    where = {"name": counter.name, "namespace": counter.namespace}
    admin = {"Impersonate-User": "other", "Impersonate-Group": "system:masters"}
    ObjectRef(read, **where, header_params=admin).add_finalizer("example.com/hold")
    ObjectRef(read, **where, header_params=admin).delete()
    assert [headers["Impersonate-User"] for headers, _ in relay.sent] == ["other"] * 2
    with pytest.raises(exceptions.ForbiddenError):
        ObjectRef(read, **where, header_params={"Impersonate-User": "nobody"}).delete()


def test_kr8s_objects_are_not_mistaken_for_awaitables(fake, tmp_path):
    api = kr8s.api(kubeconfig=write_kubeconfig(tmp_path / "kc", fake.url, "t"))
    ref = ObjectRef(kr8s.objects.ConfigMap.get, "a", api=api)
    create = retry_on_conflict(lambda: ref.create_or_update(lambda obj: obj, initial={}).object)
    assert create().name == "a"


def test_mutate_may_return_a_new_version(ref, widget):
    ref.update(lambda obj: {**obj, "spec": {"replicas": 7}})
    assert widget.replicas == 7


@pytest.mark.parametrize(
    "mutate",
    [
        lambda obj: obj["spec"].pop("missing", "text"),
        lambda obj: obj.setdefault("spec", {}),
        lambda obj: obj["metadata"],
        lambda obj: True,
        lambda obj: obj["spec"].pop("missing", {}),
        lambda obj: [],
        lambda obj: k8s.V1EnvVarSource(),
        lambda obj: (obj["spec"].pop("a", None), obj["spec"].pop("b", None)),
    ],
)
def test_other_return_values_are_ignored(ref, mutate):
    assert ref.update(mutate).outcome == "unchanged"


def test_returned_part_that_looks_like_a_manifest_is_ignored(ref):
    def mutate(obj):
        return obj["spec"].setdefault("template", {"metadata": {}, "spec": {}})

    assert [ref.update(mutate).outcome for _ in range(2)] == ["updated", "unchanged"]


def test_part_that_was_popped_is_ignored(ref, widget):
    widget.merge({"spec": {"template": {"metadata": {"name": "a"}, "spec": {}}, "list": [1, 2, 3]}})
    ref.update(lambda obj: obj["spec"].pop("template"))
    ref.update(lambda obj: obj["spec"].pop("list"))
    assert widget.get()["spec"] == {"replicas": 1}


def summarised(obj):
    obj["spec"]["replicas"] = 2
    return {"phase": "Ready"}


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize(
    "mutate",
    [
        summarised,
        lambda obj: {"replicas": 5},
        lambda obj: obj["spec"] | {"replicas": 5},
        lambda obj: obj["spec"].get("list", []) + [1],  # noqa: RUF005
        lambda obj: [obj["spec"].pop(key, None) for key in ("a", "b")],
        lambda obj: {"unserialisable": object()},
        lambda obj: k8s.V1EnvVar(name="a"),
    ],
)
def test_other_dict_list_or_model_is_refused_whatever_has_changed(ref, widget, mutate, replicas):
    widget.merge({"spec": {"replicas": replicas}})
    with pytest.raises(TypeError, match=r"would be lost.*return nothing"):
        ref.update(mutate)
    assert widget.replicas == replicas


def labelled_copy(obj):
    labels = dict(obj["metadata"].get("labels", {}))
    labels["a"] = "hunter2"
    return labels


def test_returning_an_older_copy_would_undo_a_rivals_write(ref, widget):
    cached = widget.get()
    widget.merge({"spec": {"replicas": 5}})
    with pytest.raises(KConflictError, match="older copy"):
        ref.update(lambda obj: cached)
    assert widget.replicas == 5


def test_clearing_the_version_does_not_lift_the_guard(ref, fake):
    fake.conflict_next(1)

    def mutate(obj):
        del obj["metadata"]["resourceVersion"]
        obj["spec"]["replicas"] += 1

    assert ref.update(mutate).attempts == 2


async def async_mutate(obj):
    obj["spec"]["replicas"] = 2


def generator_mutate(obj):
    yield


@pytest.mark.parametrize(
    ("mutate", "error", "says"),
    [
        (async_mutate, TypeError, "AsyncObjectRef"),
        (generator_mutate, TypeError, "generator"),
        (lambda obj: generator_mutate(obj), TypeError, "generator"),
        ({"spec": {}}, TypeError, "takes a function.*apply"),
        (lambda obj: obj["spec"] | {"hunter2": 9}, TypeError, "would be lost"),
        (lambda obj: {**obj["spec"], "replicas": 9}, TypeError, "would be lost"),
        (lambda obj: obj.get("data", {}) | {"a": "hunter2"}, TypeError, "would be lost"),
        (lambda obj: obj["spec"].update(a=1) or obj["spec"] | {"b": 2}, TypeError, "would be lost"),
        (lambda obj: obj["spec"].update(a=1) or {"spec": {"b": 2}}, TypeError, "manifest"),
        (lambda obj: [*obj["spec"].setdefault("list", [1]), 2], TypeError, "would be lost"),
        (lambda obj: obj.setdefault("data", {}) | {"a": "hunter2"}, TypeError, "would be lost"),
        (lambda obj: {k: v for k, v in obj["metadata"].items() if k != "uid"}, TypeError, "lost"),
        (labelled_copy, TypeError, "would be lost"),
        (lambda obj: WIDGET.manifest("web"), TypeError, "manifest"),
        (lambda obj: obj["spec"].update(hunter2={"hunter2"}), TypeError, "spec is of type set"),
        (lambda obj: obj["spec"].update(a=b"hunter2"), TypeError, "base64"),
        (lambda obj: obj["spec"].update({1: "hunter2"}), TypeError, "keys are strings"),
        (lambda obj: obj["spec"].update(a=float("nan")), ValueError, "NaN"),
        (lambda obj: obj["spec"].update(a=obj), ValueError, "contain itself"),
        (lambda obj: obj["metadata"].update(namespace="b"), ValueError, "metadata.namespace"),
        (lambda obj: obj.clear(), ValueError, "metadata.name"),
        (lambda obj: next(iter([])), StopIteration, None),
    ],
)
def test_bad_mutate_writes_nothing_and_shows_no_contents(ref, fake, mutate, error, says):
    fake.requests.clear()
    with pytest.raises(error, match=says) as raised:
        ref.update(mutate)
    assert "hunter2" not in str(raised.value)
    assert {request.method for request in fake.requests} <= {"GET"}


@pytest.mark.parametrize(
    "write",
    [
        lambda ref, part: ref.update(lambda obj: obj.update(spec=part)),
        lambda ref, part: ref.update(lambda obj: None, seen=ref.get() | {"spec": part}),
        lambda ref, part: ref.create_if_absent({"spec": part}),
        lambda ref, part: ref.create_or_update(lambda obj: None, initial={"spec": part}),
        lambda ref, part: ref.apply({"spec": part}, field_manager="test"),
    ],
    ids=["mutate", "seen", "create_if_absent", "initial", "apply"],
)
def test_object_that_contains_itself_is_refused_without_pythons_limit(ref, fake, write):
    class Loop(dict):
        visits = 0

        def items(self):
            self.visits += 1
            return [("again", self)]

    loop, limit = Loop(), sys.getrecursionlimit()
    fake.requests.clear()
    sys.setrecursionlimit(20_000)
    try:
        with pytest.raises(ValueError, match="contain itself"):
            write(ref, loop)
    finally:
        sys.setrecursionlimit(limit)
    assert loop.visits <= 200
    assert {request.method for request in fake.requests} <= {"GET"}


def test_finalizers_have_stack_left_while_an_object_that_contains_itself_is_refused(ref):
    made, finalized = [], []

    def finalizer(calls=100):
        return finalizer(calls - 1) if calls else finalized.append(True)

    class Loop(dict):
        def items(self):
            # As if a garbage collection had come at this depth.
            made.append(weakref.finalize(set(), finalizer))
            return [("again", self)]

    with pytest.raises(ValueError, match="contain itself"):
        ref.update(lambda obj: obj.update(spec=Loop()))
    assert len(finalized) == len(made) > 0


def test_models_and_times_can_go_into_a_custom_object(ref, widget):
    at = datetime.datetime(2030, 1, 1, tzinfo=datetime.UTC)
    ref.update(lambda obj: obj["spec"].update(at=at, pods=(k8s.V1EnvVar(name="a"),)))
    assert widget.get()["spec"] == {"replicas": 1, "at": at.isoformat(), "pods": [{"name": "a"}]}


def test_404_from_inside_the_users_code_is_not_absence(core):
    ref = ObjectRef(core.read_namespaced_config_map, "missing", "default")
    ref.create_or_update(lambda obj: None, initial={})

    def lookup(obj):
        raise api_error("not_found")

    with pytest.raises(k8s.ApiException):
        ref.delete(only_if=lookup)
    with pytest.raises(k8s.ApiException):
        ref.create_or_update(lookup, initial={})


def test_initial_may_be_a_model_or_an_object_read_before(core):
    ref = ObjectRef(core.read_namespaced_config_map, "a", "default")
    initial = k8s.V1ConfigMap(data={"a": "1"})
    untouched = copy.deepcopy(initial)
    first = ref.create_or_update(lambda obj: obj.data.update(b="2"), initial=initial)
    assert initial == untouched
    ref.delete()
    second = ref.create_or_update(lambda obj: None, initial=first.object)
    assert (second.outcome, second.object.data) == ("created", {"a": "1", "b": "2"})
    assert "data" not in repr(second)
    with pytest.raises(ValueError, match="another name"):
        ref.create_or_update(print, initial=CONFIG_MAP.manifest("b"))
    with pytest.raises(TypeError, match="initial must be a manifest"):
        ref.create_or_update(print, initial="kind: ConfigMap")


def test_errors_about_arguments_quote_no_values(core):
    with pytest.raises(TypeError) as wrong_call:
        ObjectRef(core.read_namespaced_secret, {"data": "hunter2"}, "default")
    ref = ObjectRef(core.read_namespaced_pod, "a", "default")
    with pytest.raises(KConflictError, match="containers") as wrong_initial:
        ref.create_or_update(print, initial={"spec": {"hostname": "hunter2"}})
    assert "hunter2" not in f"{wrong_call.value} {wrong_initial.value}"


def test_attribute_that_a_model_would_drop_is_an_error(core, fake, widget, tmp_path):
    ref = ObjectRef(core.read_namespaced_config_map, "a", "default")
    with pytest.raises((TypeError, ValueError), match="binaryData"):
        ref.create_or_update(lambda obj: setattr(obj, "binaryData", {}), initial={})
    config = lightkube.KubeConfig.from_file(write_kubeconfig(tmp_path / "kc", fake.url, "t"))
    generic = create_namespaced_resource("example.com", "v1", "Widget", "widgets")
    with pytest.raises(TypeError, match=r'obj\["spec"\]'):
        ObjectRef(lightkube.Client(config).get, generic, "web").update(
            lambda obj: setattr(obj, "spec", {})
        )


def test_time_without_a_zone_is_an_error(fake):
    ref = ObjectRef(k8s.CoordinationV1Api(fake.api_client()).read_namespaced_lease, "a", "default")
    with pytest.raises(ValueError, match="time zone"):
        ref.create_or_update(
            lambda obj: setattr(obj.spec, "renew_time", datetime.datetime.now()),
            initial={"spec": {}},
        )


def test_exception_that_is_a_frozen_dataclass_passes_through(ref):
    @dataclasses.dataclass(frozen=True)
    class Frozen(Exception):
        pass

    def mutate(obj):
        raise Frozen

    with pytest.raises(Frozen):
        retry_on_conflict(ref.update)(mutate)


@pytest.mark.parametrize("patch", [{"spec": {"replicas": 2}}, [{"op": "remove", "path": "/data"}]])
def test_fixed_patch_is_sent_to_the_clients_own_call(counter, ref_to, patch):
    with pytest.raises(TypeError, match=r"fixed patch cannot conflict.*client's own patch"):
        ref_to(counter).update(patch)


def test_finalizer_in_a_namespaces_spec_is_pointed_out(rest, api, namespace):
    ref = ObjectRef.of(rest.get(f"/api/v1/namespaces/{namespace}"), api)
    with pytest.raises(ValueError, match=r"spec\.finalizers.*replace_namespace_finalize"):
        ref.remove_finalizer("kubernetes")
    assert ref.remove_finalizer("example.com/absent").outcome == "unchanged"
