"""`check_conflicts` on programs without a framework."""

import asyncio
import itertools
import subprocess
import sys
import threading
from contextlib import suppress

import pytest
from kubernetes import client

import kconflict
from tests.support.objects import CONFIG_MAP, CRDS, SECRET, WIDGET, crd, increment
from tests.support.private import conflict_check
from tests.testing.check import programs
from tests.testing.check.programs import MAP, MAPS, WEB, add_one, failure, named


@pytest.mark.parametrize(("faulty", "rival", "says"), named(programs.FAULTY))
def test_a_faulty_program_is_found_and_no_value_is_shown(server, api, faulty, rival, says):
    message = failure(server, lambda: faulty(api), rival=rival)
    assert [text for text in says if text not in message] == [], message
    assert programs.SECRET_VALUE not in message


@pytest.mark.parametrize(("sound", "rival", "writes"), named(programs.SOUND))
def test_a_sound_program_passes(server, api, sound, rival, writes):
    assert len(server.check_conflicts(lambda: sound(api), rival=rival)) == writes


def test_it_runs_three_times_and_once_for_each_trial_and_returns_each_write_once(server, api):
    def scenario():
        read = client.CoreV1Api().read_namespaced_config_map
        runs.append(
            kconflict.ObjectRef(read, "a", "default").update(increment).object.data["count"]
        )
        api.merge(f"{WEB}/status", {"status": {"ready": True}})
        api.put_data("child")

    runs = []
    checked = server.check_conflicts(scenario)
    assert checked == [("PATCH", MAP, 409), ("PATCH", f"{WEB}/status", 200), ("POST", MAPS, 201)]
    assert runs == ["1"] * 8  # A 503 ends one more before it counts.


def test_one_error_lists_each_faulty_write_with_a_call_that_repeats_it(server, api):
    def scenario():
        api.try_edit(MAP, programs.data(first="1"))
        api.edit(MAP, add_one)
        api.try_edit(MAP, programs.data(third="1"))

    message = failure(server, scenario)
    assert "2 of the 3 writes" in message
    calls = [line.partition(": ")[2] for line in message.splitlines() if "To repeat" in line]
    eval(f"server.{calls[1]}")
    scenario()
    assert api.get(MAP)["data"].keys() & {"first", "third"} == {"first"}


def test_the_call_that_repeats_a_lost_update_has_the_rival(fake, fake_api):
    def scenario():
        programs.replaces_without_a_version(fake_api)

    eval("fake." + failure(fake, scenario).rpartition("scenario: ")[2])
    assert "labels" in fake_api.merge(MAP, {})["metadata"]


def test_the_call_that_repeats_a_failed_test_of_the_labels_has_the_rival(fake, fake_api):
    def scenario():
        labels = fake_api.get(MAP)["metadata"]["labels"]
        test = {"op": "test", "path": "/metadata/labels", "value": labels}
        return fake_api.send("PATCH", MAP, [test, add], programs.JSON_PATCH).code

    add = {"op": "add", "path": "/data/new", "value": "1"}
    fake.load(CONFIG_MAP.manifest("a", labels={"app": "web"}))
    eval("fake." + failure(fake, scenario).rpartition("scenario: ")[2])
    assert scenario() == 422


def test_the_server_is_put_back_exactly_also_after_an_error(server, api):
    def everything():
        paths = (MAPS, programs.WIDGETS, programs.SERVICES, CRDS, "/api/v1/namespaces")
        found = [item for path in paths for item in api.get(path)["items"]]
        return [item | {"metadata": item["metadata"] | {"resourceVersion": ""}} for item in found]

    def scenario():
        assert everything() == before
        server.load(
            crd(WIDGET._replace(kind="Gadget", plural="gadgets")),
            {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "new"}},
            CONFIG_MAP.manifest("held", namespace="new", finalizers=["example.com/hold"]),
        )
        api.create(programs.SERVICES, {"metadata": {"name": "a"}, "spec": fixed_port})
        api.edit(f"{MAPS}/b", lambda item: item["metadata"].pop("finalizers"))
        api.merge(WEB, {"spec": {"replicas": 3}})
        api.delete(f"{CRDS}/widgets.example.com")
        api.delete("/api/v1/namespaces/new")
        if fails:
            raise KeyError("as it is")

    fixed_port = {"type": "NodePort", "ports": [{"port": 80, "nodePort": 30080}]}
    api.delete(f"{MAPS}/b")
    before, fails = everything(), False
    assert len(server.check_conflicts(scenario)) == 5
    fails = True
    with pytest.raises(KeyError, match="as it is"):
        server.check_conflicts(scenario)
    assert everything() == before


