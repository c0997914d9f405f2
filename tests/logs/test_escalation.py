import gc
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from kubernetes.client import ApiException, CoreV1Api

from kconflict import DowngradeConflicts, Escalation, ObjectRef
from tests.support.errors import conflict
from tests.support.private import MAX_STREAKS, add_to_streak


@pytest.fixture
def log(configure, clock):
    return configure(escalation=Escalation(after=3, lasting=60, forget_after=90))


def report(log, clock, pauses, **fields):
    """The position of each record that stayed an error, with its count."""
    for pause in pauses:
        clock.sleep(pause)
        log.error("failed", exc_info=conflict(), **fields)
    events = log.read()
    return {n: e["conflict_count"] for n, e in enumerate(events, 1) if e["level"] == "error"}


def test_stuck_object_is_one_error_per_period(log, clock):
    assert report(log, clock, [20] * 10) == {4: 4, 7: 7, 10: 10}


def test_few_conflicts_over_a_long_time_do_not_escalate(log, clock):
    assert report(log, clock, [0, 80]) == {}


def test_burst_does_not_escalate(log, clock):
    assert report(log, clock, [0.1] * 100) == {}


def test_quiet_time_ends_the_streak(log, clock):
    assert report(log, clock, [0, 40, 91, 40, 40]) == {5: 3}


def test_objects_in_other_namespaces_have_their_own_streaks(log, clock):
    report(log, clock, [0, 30], namespace="a")
    assert report(log, clock, [30], namespace="b") == {}
    assert report(log, clock, [0], namespace="a") == {4: 3}


@pytest.mark.parametrize("fields", [{}, {"namespace": "default"}])
def test_successful_write_ends_the_streak(log, clock, fake, fields):
    report(log, clock, [0, 30], **fields)
    ref = ObjectRef(CoreV1Api(fake.api_client()).read_namespaced_config_map, "demo", "default")
    ref.create_or_update(lambda obj: None, initial={})
    assert report(log, clock, [30, 30, 30], **fields) == {5: 3}


def test_nameless_conflicts_are_keyed_by_call_site(clock):
    processor = DowngradeConflicts(escalation=Escalation(after=2, lasting=0))

    def event():
        return {"event": "failed", "level": "error", "exc_info": ApiException(409)}

    first = [processor(None, "error", event())["level"] for _ in range(2)]
    second = processor(None, "error", event())["level"]
    assert (first, second) == (["debug", "error"], "debug")


def test_no_count_is_lost_between_threads():
    escalation = Escalation(after=4000, lasting=0)
    with ThreadPoolExecutor(8) as pool:
        tallies = list(pool.map(lambda _: add_to_streak(escalation, "key"), range(4000)))
    assert sorted(tally.length for tally in tallies) == list(range(1, 4001))
    assert sum(tally.escalated for tally in tallies) == 1


def test_a_million_objects_fit_in_12_mb_and_a_busy_one_is_not_evicted():
    escalation = Escalation()
    for n in range(1_000_000):
        if n == 1_000_000 - 3 * MAX_STREAKS:  # Long enough to replace and resize all of the table.
            tracemalloc.start()
        add_to_streak(escalation, ("configmaps", "default", f"{n:0253}"))
        if n % 10_000 == 0:
            busy = add_to_streak(escalation, "busy")
    size, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert size < 12_000_000
    assert busy.length == 100


def test_no_exception_is_kept_alive():
    processor, error = DowngradeConflicts(), conflict()
    assert processor(None, "error", {"exc_info": error})["level"] == "debug"
    alive = weakref.ref(error)
    del error
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("option", [{"after": 0}, {"lasting": -1}, {"forget_after": "90"}])
def test_bad_option_is_named(option):
    with pytest.raises((TypeError, ValueError), match=next(iter(option))):
        Escalation(**option)
