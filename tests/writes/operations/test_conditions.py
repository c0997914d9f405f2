import uuid
from contextlib import suppress

import pytest
import urllib3
from kubernetes.client import CustomObjectsApi

from kconflict import KConflictError, ObjectRef
from tests.support import objects
from tests.support.helpers import api_client, eventually
from tests.support.objects import DEPLOYMENT, GIZMO, NODE, POD, WIDGET, Kind
from tests.support.private import discovery
from tests.support.rest import MERGE, Rest

LONG_AGO = "2000-01-01T00:00:00Z"
TEXT = {"type": "string"}


def conditions(item):
    return {one["type"]: one for one in item.get()["status"]["conditions"]}


def test_every_client_keeps_a_rivals_condition(client, web, rest, relay):
    theirs = {"status": {"conditions": [{"type": "Other", "status": "True"}]}}
    ref = client.ref(web)
    relay.once("PATCH", lambda: rest.merge(f"{web.path}/status", theirs))
    results = [ref.set_condition("Ready", True, reason="Up") for _ in range(2)]
    assert [(r.outcome, r.attempts) for r in results] == [("updated", 2), ("unchanged", 1)]
    assert {name: one["status"] for name, one in conditions(web).items()} == {
        "Other": "True",
        "Ready": "True",
    }


@pytest.mark.parametrize("kind", [WIDGET, GIZMO, POD, DEPLOYMENT, NODE], ids=lambda kind: kind.kind)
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


@pytest.mark.parametrize("combine", [False, True])
def test_kinds_that_drop_the_generation_are_learnt(thing, rest, dict_ref, relay, logged, combine):
    kind = Kind(f"g{uuid.uuid4().hex[:8]}.example.com", "Gadget", "gadgets")
    objects.install_crd(rest, objects.crd(kind))
    api = api_client(relay.kubeconfig)
    refs = [
        ObjectRef.of(rest.get(f"{objects.CRDS}/gadgets.{kind.group}"), api),
        dict_ref(thing(DEPLOYMENT).create()),
        dict_ref(thing(NODE).create()),
    ]
    for ref in refs:
        first = ref.set_condition("A", True, reason="R", observed_generation=1, combine=combine)
        writes = len(relay.writes)
        again = ref.set_condition("A", True, reason="R", observed_generation=2, combine=combine)
        assert (first.outcome, again.outcome, len(relay.writes)) == ("updated", "unchanged", writes)
    assert logged("WARNING") == []


def test_schema_that_prunes_the_generation_warns_once_and_may_gain_it(
    thing, rest, dict_ref, logged
):
    kind = Kind(f"g{uuid.uuid4().hex[:8]}.example.com", "Gadget", "gadgets")
    crd = objects.crd(kind)
    fields = dict.fromkeys(["type", "status", "reason", "message", "lastTransitionTime"], TEXT)
    one = {"type": "object", "properties": fields}
    status = {"type": "object", "properties": {"conditions": {"type": "array", "items": one}}}
    crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["status"] = status
    objects.install_crd(rest, crd)
    item = thing(kind).create()
    ref = dict_ref(item)
    outcomes = [
        ref.set_condition("A", on, observed_generation=1).outcome for on in (True, True, False)
    ]
    assert outcomes == ["updated", "unchanged", "updated"]
    [warning] = logged("WARNING")
    assert "observedGeneration" in warning

    fields["observedGeneration"] = {"type": "integer"}
    rest.merge(f"{objects.CRDS}/{crd['metadata']['name']}", crd)
    probe = {"status": {"conditions": [{"observedGeneration": 1}]}}

    def is_kept():
        with suppress(urllib3.exceptions.ProtocolError):
            answer = rest.send("PATCH", f"{item.path}/status?dryRun=All", probe, MERGE)
            return answer.code == 200 and answer.body["status"] == probe["status"]

    eventually(is_kept)
    for generation in (1, 2):
        assert ref.set_condition("A", True, observed_generation=generation).outcome == "updated"
        assert conditions(item)["A"]["observedGeneration"] == generation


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

    def report(obj):
        return obj.update(status={"ready": True})

    with pytest.raises(KConflictError, match=r"no status subresource.*with update\(\)"):
        ObjectRef.of(gizmo.get(), nobody).update_status(report)
    with pytest.raises(Exception, match="widgets/status"):
        ObjectRef.of(widget.get(), nobody).update_status(report)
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


@pytest.mark.parametrize(
    ("news", "stored"),
    [
        ({"status": False}, {"status": "False"}),
        ({"status": True, "observed_generation": 1}, {"observedGeneration": 1}),
    ],
)
def test_status_without_a_subresource_costs_no_more_and_may_gain_one(
    thing, rest, relay, dict_ref, news, stored
):
    kind = Kind(f"g{uuid.uuid4().hex[:8]}.example.com", "Gadget", "gadgets")
    crd = objects.crd(kind)
    subresources = crd["spec"]["versions"][0].pop("subresources")
    objects.install_crd(rest, crd)
    item = thing(kind).create()
    ref = dict_ref(item)
    seen = ref.get()
    relay.requests.clear()
    assert (ref.set_condition("A", True, seen=seen).outcome, len(relay.requests)) == ("updated", 1)

    crd["spec"]["versions"][0]["subresources"] = subresources
    rest.merge(f"{objects.CRDS}/{crd['metadata']['name']}", crd)

    def is_served():
        # While it takes in the new CRD, the server can hang up on a read of /status.
        with suppress(urllib3.exceptions.ProtocolError):
            return rest.exists(f"{item.path}/status")

    eventually(lambda: "/status" in str(rest.get(f"/apis/{kind.api_version}")) and is_served())
    assert ref.set_condition("A", **news).outcome == "updated"
    assert conditions(item)["A"].items() >= stored.items()


@pytest.mark.parametrize("kind", [WIDGET, GIZMO], ids=lambda kind: kind.kind)
@pytest.mark.parametrize("has_crd", [True, False])
def test_on_the_fake(fake, kind, has_crd):
    if has_crd:
        Rest(fake.url).create(objects.CRDS, objects.crd(kind))
    item = objects.Thing(Rest(fake.url), kind, "default", "a").create()
    assert ObjectRef.of(item.get(), fake.api_client()).set_condition("A", True).outcome == "updated"
    assert conditions(item)["A"]["status"] == "True"


def test_ref_from_a_read_call_finds_out_too(thing, api):
    gizmo = thing(GIZMO).create()
    discovery._cache.clear()
    read = CustomObjectsApi(api).get_cluster_custom_object
    ref = ObjectRef(read, "example.com", "v1", "gizmos", gizmo.name)
    assert ref.set_condition("A", True, attempts=1).outcome == "updated"