def test_a_deletion_is_undone_though_a_create_leaves_as_many_objects(server, api):
    def names():
        return {item["metadata"]["name"] for item in api.get(MAPS)["items"]}

    def scenario():
        assert names() == before
        api.delete(f"{MAPS}/a")
        api.create(MAPS, {"metadata": {"name": "in-its-place"}})

    before = names()
    assert len(server.check_conflicts(scenario)) == 2
    assert names() == before


@pytest.mark.parametrize("in_a_loop", [False, True])
def test_a_scenario_may_be_async(fake, fake_api, in_a_loop):
    async def scenario():
        await asyncio.to_thread(programs.swallows_the_conflict, fake_api)

    async def test():
        return failure(fake, lambda: scenario())

    assert "/data/new is missing" in (asyncio.run(test()) if in_a_loop else failure(fake, scenario))


STALE_WRITE = """
import json, sys, urllib.request
item = json.load(urllib.request.urlopen(sys.argv[1]))
headers = {"Content-Type": "application/json"}
put = urllib.request.Request(sys.argv[1], json.dumps(item).encode(), headers, method="PUT")
urllib.request.urlopen(put)
"""


def test_a_scenario_may_start_a_process(server, api):
    command = [sys.executable, "-c", STALE_WRITE, server.url + MAP]
    assert "raised CalledProcessError" in failure(
        server, lambda: subprocess.run(command, check=True)
    )


def test_a_retry_may_come_after_a_pause_that_looks_quiet(fake, fake_api):
    def scenario():
        if fake_api.try_edit(MAP, add_one) == 409:
            threading.Timer(0.3, fake_api.edit, [MAP, add_one]).start()
        fake.wait_until_quiet(0.01)

    assert len(fake.check_conflicts(scenario)) == 1


def test_ignore_leaves_out_a_field_and_nothing_else(fake, fake_api):
    def scenario():
        attempts = itertools.count(1)

        def note(widget):
            widget["metadata"]["annotations"] = {"a.io/attempts": str(attempt := next(attempts))}
            widget["spec"]["free"]["items"] = [{"name": "a", "attempts": attempt}]

        fake_api.edit(WEB, note)

    ignore = ["/metadata/annotations/a.io~1attempts", "/spec/free/items/*/attempts"]
    message = failure(fake, scenario, ignore=ignore[0])
    assert ("/spec/free/items/0/attempts" in message, "annotations" in message) == (True, False)
    assert len(fake.check_conflicts(scenario, ignore=iter(ignore))) == 1


def test_what_the_scenario_loads_over_the_rivals_edit_is_not_lost(fake, fake_api):
    def scenario():
        fake_api.edit(WEB, lambda widget: widget["spec"].update(replicas=2))
        fake.load(WIDGET.manifest("web") | {"spec": {"free": {"items": ["three"]}}})

    assert len(fake.check_conflicts(scenario, rival=programs.add_item)) == 1


def test_a_secret_that_keeps_its_loaded_string_data_is_found(server, api):
    def scenario():
        server.load(SECRET.manifest("db") | {"stringData": {"password": "placeholder"}})
        new = {"password": f"random-{next(runs)}"}
        api.try_edit(f"{programs.SECRETS}/db", lambda secret: secret.update(stringData=new))

    runs = itertools.count()
    assert '"default/db": /data/password is changed' in failure(server, scenario)


