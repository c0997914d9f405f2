"""The follow-up and `kconflict.kopf.install()`, in a real `kopf run`."""

import re
from pathlib import Path

import pytest

from tests.kopf_run.test_real_run import kopf_run
from tests.support.errors import rows
from tests.support.objects import CONFIG_MAP, WIDGET

HERE = Path(__file__).parent
SITES = rows("log_sites")
IN_HANDLERS = [row["id"] for row in SITES if row["in_kopf_handler"]]


def loud(run):
    """Errors, and warnings about conflicts. kopf has warnings of its own as it stops."""
    return [e for e in run.events if e["severity"] == "error" or "conflict_name" in e]


def run_sites(mode, writer, plane, thing, namespace):
    """The ids of the sites that logged a warning or an error, by the end of the process."""
    for row in SITES:
        thing(CONFIG_MAP, row["id"]).create()
    for name in IN_HANDLERS:
        thing(WIDGET, name).create()
    environment = {"MODE": mode, "WRITER": writer, "NAMESPACE": namespace}
    with kopf_run(HERE / "sites.py", namespace, KUBECONFIG=plane.kubeconfig, **environment) as run:
        run.wait_for("plain sites done")
        run.wait_for("Creation is processed", len(IN_HANDLERS))
        run.terminate()
    pattern = r"\] (s\d\d)? *\S* *\[(WARNING|ERROR) *\] (?:\[[\w-]+/(s\d\d)\])?"
    found = re.findall(pattern, "\n".join(run.lines))
    return {(logger or handled, level) for logger, level, handled in found if logger or handled}


@pytest.mark.parametrize("mode", ["plain", "kopf"])
def test_sites_that_drop_the_write_are_loud_and_the_others_quiet(mode, plane, thing, namespace):
    dropped = {(row["id"], "ERROR") for row in SITES if not row["retried"]}
    # That one's message has nothing of the conflict in it.
    assert run_sites(mode, plane.kubeconfig, plane, thing, namespace) == {
        *dropped,
        ("s34", "ERROR"),
    }


def test_403_is_an_error_at_every_site(plane, thing, namespace):
    found = run_sites("kopf", plane.kubeconfig_nobody, plane, thing, namespace)
    assert found == {(row["id"], "ERROR") for row in SITES}


def start(plane, thing, namespace, decorator=""):
    names = "before sub registered decorated reraises swallows filtered healthy announced undone"
    for name in [*names.split(), "unwatched", "beats"]:
        thing(CONFIG_MAP, name).create()
    widget = thing(WIDGET).create()
    path = HERE / "follow_up.py"
    environment = {"KUBECONFIG": plane.kubeconfig, "DECORATOR": decorator}
    return widget, kopf_run(path, namespace, "--log-format=json", **environment)


def test_install_requeues_every_handler_and_reports_what_is_dropped(plane, thing, namespace):
    widget, run = start(plane, thing, namespace, decorator="yes")
    with run:
        for handler in ("before", "parent/sub", "parent/registered", "decorated", "reraises"):
            run.wait_for(f"'{handler}' succeeded")
        run.wait_for("'unwatched' succeeded")
        run.wait_for("the daemon is at rest")
        run.wait_for("Creation is processed")
        widget.merge({"spec": {"replicas": 2}})
        run.wait_for("Updating is processed")
        widget.merge({"spec": {"replicas": 3}})
        run.wait_for("announcing")
        run.terminate()
        reports = {event.get("conflict_name"): event for event in loud(run)}
        assert {name: report["severity"] for name, report in reports.items()} == {
            "swallows": "error",
            "filtered": "error",
            "beats": "warn",
        }
        assert {report["object"]["name"] for report in reports.values()} == {widget.name}
        assert {name: report["handler"] for name, report in reports.items()} == {
            "swallows": "swallows",
            "filtered": "filtered",
            "beats": "beats",
        }
        assert "a retry was announced" in reports["filtered"]["reason"]
        assert "follow_up.py:" in reports["swallows"]["logged_at"]


def test_undo_gives_kopf_its_own_ways_back(plane, thing, namespace):
    widget, run = start(plane, thing, namespace)
    with run:
        run.wait_for("Creation is processed")
        widget.merge({"spec": {"replicas": 4}})
        run.wait_for("will try again in 60 seconds")
        assert loud(run)[-1]["severity"] == "error"


@pytest.mark.parametrize(("later", "expected"), [("a", []), ("b", [("warn", "a")])])
def test_only_a_run_for_the_same_object_retries(later, expected, plane, thing, namespace):
    thing(CONFIG_MAP, "shared").create()
    first = thing(WIDGET, "a").create()
    flags = "--log-format=json"
    with kopf_run(HERE / "shared.py", namespace, flags, KUBECONFIG=plane.kubeconfig) as run:
        run.wait_for("Creation is processed")
        if later == "a":
            first.merge({"spec": {"replicas": 2}})
        else:
            thing(WIDGET, later).create()
        run.wait_for("is processed", 2)
        run.terminate()
        assert [(one["severity"], one["object"]["name"]) for one in loud(run)] == expected
