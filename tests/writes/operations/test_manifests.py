"""apply, create_if_absent, and the options of delete."""

import copy

import kopf
import pytest

import kconflict
from tests.support import private
from tests.support.clients import dig, raises_http
from tests.support.helpers import eventually
from tests.support.objects import CONFIG_MAP, DEPLOYMENT, POD, Kind, container

JOB = Kind("batch", "Job", "jobs")


def bare(item):
    """Without all that the ref fills in."""
    return {"spec": item.kind.manifest(item.name)["spec"]}


def test_apply_creates_updates_and_repeats(client, thing, logged):
    item = thing(client.kind)
    ref, manifest = client.ref(item), bare(item)
    outcomes = [ref.apply(manifest, field_manager="mine").outcome for _ in range(2)]
    assert manifest == bare(item)
    manifest["spec"]["replicas"] = 3
    result = ref.apply(manifest, field_manager="mine")
    assert [*outcomes, result.outcome] == ["created", "unchanged", "updated"]
    assert (item.replicas, dig(result.object, "spec.replicas"), logged("WARNING")) == (3, 3, [])
    assert [entry["manager"] for entry in item.metadata["managedFields"]] == ["mine"]


def test_another_owner_is_an_error_unless_forced(client, web, relay, logged):
    ref, manifest = client.ref(web), bare(web)
    web.merge({"spec": {"replicas": 5}})
    with raises_http(409, client) as raised:
        ref.apply(manifest, field_manager="mine")
    assert kconflict.classify(raised.value).kind == "field_manager"
    assert (len(relay.writes), web.replicas) == (1, 5)
    assert ref.apply(manifest, field_manager="mine", force=True).outcome == "updated"
    assert web.replicas == 1


def test_models_and_adopted_manifests(client, thing):
    owner = kopf.Body(thing(CONFIG_MAP).create().get())
    for name, write in (
        ("applied", lambda ref, body: ref.apply(body, field_manager="mine")),
        ("created", lambda ref, body: ref.create_if_absent(body)),
    ):
        item = thing(client.kind, name)
        manifest = item.kind.manifest(name)
        kopf.adopt(manifest, owner=owner)
        model = client.model(copy.deepcopy(manifest))
        assert [write(client.of(model), model).outcome for _ in range(2)] == [
            "created",
            "unchanged",
        ]
        assert item.metadata["ownerReferences"][0]["uid"] == owner.meta.uid
        assert dig(model, "metadata.uid") is None


def test_apply_keeps_a_rivals_sidecar_and_takes_an_object_read_before(thing, dict_ref, rest):
    web = thing(DEPLOYMENT)
    first = dict_ref(web).apply(bare(web), field_manager="mine").object
    sidecar = {"spec": {"template": {"spec": {"containers": [container("sidecar")]}}}}
    rest.send("PATCH", web.path, sidecar, "application/strategic-merge-patch+json")
    first["spec"]["replicas"] = 2
    assert dict_ref(web).apply(first, field_manager="mine").outcome == "updated"
    assert len(web.get()["spec"]["template"]["spec"]["containers"]) == 2


@pytest.mark.parametrize(
    ("rival", "outcome"), [("touch", "unchanged"), ("delete", "created"), ("recreate", "updated")]
)
def test_outcome_of_apply_is_true_beside_a_rival(thing, dict_ref, relay, rival, outcome):
    web = thing(DEPLOYMENT)
    dict_ref(web).apply(bare(web), field_manager="mine")
    relay.once("PATCH", getattr(web, rival))
    assert dict_ref(web).apply(bare(web), field_manager="mine").outcome == outcome


@pytest.mark.parametrize(
    ("first", "then"),
    [
        ({"nodeSelector": {"a": "1", "b": "2"}}, {"nodeSelector": {"a": "1"}}),
        ({"hostPID": True}, {"hostPID": False}),
        ({"dnsPolicy": "Default"}, {}),
    ],
)
def test_apply_that_only_takes_away_is_updated_after_a_conflict(
    thing, dict_ref, relay, monkeypatch, first, then
):
    # As when both applies fall into one second, which is all that their entries' times count.
    monkeypatch.setattr(private.apply.take_over, "applied_by", lambda *_: {})
    web, outcomes = thing(DEPLOYMENT), []
    for pod in (first, then, then):
        manifest = bare(web)
        manifest["spec"]["template"]["spec"] |= pod
        outcomes.append(dict_ref(web).apply(manifest, field_manager="mine").outcome)
        relay.once("PATCH", web.touch)
    assert outcomes == ["created", "updated", "unchanged"]


def test_apply_does_not_claim_a_rivals_create(thing, dict_ref, relay):
    web = thing(DEPLOYMENT)
    relay.once("PATCH", web.create)
    assert dict_ref(web).apply(bare(web), field_manager="mine").outcome == "updated"


def test_apply_that_does_not_fit_the_schema_is_the_clients_error(client, thing):
    item = thing(client.kind)
    with raises_http(500, client):
        client.ref(item).apply({"spec": {"replcias": 1}}, field_manager="mine")


