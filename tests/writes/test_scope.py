"""A write that is guarded by values, in place of the resourceVersion."""

import json

import pytest

from kconflict import ObjectReplaced, RetriesExhausted
from tests.support import private
from tests.support.clients import after, dig, put, raises_http, scale_up
from tests.support.objects import WIDGET


def test_only_a_rival_inside_the_scope_is_a_conflict(client, web, rest):
    def outside():
        web.touch()
        rest.merge(f"{web.path}/status", {"status": {"replicas": 7}})

    ref = client.ref(web)
    result = ref.update(after(outside), scope="/spec")
    assert (result.outcome, result.attempts, dig(result.object, "status.replicas")) == (
        "updated",
        1,
        7,
    )
    result = ref.update(after(lambda: web.merge({"spec": {"replicas": 5}})), scope=["/spec"])
    assert (result.attempts, web.replicas, "rival" in web.metadata["labels"]) == (2, 6, True)
    with pytest.raises(ObjectReplaced):
        ref.update(after(lambda: web.recreate().merge({"spec": {"replicas": 6}})), scope="/spec")
    with raises_http(404, client):
        ref.update(after(web.delete), scope="/spec")


def test_every_client_spells_text_as_the_server_does(client, web):
    web.merge({"metadata": {"annotations": {"a": 'é 😀 <a> & \u2028 \n\t "\\ /'}}})
    scope = ("/spec/replicas", "/metadata/annotations")
    assert client.ref(web).update(after(web.touch), scope=scope).attempts == 1


def test_status_and_the_other_edits(thing, dict_ref, relay):
    widget = thing(WIDGET).create()
    ref = dict_ref(widget)
    relay.choose_fault = lambda method, path: widget.touch if method == "PATCH" else None
    results = [
        ref.update_status(lambda obj: obj.update(status={"phase": "A"}), scope="/status/phase"),
        ref.set_condition("Ready", True, scope="/status/conditions"),
        ref.add_finalizer("example.com/a", scope="/metadata/finalizers"),
    ]
    widget.delete()
    results.append(ref.remove_finalizer("example.com/a", scope="/metadata/finalizers"))
    assert [(result.outcome, result.attempts) for result in results] == [("updated", 1)] * 4
    assert not widget.exists()


@pytest.mark.parametrize(
    ("scope", "mutate"),
    [
        ("/spec", lambda obj: put(obj, "metadata.labels", {"a": "1"})),
        ("/spec/free", scale_up),
        ("/spec/rep", scale_up),
        ("/metadata/labels/a", lambda obj: put(obj, "metadata.labels", {"a": "1", "b": "2"})),
        ("/spec/free", lambda obj: obj.pop("spec")),
        ("/spec/replicas/a", scale_up),
    ],
)
def test_edit_outside_the_scope_writes_nothing(thing, dict_ref, relay, scope, mutate):
    with pytest.raises(ValueError, match="outside its scope"):
        dict_ref(thing(WIDGET).create()).update(mutate, scope=scope)
    assert not relay.writes


@pytest.mark.parametrize("scope", ["spec", "", "/", "/spec/", "/a~2", [], 5, [("spec",)], b"/spec"])
def test_bad_scope(counter, ref_to, scope):
    with pytest.raises((TypeError, ValueError), match="JSON pointer"):
        ref_to(counter).update(print, scope=scope)


@pytest.mark.parametrize("ours", [{"a/b": "1"}, None], ids=["add", "remove"])
def test_parent_that_comes_or_goes_with_the_edit_does_not_take_a_rivals_key(thing, dict_ref, ours):
    widget = thing(WIDGET).create(annotations=None if ours else {"a/b": "1"})

    def mutate(obj):
        others = {k: v for k, v in obj["metadata"].get("annotations", {}).items() if k != "a/b"}
        obj["metadata"]["annotations"] = others | (ours or {}) or None

    rival = after(lambda: widget.merge({"metadata": {"annotations": {"theirs": "1"}}}), mutate)
    assert dict_ref(widget).update(rival, scope="/metadata/annotations/a~1b").attempts == 2
    assert widget.metadata["annotations"] == {"theirs": "1", **(ours or {})}


def test_pointer_into_a_list_guards_the_whole_list(thing, dict_ref):
    widget = thing(WIDGET).create({"spec": {"free": {"items": [{"name": "a", "n": 0}]}}})
    shifted = {"spec": {"free": {"items": [{"name": "b", "n": 0}, {"name": "a", "n": 0}]}}}
    mutate = after(
        lambda: widget.merge(shifted), lambda obj: obj["spec"]["free"]["items"][0].update(n=1)
    )
    assert dict_ref(widget).update(mutate, scope="/spec/free/items/0/n").attempts == 2


@pytest.mark.parametrize(
    "value",
    [1e-07, 1e21, [1, None], [[{"a": [None]}]], "\x08\x7f", "<" * 200_000],
    ids=lambda value: repr(value)[:20],
)
def test_value_that_the_server_cannot_compare_falls_back_to_the_version(
    thing, dict_ref, relay, value
):
    widget = thing(WIDGET).create({"spec": {"replicas": 1, "free": {"a": value}}})
    result = dict_ref(widget).update(after(widget.touch), scope="/spec")
    assert (result.attempts, widget.replicas) == (2, 2)
    assert {op["op"] for _, body in relay.sent for op in json.loads(body)} == {"replace"}


def test_test_that_fails_for_no_visible_reason_is_not_sent_again(
    thing, dict_ref, relay, monkeypatch
):
    monkeypatch.setattr(private.scope, "is_comparable", lambda value: True)
    widget = thing(WIDGET).create({"spec": {"replicas": 1, "free": {"a": 1e-07}}})
    result = dict_ref(widget).update(scale_up, scope="/spec", attempts=1)
    assert (result.outcome, widget.replicas, len(relay.writes)) == ("updated", 2, 2)


def test_edit_that_the_server_undoes_is_unchanged_though_the_version_moves(thing, dict_ref):
    widget = thing(WIDGET).create()
    result = dict_ref(widget).update(
        after(widget.touch, lambda obj: put(obj, "spec.typo", 1)), scope="/spec"
    )
    assert result.outcome == "unchanged"


def test_giving_up_names_the_object_and_the_rival(thing, dict_ref, caplog, logged):
    widget = thing(WIDGET).create()
    rival = after(lambda: widget.merge({"spec": {"replicas": widget.replicas + 1}}), times=2)
    with pytest.raises(RetriesExhausted, match="kept conflicting") as raised:
        dict_ref(widget).update(rival, scope="/spec", attempts=2)
    assert raised.value.rivals == ("rival",)
    assert [record.conflict_name for record in caplog.records] == [widget.name]


@pytest.mark.parametrize(
    "value", [0.5, -123456.789, {"a": None}, [{"a": None}], None, 2**62, {}, []]
)
def test_value_that_it_can_compare_does_not(thing, dict_ref, value):
    widget = thing(WIDGET).create({"spec": {"replicas": 1, "free": {"a": value}}})
    ref = dict_ref(widget)
    assert ref.update(after(widget.touch), scope="/spec").attempts == 1
    rival = after(
        lambda: widget.merge(
            {"spec": {"free": {"a": [{"a": 1}] if value == [{"a": None}] else {"a": 1}}}}
        )
    )
    assert ref.update(rival, scope="/spec").attempts == 2
