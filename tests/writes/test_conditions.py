import pytest

from kconflict import KConflictError, ObjectRef
from tests.support.helpers import api_client, eventually
from tests.support.objects import DEPLOYMENT, GIZMO, POD, WIDGET
from tests.support.rest import Rest

LONG_AGO = "2000-01-01T00:00:00Z"


def conditions(item):
    return {one["type"]: one for one in item.get()["status"]["conditions"]}


def test_every_client_keeps_a_rivals_condition(client, web, rest, relay):
    theirs = {"status": {"conditions": [{"type": "Other", "status": "True"}]}}
    ref = client.ref(web)
    relay.once("PATCH", lambda: rest.merge(f"{web.path}/status", theirs))
    results = [ref.set_condition("Ready", True, reason="Up") for _ in "ab"]
    assert [(r.outcome, r.attempts) for r in results] == [("updated", 2), ("unchanged", 1)]
    assert {name: one["status"] for name, one in conditions(web).items()} == {
        "Other": "True",
        "Ready": "True",
    }


@pytest.mark.parametrize("kind", [WIDGET, GIZMO, POD, DEPLOYMENT], ids=lambda kind: kind.kind)
def test_time_moves_only_with_the_status(thing, rest, dict_ref, relay, logged, kind):
    item = thing(kind).create()
    old = [{"type": name, "status": "False", "lastTransitionTime": LONG_AGO} for name in "AB"]
    rest.merge(item.path + ("" if kind is GIZMO else "/status"), {"status": {"conditions": old}})
    untouched, ref = conditions(item)["B"], dict_ref(item)

    assert (
        ref.set_condition("A", False, reason="Why", message="é", observed_generation=1).outcome
        == "updated"
    )
    assert [conditions(item)["A"][key] for key in ("lastTransitionTime", "reason", "message")] == [
        LONG_AGO,
        "Why",
        "é",
    ]
    assert ref.set_condition("A", None, reason="Why", observed_generation=1).outcome == "updated"
    now = conditions(item)["A"]
    assert (now["status"], now.get("message", "")) == ("Unknown", "")
    assert now["lastTransitionTime"] > LONG_AGO

    writes = len(relay.writes)
    assert ref.set_condition("A", None, reason="Why", observed_generation=1).outcome == "unchanged"
    assert (len(relay.writes), conditions(item)["B"], logged("WARNING")) == (writes, untouched, [])


@pytest.mark.parametrize("kind", [WIDGET, POD], ids=lambda kind: kind.kind)
def test_news_of_an_older_generation_changes_nothing(thing, dict_ref, kind):
    item = thing(kind).create()
    outcomes = [
        dict_ref(item)
        .set_condition("A", status, reason="R", observed_generation=generation)
        .outcome
        for status, generation in ((True, 2), (False, 1), (True, 3))
    ]
    assert outcomes == ["updated", "unchanged", "updated"]
    assert (conditions(item)["A"]["status"], conditions(item)["A"]["observedGeneration"]) == (
        "True",
        3,
    )


def test_rights_to_the_status_are_needed_only_where_there_is_a_subresource(thing, rest, plane):
    gizmo, widget = thing(GIZMO).create(), thing(WIDGET).create()
    rbac, name = "/apis/rbac.authorization.k8s.io/v1", {"metadata": {"name": gizmo.name}}
    rule = {
        "apiGroups": ["example.com"],
        "resources": ["gizmos", "widgets"],
        "verbs": ["get", "patch"],
    }
    rest.create(f"{rbac}/clusterroles", name | {"rules": [rule | {"resourceNames": [gizmo.name]}]})
    to = {
        "roleRef": {"kind": "ClusterRole", "name": gizmo.name},
        "subjects": [{"kind": "User", "name": "nobody"}],
    }
    rest.create(f"{rbac}/clusterrolebindings", name | to)
    eventually(lambda: Rest(plane.url, plane.token_nobody, plane.ca).exists(gizmo.path))
    nobody = api_client(plane.kubeconfig_nobody)
    assert ObjectRef.of(gizmo.get(), nobody).set_condition("A", True).outcome == "updated"
    with pytest.raises(Exception, match="widgets/status"):
        ObjectRef.of(widget.get(), nobody).set_condition("A", True)


def test_kind_without_a_status_and_bad_arguments(counter, ref_to):
    with pytest.raises(KConflictError, match="no status subresource"):
        ref_to(counter).set_condition("A", True)
    for status in ("False", 1):
        with pytest.raises(TypeError, match="True, False or None"):
            ref_to(counter).set_condition("A", status)
    with pytest.raises(TypeError, match="observed_generation"):
        ref_to(counter).set_condition("A", True, observed_generation="1")