def test_create_if_absent_leaves_what_exists(client, thing, relay):
    item = thing(client.kind)
    relay.once("POST", lambda: item.create(labels={"by": "rival"}))
    result = client.ref(item).create_if_absent(bare(item))
    assert (result.outcome, dict(dig(result.object, "metadata.labels"))) == (
        "unchanged",
        {"by": "rival"},
    )


def test_bad_arguments_write_nothing(counter, relayed, relay):
    ref = relayed(counter)
    for call, says in (
        (lambda: ref.apply({}, field_manager=""), "field_manager"),
        (lambda: ref.apply({}, field_manager="a", force="no"), "force"),
        (lambda: ref.apply("kind: ConfigMap", field_manager="a"), "must be a manifest"),
        (lambda: ref.apply({"metadata": {"name": "other"}}, field_manager="a"), "another name"),
        (lambda: ref.create_if_absent({"kind": "Secret"}), "another kind"),
        (lambda: ref.create_if_absent({"metadata": {"namespace": "b"}}), "another namespace"),
        (lambda: ref.delete(propagation_policy="background"), "Background"),
        (lambda: ref.delete(grace_period_seconds=-1), "grace_period_seconds"),
    ):
        with pytest.raises((TypeError, ValueError), match=says):
            call()
    assert not relay.writes


@pytest.mark.parametrize(
    ("policy", "finalizers"),
    [(None, ["orphan"]), ("Foreground", ["foregroundDeletion"]), ("Background", None)],
)
def test_propagation_policy(thing, dict_ref, policy, finalizers):
    pod = {"spec": {"restartPolicy": "Never", "containers": [container("a")]}}
    job = thing(JOB).create({"spec": {"template": pod}})
    outcome = dict_ref(job).delete(propagation_policy=policy).outcome
    assert outcome == ("deleting" if finalizers else "deleted")
    assert (job.metadata["finalizers"] if job.exists() else None) == finalizers


def test_grace_period(client, thing):
    pod = thing(POD).create({"spec": {"nodeName": "node", "containers": [container("a")]}})
    ref = client.of(pod.get())
    assert ref.delete(grace_period_seconds=7).outcome == "deleting"
    assert pod.metadata["deletionGracePeriodSeconds"] == 7
    assert (ref.delete(grace_period_seconds=0).outcome, pod.exists()) == ("deleted", False)


def test_apply_does_not_keep_losing_to_a_busy_rival(thing, dict_ref, relay):
    web = thing(DEPLOYMENT)
    ref, manifest = dict_ref(web), bare(web)
    ref.apply(manifest, field_manager="mine")
    relay.choose_fault = lambda method, path: web.touch if method == "PATCH" else None
    outcomes = []
    for spec in ({}, {"replicas": 2}, {"replicas": 3}, {"replicas": 3}, {"paused": True}, {}):
        changed = {"spec": manifest["spec"] | spec}
        outcomes.append(ref.apply(changed, field_manager="mine", attempts=2).outcome)
    assert outcomes == ["unchanged", "updated", "updated", "unchanged", "updated", "updated"]


@pytest.mark.parametrize(("rival", "outcome"), [("delete", "created"), ("recreate", "updated")])
def test_apply_without_a_version_still_sees_the_object_go(thing, dict_ref, relay, rival, outcome):
    web = thing(DEPLOYMENT).create()
    relay.once("PATCH", web.touch)
    relay.once("PATCH", getattr(web, rival))
    result = dict_ref(web).apply(bare(web), field_manager="mine")
    assert (result.outcome, result.attempts) == (outcome, 3)


@pytest.mark.parametrize(
    ("method", "write"),
    [
        ("POST", lambda ref: ref.create_if_absent({})),
        ("POST", lambda ref: ref.create_or_update(lambda _: None, initial={})),
        ("PATCH", lambda ref: ref.apply({}, field_manager="a")),
    ],
)
def test_rivals_create_of_the_same_object_fills_the_quota(
    thing, rest, namespace, dict_ref, relay, method, write
):
    quotas, hard = f"/api/v1/namespaces/{namespace}/resourcequotas", {"configmaps": "1"}
    rest.create(quotas, {"metadata": {"name": "one"}, "spec": {"hard": hard}})
    rest.merge(f"{quotas}/one/status", {"status": {"hard": hard, "used": {"configmaps": "0"}}})
    first, second = thing(CONFIG_MAP, "first"), thing(CONFIG_MAP, "second")
    probe = f"{second.collection}?dryRun=All", CONFIG_MAP.manifest("probe")

    def rival():
        eventually(lambda: rest.send("POST", *probe).code == 201)
        first.create()
        eventually(lambda: rest.send("POST", *probe).code == 403)

    relay.once(method, rival)
    result = write(dict_ref(first))
    assert (result.outcome, result.attempts) == ("unchanged", 2)
    with pytest.raises(Exception, match="exceeded quota"):
        write(dict_ref(second))
