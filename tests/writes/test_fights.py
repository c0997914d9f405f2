"""Two managers that keep overwriting one field."""

import pytest
from kubernetes.client import AppsV1Api

from kconflict import ObjectRef
from tests.support.objects import DEPLOYMENT, container, increment
from tests.support.private import fights

STRATEGIC = "application/strategic-merge-patch+json"


def set_mode(value):
    return lambda obj: obj.data.update(mode=value)


def test_fight_is_one_warning_per_period_and_costs_no_request(
    counter, relayed, relay, clock, caplog
):
    ref, warned_at = relayed(counter), []
    for round_ in range(1, 13):
        counter.merge({"data": {"mode": "their-value"}})
        ref.update(set_mode("our-value"))
        warned_at += [round_] * (len(caplog.records) - len(warned_at))
        clock.sleep(60)
    assert (warned_at, len(relay.requests)) == ([5, 10], 24)
    record = caplog.records[0]
    assert (record.levelname, record.field, record.rival) == ("WARNING", "/data/mode", "rival")
    assert counter.name in record.target
    assert "-value" not in caplog.text + repr(fights._fields)


@pytest.mark.parametrize("way", ["update", "apply"])
def test_fight_inside_a_list(thing, dict_ref, rest, caplog, way):
    web = thing(DEPLOYMENT).create()
    theirs = {"spec": {"template": {"spec": {"containers": [container("web", image="theirs")]}}}}
    manifest, ref = DEPLOYMENT.manifest(web.name), dict_ref(web)
    for n in range(5):
        own = {"image": "ours", "args": [str(n)]}  # The second is no fight, and hides none.
        rest.send("PATCH", f"{web.path}?fieldManager=rival", theirs, STRATEGIC)
        if way == "apply":
            ref.apply(manifest, field_manager="mine", force=True)
        else:
            ref.update(
                lambda obj, own=own: obj["spec"]["template"]["spec"]["containers"][0].update(own)
            )
    assert [(r.field, r.rival) for r in caplog.records] == [
        ("/spec/template/spec/containers/0/image", "rival")
    ]


@pytest.mark.parametrize(("theirs", "ours"), [(None, "on"), ("on", None)])
def test_fight_over_whether_a_field_is_there(counter, relayed, caplog, theirs, ours):
    for n in range(5):
        counter.merge({"data": {"mode": theirs, "theirs": str(n)}})
        relayed(counter).update(set_mode(ours))
    [record] = caplog.records
    assert (record.field, record.rival) == ("/data/mode", "rival" if theirs else "unknown")


def test_what_is_no_fight(counter, relayed, logged):
    ref = relayed(counter)
    for n in range(7):
        counter.merge({"data": {"count": str(10 * n), "theirs": str(n)}})
        ref.update(increment)
        for value in ("on", "off", None):
            ref.update(set_mode(value))
        ref.update(lambda obj: obj.data.update(steady="same"))
        ref.add_finalizer("example.com/a")
        ref.remove_finalizer("example.com/a")
    assert not logged("WARNING")


def test_own_toggle_through_apply_is_no_fight(counter, dict_ref, logged):
    for n in range(12):
        data = {"a": "1", "paused": "yes"} if n % 2 else {"a": "1"}
        assert dict_ref(counter).apply({"data": data}, field_manager="mine").outcome == "updated"
    assert not logged("WARNING")


def test_fight_over_a_zero_value_that_is_applied(thing, dict_ref, caplog):
    web, manifest = thing(DEPLOYMENT).create(), DEPLOYMENT.manifest("web")
    for _ in range(5):
        web.merge({"spec": {"paused": True}})
        spec = manifest["spec"] | {"paused": False}
        dict_ref(web).apply({"spec": spec}, field_manager="mine", force=True)
    assert [(r.field, r.rival) for r in caplog.records] == [("/spec/paused", "rival")]


def test_fight_through_scale(thing, api, caplog):
    web = thing(DEPLOYMENT).create()
    ref = ObjectRef(AppsV1Api(api).read_namespaced_deployment_scale, web.name, web.namespace)
    for _ in range(5):
        web.merge({"spec": {"replicas": 5}})
        ref.update(lambda scale: setattr(scale.spec, "replicas", 3))
    assert [(r.field, r.rival) for r in caplog.records] == [("/spec/replicas", "unknown")]


def test_table_is_bounded(counter, relayed, monkeypatch):
    monkeypatch.setattr(fights._fields, "limit", 10)
    fights._fields.clear()
    relayed(counter).update(lambda obj: obj.data.update({f"k{n}": "" for n in range(50)}))
    assert len(fights._fields) == 10
