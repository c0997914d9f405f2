"""Pickles name only public modules, and those that a release has made still load."""

import json
import pickle

import pytest

import kconflict as k
from tests.support.process import ROOT

RELEASED = json.loads((ROOT / "tests" / "data" / "pickles-1.0.0.json").read_text())
VALUES = {
    "Outcome": k.Outcome.UPDATED,
    "WriteResult": k.WriteResult({"a": 1}, k.Outcome.CREATED, 2),
    "Health": k.Health(True, "fine"),
    "ConflictInfo": k.ConflictInfo(k.ConflictKind.STALE, "pods", "a", "m"),
    "ReconcileOutcome": k.ReconcileOutcome(1.5),
    "Escalation": k.Escalation(after=3),
    "RetriesExhausted": k.RetriesExhausted("gave up", attempts=3, rivals=("a",)),
    "ObjectReplaced": k.ObjectReplaced("x"),
    "OutcomeUnknown": k.OutcomeUnknown("x"),
    "KConflictError": k.KConflictError("x"),
}


def state(value):
    return (value.args, vars(value)) if isinstance(value, Exception) else value


@pytest.mark.parametrize("name", VALUES)
def test_released_pickle_loads_and_a_new_one_is_public(name):
    released, fresh = pickle.loads(bytes.fromhex(RELEASED[name])), pickle.dumps(VALUES[name])
    assert isinstance(released, getattr(k, name))
    assert state(released) == state(pickle.loads(fresh)) == state(VALUES[name])
    assert b"kconflict._" not in fresh


def test_every_public_class_names_its_public_module():
    classes = [getattr(k, name) for name in k.__all__ if isinstance(getattr(k, name), type)]
    assert {cls.__module__ for cls in classes} == {"kconflict"}
