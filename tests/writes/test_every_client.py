"""The operations, over every client, on the real server."""

import pytest

from kconflict import KConflictError, ObjectReplaced, RetriesExhausted
from tests.support.clients import after, dig, put, raises_http, scale_up
from tests.support.objects import NODE

HOLD = "example.com/hold"


def set_status(obj):
    put(obj, "status", {"replicas": 3})


def test_update_reads_again_and_keeps_the_rivals_write(client, web, relay):
    ref = client.ref(web)
    result = ref.update(after(lambda: web.merge({"spec": {"replicas": 5}})))
    assert (result.outcome, result.attempts, dig(result.object, "spec.replicas")) == (
        "updated",
        2,
        6,
    )
    assert web.replicas == 6
    assert [method for method, _ in relay.writes] == ["PATCH", "PATCH"]


def test_mutate_and_result_have_the_read_calls_type(client, web):
    expected = type(client.call(client.read_call(web)))
    seen = []
    result = client.ref(web).update(seen.append)
    assert type(seen[0]) is type(result.object) is (dict if client.style == "dynamic" else expected)


def test_no_difference_no_write(client, web, relay):
    result = client.ref(web).update(lambda obj: obj)
    assert (result.outcome, result.attempts, relay.writes) == ("unchanged", 1, [])


def test_cluster_scoped_object(client, thing):
    item = thing(client.cluster_kind)
    ref = client.ref(item)
    created = ref.create_or_update(lambda obj: None, initial=item.kind.manifest(item.name))
    labelled = ref.update(lambda obj: put(obj, "metadata.labels", {"a/b": "c"}))
    assert (created.outcome, labelled.outcome) == ("created", "updated")
    assert item.metadata["labels"] == {"a/b": "c"}
    assert ref.delete().outcome == "deleted"


def test_update_status(client, web):
    result = client.ref(web).update_status(after(web.touch, set_status))
    assert (result.outcome, result.attempts) == ("updated", 2)
    assert web.get()["status"]["replicas"] == 3


def test_subresources_through_their_read_calls(client, web):
    if client.package in ("kr8s", "pykube"):
        pytest.skip("This client has no call that reads a subresource.")
    scale = client.ref(web, "scale")
    assert scale.update(after(lambda: web.merge({"spec": {"replicas": 5}}))).attempts == 2
    assert web.replicas == 6
    assert client.ref(web, "status").update(set_status).outcome == "updated"
    assert web.get()["status"]["replicas"] == 3
    with pytest.raises(TypeError, match="reads /scale"):
        scale.delete()


def test_edits_that_the_server_would_ignore_are_refused(client, web, relay):
    with pytest.raises(ValueError, match="update_status"):
        client.ref(web).update(set_status)
    with pytest.raises(ValueError, match=r"changed spec .* update\(\)"):
        client.ref(web).update_status(scale_up)
    assert not relay.writes


def test_create_or_update(client, thing):
    item = thing(client.kind)
    initial = item.kind.manifest(item.name)
    outcomes = [
        client.ref(item).create_or_update(scale_up, initial=initial).outcome for _ in range(2)
    ]
    assert (outcomes, item.replicas) == (["created", "updated"], 3)
    assert initial == item.kind.manifest(item.name)


def test_create_against_create(client, thing):
    item = thing(client.kind)
    rival = after(lambda: item.create(labels={"by": "rival"}))
    result = client.ref(item).create_or_update(rival, initial=item.kind.manifest(item.name))
    assert (result.outcome, result.attempts, item.replicas) == ("updated", 2, 2)
    assert item.metadata["labels"] == {"by": "rival"}


@pytest.mark.parametrize(("rival", "outcome"), [("delete", "created"), ("recreate", "updated")])
def test_create_or_update_starts_over(client, web, rival, outcome):
    initial = web.kind.manifest(web.name)
    result = client.ref(web).create_or_update(after(getattr(web, rival)), initial=initial)
    assert (result.outcome, web.replicas) == (outcome, 2)


def test_a_recreated_object_is_not_edited(client, web):
    uid, ref = web.metadata["uid"], client.ref(web)
    with pytest.raises(ObjectReplaced):
        ref.update(after(web.recreate))
    with pytest.raises(ObjectReplaced):
        ref.create_or_update(scale_up, initial=web.kind.manifest(web.name), uid=uid)
    assert ref.delete(uid=uid).outcome == ref.remove_finalizer(HOLD, uid=uid).outcome == "gone"
    assert web.replicas == 1


def test_delete_against_update(client, web):
    ref, uid = client.ref(web), web.metadata["uid"]
    with raises_http(404, client):
        ref.update_status(after(web.delete, set_status))
    with raises_http(404, client):
        ref.create_or_update(scale_up, initial=web.kind.manifest(web.name), uid=uid)
    with raises_http(404, client):
        ref.add_finalizer(HOLD)
    assert not web.exists()


