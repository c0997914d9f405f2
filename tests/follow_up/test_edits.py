"""A write makes up for a refused one only if it can be the same edit."""

import gc
import tracemalloc

import pytest
from kubernetes.client import ApiException, AppsV1Api, CustomObjectsApi

import kconflict
from tests.follow_up.conftest import OTHER_CODE, log
from tests.support.objects import DEPLOYMENT, GIZMO
from tests.support.private import edits


@pytest.fixture(autouse=True)
def _installed():
    kconflict.install()


def put(web, rival=lambda: None, **data):
    """Read, edit and replace. A `rival` comes in between."""
    item = web.thing.get()
    rival()
    item["data"] = item.get("data", {}) | data
    web.core.replace_namespaced_config_map(*web.where, item)


def patch(web, body):
    web.core.patch_namespaced_config_map(*web.where, body)


def update(web, **data):
    ref = kconflict.ObjectRef(web.core.read_namespaced_config_map, *web.where)
    ref.update(lambda item: setattr(item, "data", (item.data or {}) | data))


def handle(write, *args, then=lambda: None, **options):
    try:
        write(*args, **options)
    except ApiException:
        log.exception("failed")
        then()


@pytest.mark.parametrize("keys", [1, edits.MAX_KEYS + 1, 10_000])
@pytest.mark.parametrize(("next_key", "expected"), [("a", []), ("b", OTHER_CODE)])
def test_next_event_through_the_same_lines(web, reports, keys, next_key, expected):
    web.thing.merge({"data": {f"key-{n}": "old" for n in range(keys)}})

    def rival():
        web.thing.merge({"data": {"key-0": "changed", "theirs": "1", "too": "1"}})

    handle(put, web, rival, a="1")
    handle(put, web, **{next_key: "2"})
    assert reports() == expected


EDIT = {"data": {"a": "1"}}
BROKEN = {"metadata": {"annotations": {"state": "broken"}}}
WHILE_HANDLING = {
    "annotation": (lambda web: patch(web, BROKEN), OTHER_CODE),
    "empty patch": (lambda web: patch(web, {}), OTHER_CODE),
    "another value": (lambda web: patch(web, {"data": {"old": "broken"}}), OTHER_CODE),
    "the same value": (lambda web: patch(web, EDIT), []),
    "JSON patch": (lambda web: patch(web, [{"op": "add", "path": "/data/a", "value": "1"}]), []),
    "JSON patch of another key": (
        lambda web: patch(web, [{"op": "add", "path": "/data/b", "value": "1"}]),
        OTHER_CODE,
    ),
    "replace": (lambda web: put(web, a="2"), []),
    "ref": (lambda web: update(web, a="2"), []),
    "ref for another key": (lambda web: update(web, b="1"), OTHER_CODE),
    "ref with nothing to do": (lambda web: [web.thing.merge(EDIT), update(web)], []),
}


@pytest.mark.parametrize("case", WHILE_HANDLING)
def test_write_while_the_conflict_is_handled(web, reports, case):
    write, expected = WHILE_HANDLING[case]
    web.thing.merge({"data": {"old": "1"}})
    handle(put, web, web.thing.touch, a="1", then=lambda: write(web))
    assert reports() == expected


def test_one_events_fallback_does_not_make_up_for_anothers_value(web, reports):
    web.thing.merge({"data": {"a": "old", "b": "old"}})
    for key, then in (("a", lambda: None), ("b", lambda: patch(web, {"data": {"b": "new"}}))):
        handle(put, web, web.thing.touch, then=then, **{key: "new"})
    assert reports() == OTHER_CODE


@pytest.mark.parametrize("empty", [{}, [], False])
@pytest.mark.parametrize(("next_key", "expected"), [("a", []), ("b", OTHER_CODE)])
def test_empty_value_of_a_custom_resource_is_a_key(api, thing, reports, empty, next_key, expected):
    replace, web = CustomObjectsApi(api).replace_cluster_custom_object, thing(GIZMO).create()
    for key, value, rival in (("a", empty, web.touch), (next_key, {"n": 1}, lambda: None)):
        item = web.get()
        rival()
        item["spec"]["free"] = {key: value}
        handle(replace, GIZMO.group, "v1", "gizmos", web.name, item)
    assert reports() == expected


