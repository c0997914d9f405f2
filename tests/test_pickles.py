"""Public objects survive a pickle, as they must to cross between processes."""

import logging
import pickle

import pytest

import kconflict as k
from kconflict.kopf import requeue_on_conflict
from tests.support.errors import STALE, conflict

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


def copied(value):
    return pickle.loads(pickle.dumps(value))


def state(value):
    return (value.args, vars(value)) if isinstance(value, Exception) else value


@pytest.mark.parametrize("name", VALUES)
def test_value_is_the_same_afterwards(name):
    copy = copied(VALUES[name])
    assert (type(copy), state(copy)) == (getattr(k, name), state(VALUES[name]))


def test_filter_and_processor_keep_their_options_but_not_their_streaks(caplog, monkeypatch):
    options = {"level": "info", "escalation": k.Escalation(after=2, lasting=0)}
    processor = k.DowngradeConflicts(**options)
    processor(None, "error", {"event": STALE})
    assert copied(processor)(None, "error", {"event": STALE})["level"] == "info"

    logger = logging.getLogger("pickled")
    caplog.set_level(logging.INFO, "pickled")
    monkeypatch.setattr(logger, "filters", [copied(k.ConflictFilter(**options))])
    for _ in range(2):
        logger.error(STALE)
    assert [record.levelname for record in caplog.records] == ["INFO", "ERROR"]


@pytest.mark.parametrize(
    "function", [k.install, k.classify, k.is_conflict, k.retry_on_conflict, k.testing.fast_retries]
)
def test_function_is_found_again(function):
    assert copied(function) is function


def test_requeue_keeps_its_delay():
    @requeue_on_conflict
    def handler():
        raise conflict()

    with pytest.raises(Exception, match="modified") as raised:
        handler()
    assert copied(raised.value).delay == raised.value.delay


def test_every_public_class_names_its_public_module():
    classes = [getattr(k, name) for name in k.__all__ if isinstance(getattr(k, name), type)]
    assert {cls.__module__ for cls in classes} == {"kconflict"}