def test_delete_decides_again_after_an_update(client, web):
    only_if = after(
        lambda: web.merge({"spec": {"replicas": 2}}), lambda o: dig(o, "spec.replicas") == 1
    )
    result = client.ref(web).delete(only_if=only_if)
    assert (result.outcome, result.attempts, web.exists()) == ("unchanged", 2, True)


def test_delete_spares_a_recreated_object(client, web, relay):
    relay.once("DELETE", web.recreate)
    result = client.ref(web).delete()
    assert (result.outcome, result.object, web.exists()) == ("gone", None, True)


def test_finalizer_from_adding_to_deletion(client, web, relay):
    ref = client.ref(web)
    relay.once("PATCH", lambda: web.merge({"metadata": {"finalizers": ["example.com/other"]}}))
    assert [ref.add_finalizer(HOLD).outcome for _ in range(2)] == ["updated", "unchanged"]
    assert web.metadata["finalizers"] == ["example.com/other", HOLD]
    assert [ref.delete().outcome for _ in range(2)] == ["deleting", "deleting"]
    with raises_http(422, client):
        ref.add_finalizer("example.com/late")
    assert [ref.remove_finalizer(HOLD).outcome for _ in range(2)] == ["updated", "unchanged"]
    assert [ref.remove_finalizer("example.com/other").outcome for _ in range(2)] == [
        "updated",
        "gone",
    ]
    assert ref.delete().outcome == "gone"


def test_path_lost_to_a_rival_is_a_conflict(client, web):
    web.merge({"metadata": {"annotations": {"a": "1"}}})

    def annotate(obj):
        put(obj, "metadata.annotations", {**(dig(obj, "metadata.annotations") or {}), "b": "2"})

    rival = after(lambda: web.merge({"metadata": {"annotations": None}}), annotate)
    assert client.ref(web).update(rival).attempts == 2
    assert web.metadata["annotations"] == {"b": "2"}


def test_invalid_edit_is_raised_at_once(client, web, relay):
    with raises_http(422, client):
        client.ref(web).update(lambda obj: put(obj, "spec.replicas", -1))
    assert len(relay.writes) == 1


def test_giving_up_names_the_object_and_the_rival(client, web):
    with pytest.raises(RetriesExhausted, match=f"{web.namespace}/{web.name}") as raised:
        client.ref(web).update(after(web.touch, times=3), attempts=3)
    assert (raised.value.attempts, raised.value.rivals) == (3, ("rival",))
    assert web.replicas == 1


def test_bad_mutate_writes_nothing(client, web, relay):
    ref = client.ref(web)

    def raising(obj):
        scale_up(obj)
        raise LookupError("mine")

    def unserialisable(obj):
        put(obj, "metadata.annotations", {})
        dig(obj, "metadata.annotations")["a"] = lambda: "hunter2"

    with pytest.raises(LookupError, match="mine"):
        ref.update(raising)
    with pytest.raises(KConflictError, match=r"metadata\.name.*renamed"):
        ref.update(lambda obj: put(obj, "metadata.name", "other"))
    with pytest.raises(TypeError, match="metadata is of type function"):
        ref.update(unserialisable)
    with pytest.raises(TypeError, match="returned a manifest"):
        ref.update(lambda obj: {"spec": {"replicas": 9}})
    assert not relay.writes


def test_mistyped_plural_is_never_taken_for_an_absent_object(client, thing):
    if not client.is_custom:
        pytest.skip("This client takes no plural from the user.")
    typo = thing(client.kind._replace(kind="Wodget", plural="wodgets"))
    with raises_http(404, client):
        client.ref(typo).delete()
    with raises_http(404, client):
        client.ref(typo).remove_finalizer(HOLD)


def test_missing_status_subresource_is_named(client, thing):
    if client.cluster_kind is NODE:
        pytest.skip("Built-in kinds with a status have the subresource.")
    gizmo = thing(client.cluster_kind).create()
    with pytest.raises(KConflictError, match="no status subresource"):
        client.ref(gizmo).update_status(set_status)
    assert client.ref(gizmo).update(set_status).outcome == "updated"
    assert gizmo.get()["status"] == {"replicas": 3}


def test_unknown_field_warning_is_logged(client, web, logged):
    if client.style == "typed" or (client.package == "lightkube" and not client.is_custom):
        pytest.skip("A typed model cannot hold an unknown field.")
    result = client.ref(web).update(lambda obj: put(obj, "spec.replcias", 2))
    assert result.outcome == "unchanged"
    [warning] = logged("WARNING")
    assert "spec.replcias" in warning