def test_annotation_in_a_finally_block(web, reports):
    def reconcile():
        try:
            put(web, web.thing.touch, a="1")
        finally:
            patch(web, BROKEN)

    handle(reconcile)
    assert reports() == OTHER_CODE


def test_removal_is_made_up_for_by_a_removal(web, reports):
    def remove_by_ref():
        ref = kconflict.ObjectRef(web.core.read_namespaced_config_map, *web.where)
        ref.update(lambda item: item.data.clear())

    refused = {"metadata": {"resourceVersion": "1"}, "data": {"a": None}}
    for then, expected in ((lambda: patch(web, BROKEN), OTHER_CODE), (remove_by_ref, [])):
        web.thing.merge({"data": {"a": "1"}})
        handle(patch, web, refused, then=then)
        assert reports() == expected


def test_no_write_makes_up_for_a_deletion(web, reports):
    stale = {"preconditions": {"resourceVersion": "1"}}
    handle(web.core.delete_namespaced_config_map, *web.where, body=stale, then=lambda: put(web))
    assert reports() == OTHER_CODE


def test_json_patch_may_find_its_element_at_another_index(web, reports):
    web.thing.merge({"metadata": {"finalizers": ["example.com/a", "example.com/b"]}})
    stale = [{"op": "replace", "path": "/metadata/resourceVersion", "value": "1"}]
    for index, guard in ((1, stale), (0, [])):
        handle(patch, web, [*guard, {"op": "remove", "path": f"/metadata/finalizers/{index}"}])
    assert reports() == []


def test_false_that_the_server_leaves_out_is_no_missing_key(api, thing, reports):
    apps, web = AppsV1Api(api), thing(DEPLOYMENT).create()
    ref = kconflict.ObjectRef(apps.read_namespaced_deployment, web.name, web.namespace)
    refused = {"metadata": {"resourceVersion": "1"}, "spec": {"paused": False}}

    def resume():
        ref.update(lambda item: setattr(item.spec, "paused", False))

    handle(apps.patch_namespaced_deployment, web.name, web.namespace, refused, then=resume)
    assert reports() == []


@pytest.mark.parametrize("part", ["spec", "status"])
def test_only_what_the_request_can_write_counts(api, thing, reports, part):
    apps, web = AppsV1Api(api), thing(DEPLOYMENT).create()
    where, is_status = (web.name, web.namespace), part == "status"
    replace = getattr(apps, "replace_namespaced_deployment" + "_status" * is_status)

    def set_in_the_other_part(value):
        if is_status:
            web.merge({"spec": {"minReadySeconds": value}})
        else:
            status = {"observedGeneration": value}
            apps.patch_namespaced_deployment_status(*where, {"status": status})

    set_in_the_other_part(1)
    for rival in (set_in_the_other_part, lambda _: None):
        item = web.get()
        rival(None)
        item[part]["replicas"] = 3
        handle(replace, *where, item)
    assert reports() == []


def test_status_counts_where_it_is_no_subresource(api, thing, reports):
    custom, web = CustomObjectsApi(api), thing(GIZMO).create()
    web.merge({"status": {"phase": "New"}})
    for key, rival in (("a", web.touch), ("b", lambda: None)):
        item = web.get()
        rival()
        item["status"][key] = "done"
        handle(custom.replace_cluster_custom_object, GIZMO.group, "v1", "gizmos", web.name, item)
    assert reports() == OTHER_CODE


@pytest.mark.parametrize(("keys", "length"), [(1, 900_000), (edits.MAX_KEYS - 9, 1), (9_000, 90)])
def test_a_conflict_holds_a_few_kilobytes_whatever_its_object(web, keys, length):
    def conflict(number):
        data = {f"{number}-{n}": "x" * length for n in range(keys)}
        body = {"metadata": {"name": "web", "resourceVersion": "1"}, "data": data}
        handle(web.core.replace_namespaced_config_map, *web.where, body)

    conflict(0)
    tracemalloc.start()
    for number in range(1, 4):
        conflict(number)
    gc.collect()
    ours = tracemalloc.Filter(True, f"{kconflict.__path__[0]}/*")
    held = sum(trace.size for trace in tracemalloc.take_snapshot().filter_traces([ours]).traces)
    everything, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 3 * 4_000
    assert everything < 200_000
