"""A write that starts from an object in hand. tests/json_ has the typed models."""

import copy

import kopf
import lightkube
import pytest
from kubernetes import client as k8s

from kconflict import ObjectRef, ObjectReplaced
from tests.support.clients import after, dig, put, raises_http, scale_up
from tests.support.objects import CONFIG_MAP, DEPLOYMENT, GIZMO, SECRET, WIDGET, Kind, increment


def methods(relay):
    sent = [method for method, _ in relay.requests]
    relay.requests.clear()
    return sent


def test_uncontended_write_is_one_request(client, web, relay):
    ref = client.ref(web)
    result = ref.update(scale_up)
    for form in (
        lambda: result,
        web.get,
        lambda: kopf.Body(web.get()),
        lambda: client.model(web.get()),
    ):
        seen, before = form(), web.replicas
        methods(relay)
        written = ref.update(scale_up, seen=seen)
        assert (methods(relay), written.attempts, web.replicas) == (["PATCH"], 1, before + 1)
        assert type(written.object) is type(result.object)
        seen = seen.object if seen is result else seen
        assert dig(dict(seen) if isinstance(seen, kopf.Body) else seen, "spec.replicas") == before


def test_stale_seen_is_a_conflict_and_its_uid_is_pinned(client, web):
    ref, seen = client.ref(web), client.model(web.get())
    web.merge({"spec": {"replicas": 5}})
    assert (ref.update(scale_up, seen=seen).attempts, web.replicas) == (2, 6)
    web.recreate()
    for options in ({}, {"scope": "/spec"}):
        with pytest.raises(ObjectReplaced):
            ref.update(scale_up, seen=seen, **options)
    web.delete()
    with raises_http(404, client):
        ref.update(scale_up, seen=seen)
    assert ref.remove_finalizer("example.com/a", seen=seen).outcome == "gone"


def test_verdict_without_a_write_is_confirmed_by_a_read(thing, dict_ref, relay):
    widget = thing(WIDGET).create()
    ref, seen = dict_ref(widget), widget.get()

    def set_one(obj):
        return put(obj, "spec.replicas", 1)

    ref.get()
    methods(relay)
    assert (ref.update(set_one, seen=seen).outcome, methods(relay)) == ("unchanged", ["GET"])
    widget.merge(
        {"spec": {"replicas": 5, "free": {}}, "metadata": {"finalizers": ["example.com/a"]}}
    )
    for result in (
        ref.update(set_one, seen=seen),
        ref.update(lambda obj: obj["spec"]["free"].update(a=1), seen=seen),  # A KeyError on `seen`.
        ref.remove_finalizer("example.com/a", seen=seen),
    ):
        assert (result.outcome, result.attempts) == ("updated", 1)


def test_with_a_scope_it_may_be_stale_elsewhere(client, web, relay):
    ref = client.ref(web)
    seen = ref.get()
    web.touch()
    methods(relay)
    assert (
        ref.update(scale_up, seen=seen, scope="/spec/replicas", combine=True).outcome == "updated"
    )
    assert methods(relay) == ["PATCH"]
    assert (ref.update(scale_up, seen=seen, scope="/spec").attempts, web.replicas) == (2, 3)


def test_time_in_the_scope_of_a_model_costs_no_request(client, web, relay):
    ref = client.ref(web)
    seen = ref.set_condition("A", True)
    web.touch()
    methods(relay)
    ref.set_condition("B", True, seen=seen, scope="/status/conditions", attempts=1)
    assert methods(relay) == ["PATCH"]
    assert {one["type"] for one in web.get()["status"]["conditions"]} == {"A", "B"}


def test_seen_that_spells_a_value_otherwise_is_no_conflict(thing, dict_ref):
    ref = dict_ref(thing(DEPLOYMENT).create())
    seen = ref.set_condition("Ready", True).object
    [condition] = seen["status"]["conditions"]
    condition["lastTransitionTime"] = condition["lastTransitionTime"].replace("Z", "+00:00")
    result = ref.update_status(
        lambda obj: put(obj, "status.replicas", 2), seen=seen, scope="/status", attempts=1
    )
    assert result.outcome == "updated"


def test_the_other_edits_and_a_scale(thing, dict_ref, relay, api):
    widget = thing(WIDGET).create()
    ref = dict_ref(widget)
    seen = ref.get()
    methods(relay)
    seen = ref.add_finalizer("example.com/a", seen=seen)
    seen = ref.set_condition("Ready", True, seen=seen)
    seen = ref.update_status(lambda obj: obj["status"].update(a=1), seen=seen)
    ref.remove_finalizer("example.com/a", seen=seen)
    assert methods(relay) == ["PATCH"] * 4
    web = thing(DEPLOYMENT).create()
    scale = ObjectRef(k8s.AppsV1Api(api).read_namespaced_deployment_scale, web.name, web.namespace)
    assert (scale.update(scale_up, seen=scale.get()).attempts, web.replicas) == (1, 2)


def test_another_objects_seen_is_an_error(thing, counter, relayed, relay, api):
    ref, own = relayed(counter), counter.get()
    elsewhere = copy.deepcopy(own)
    elsewhere["metadata"]["namespace"] = "other"
    for seen, options in (
        (thing(CONFIG_MAP, "other").create().get(), {}),
        (thing(SECRET).create().get(), {}),
        (elsewhere, {}),
        (own, {"uid": "another"}),
        ({}, {}),
    ):
        with pytest.raises(ValueError, match="another object"):
            ref.update(increment, seen=seen, **options)
    with pytest.raises(TypeError, match="seen must be"):
        ref.update(increment, seen="web")
    assert not relay.requests

    widget = thing(WIDGET).create()
    read = k8s.CustomObjectsApi(api).get_namespaced_custom_object
    sibling = Kind(GIZMO.group, "Gizmo", "gizmos").manifest(widget.name, namespace=widget.namespace)
    with pytest.raises(ValueError, match="another object"):
        ObjectRef(read, "example.com", "v1", widget.namespace, "widgets", widget.name).update(
            scale_up, seen=sibling
        )


def test_seen_without_a_version_does_not_lift_the_guard(counter, relayed):
    rival = after(lambda: counter.merge({"data": {"count": "5"}}), increment)
    relayed(counter).update(rival, seen=CONFIG_MAP.manifest(counter.name))
    assert counter.get()["data"] == {"count": "6"}


def test_error_on_a_current_seen_is_not_tried_again(counter, relayed):
    errors = [TimeoutError()]  # As from an alarm, which would not come a second time.

    def mutate(obj):
        increment(obj)
        if errors:
            raise errors.pop()

    with pytest.raises(TimeoutError):
        relayed(counter).update(mutate, seen=counter.get())


def test_item_of_another_kinds_list_is_an_error(thing, counter, ref_to, api):
    thing(SECRET).create()
    [secret] = k8s.CoreV1Api(api).list_namespaced_secret(counter.namespace).items
    with pytest.raises(ValueError, match="another object"):
        ref_to(counter).update(increment, seen=secret)


@pytest.mark.parametrize("part", [lambda result: result, lambda result: result.object])
def test_result_of_a_dry_run_is_read_again(thing, relay, dict_ref, part):
    widget = thing(WIDGET).create()
    dry = lightkube.Client(lightkube.KubeConfig.from_file(relay.kubeconfig), dry_run=True)
    rehearsal = ObjectRef.of(widget.get(), dry).update(scale_up)
    assert (rehearsal.object["spec"]["replicas"], widget.replicas) == (2, 1)
    dict_ref(widget).update(scale_up, seen=part(rehearsal))
    assert widget.replicas == 2