def test_no_write_is_a_failure(server, api):
    def scenario():
        server.load(CONFIG_MAP.manifest("a"))
        server.delete(CONFIG_MAP.manifest("a"))
        api.send("DELETE", f"{MAP}?dryRun=All")
        lease = "/apis/coordination.k8s.io/v1/namespaces/default/leases"
        api.create(lease, {"metadata": {"name": "a"}})
        api.merge(f"{lease}/a", {"spec": {"holderIdentity": "a"}})

    assert "No write was checked" in failure(server, scenario)


@pytest.mark.parametrize("runs_with_it", [1, 2])
def test_a_write_that_does_not_come_again_is_not_checked(fake, fake_api, runs_with_it, capsys):
    def fades():
        if next(runs) < runs_with_it:
            fake_api.edit(f"{MAPS}/b", add_one)

    runs = itertools.count()
    assert "none came again" in failure(fake, fades)
    runs = itertools.count()
    checked = fake.check_conflicts(lambda: (fades(), fake_api.edit(MAP, add_one)))
    assert checked == [("PUT", MAP, 409)]
    assert '"default/b", did not come again' in capsys.readouterr().err


def test_writes_that_never_go_through_are_a_failure(server, api):
    message = failure(server, lambda: api.send("PATCH", MAP, {}, "application/json"))
    assert "refused each one even without a rival, with 415" in message


def test_too_many_writes_are_refused_after_one_run(fake, fake_api):
    with pytest.raises(ValueError, match=r"201 writes.*Split"):
        fake.check_conflicts(lambda: [fake_api.merge(MAP, {}) for _ in range(201)])
    assert len(fake.requests) == 201


def test_progress_is_shown_only_when_it_is_slow(fake, fake_api, capsys, monkeypatch):
    for slow, lines in ((600, 0), (0, 5)):
        monkeypatch.setattr(conflict_check, "_SLOW", slow)
        fake.check_conflicts(lambda: programs.retries(fake_api))
        shown = capsys.readouterr().err.partition("check_conflicts: a single 503")[0]
        assert len(shown.splitlines()) == lines
    assert 'write 3 of 3, PUT configmaps "default/a"' in shown


def test_a_rivals_exception_is_raised_and_is_no_finding(fake, fake_api):
    with pytest.raises(KeyError, match="spec"):
        fake.check_conflicts(lambda: programs.retries(fake_api), rival=programs.add_item)
    assert fake_api.get(MAP)["data"]["count"] == "0"


def test_a_scenario_may_order_faults_and_earlier_ones_wait(fake, fake_api):
    def scenario(resource):
        fake.fail_next(500, resource=resource)
        with suppress(AssertionError):
            fake_api.edit(MAP, add_one)
        fake_api.edit(MAP, add_one)

    fake.fail_next(403)
    assert len(fake.check_conflicts(lambda: scenario("configmaps"))) == 1
    assert "unspent" in failure(fake, lambda: scenario("configmap"))
    assert fake_api.try_edit(MAP, add_one) == 403


@pytest.mark.parametrize(
    ("scenario", "options", "error", "message"),
    [
        (None, {}, TypeError, "scenario takes a function"),
        (lambda: (yield), {}, TypeError, "generator"),
        (print, {"rival": asyncio.sleep}, TypeError, "plain def"),
        (print, {"ignore": ["status.phase"]}, ValueError, "JSON pointers"),
        (print, {"ignore": [""]}, ValueError, "empty"),
        (print, {"ignore": None}, TypeError, "JSON pointers"),
    ],
)
def test_bad_arguments(fake, scenario, options, error, message):
    with pytest.raises(error, match=message):
        fake.check_conflicts(scenario, **options)


def test_a_scenario_cannot_start_another_check(fake):
    with pytest.raises(RuntimeError, match="running already"):
        fake.check_conflicts(lambda: fake.check_conflicts(print))
