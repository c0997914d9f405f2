"""Pickles name only public modules, and those that a release has made still load."""

import base64
import logging
import pickle
import subprocess
import sys

import pytest

import kconflict as k
from tests.support.errors import STALE, conflict, rows

PICKLES = {
    (row["release"], row["name"]): base64.b64decode(row["base64"]) for row in rows("pickles")
}
VALUES = {
    "Outcome": k.Outcome.UPDATED,
    "WriteResult": k.WriteResult({"a": 1}, k.Outcome.CREATED, 2),
    "ConflictKind": k.ConflictKind.STALE,
    "Health": k.Health(True, "fine"),
    "ConflictInfo": k.classify(conflict()),
    "ReconcileOutcome": k.ReconcileOutcome(1.5),
    "Escalation": k.Escalation(after=2, lasting=0),
    "RetriesExhausted": k.RetriesExhausted("gave up", attempts=3, rivals=("a",)),
    "ObjectReplaced": k.ObjectReplaced("x"),
    "OutcomeUnknown": k.OutcomeUnknown("x"),
    "KConflictError": k.KConflictError("x"),
}


@pytest.fixture(params=["1.0.0", "1.1.0"])
def pickles(request):
    return {name: data for (release, name), data in PICKLES.items() if release == request.param}


def state(value):
    return (value.args, vars(value)) if isinstance(value, Exception) else value


@pytest.mark.parametrize("name", VALUES)
def test_released_pickle_loads_and_a_new_one_is_public(pickles, name):
    released, fresh = pickle.loads(pickles[name]), pickle.dumps(VALUES[name])
    assert isinstance(released, getattr(k, name))
    assert state(released) == state(pickle.loads(fresh)) == state(VALUES[name])
    assert b"kconflict._" not in fresh


def test_released_filter_and_processor_still_work(pickles, caplog, monkeypatch):
    old = [pickle.loads(pickles[name]) for name in ("ConflictFilter", "DowngradeConflicts")]
    conflict_filter, processor = pickle.loads(pickle.dumps(old))
    assert (type(conflict_filter), type(processor)) == (k.ConflictFilter, k.DowngradeConflicts)
    caplog.set_level(logging.INFO, "pickled")
    monkeypatch.setattr(logging.getLogger("pickled"), "filters", [conflict_filter])
    for _ in "ab":
        logging.getLogger("pickled").error(STALE)
    assert [record.levelname for record in caplog.records] == ["INFO", "ERROR"]
    assert processor(None, "error", {"event": STALE})["level"] == "info"


def test_released_pickle_of_install_loads(pickles):
    assert pickle.loads(pickles["install"]) is k.install


@pytest.mark.parametrize("name", ["classify", "is_conflict", "retry_on_conflict", "fast_retries"])
def test_released_pickle_of_a_function_loads(name):
    home = k.testing if name == "fast_retries" else k
    assert pickle.loads(PICKLES["1.1.0", name]) is getattr(home, name)


def test_released_pickle_of_a_requeue_loads():
    assert pickle.loads(PICKLES["1.1.0", "TemporaryError"]).delay <= 0.2


@pytest.mark.parametrize("key", [("1.0.0", "ConflictFilter"), ("1.1.0", "install")])
def test_released_pickle_loads_before_kconflict_is_imported(key):
    program = "import pickle, sys; print(pickle.load(sys.stdin.buffer).__module__)"
    done = subprocess.run([sys.executable, "-c", program], input=PICKLES[key], capture_output=True)
    assert done.stdout == b"kconflict\n"


def test_every_public_class_names_its_public_module():
    classes = [getattr(k, name) for name in k.__all__ if isinstance(getattr(k, name), type)]
    assert {cls.__module__ for cls in classes} == {"kconflict"}
