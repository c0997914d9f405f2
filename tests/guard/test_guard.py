import asyncio
import logging
import threading

import loguru
import pytest
import structlog

import kconflict
from kconflict import Escalation, ReconcileGuard, RetriesExhausted
from tests.support.errors import api_error, caused, conflict
from tests.support.helpers import eventually


@pytest.fixture
def guard(clock):
    with ReconcileGuard(600, escalation=Escalation(after=3, lasting=60)) as guard:
        yield guard


def reconcile(guard, error=None, key="default/web"):
    with guard.reconciling(key) as outcome:
        if error:
            raise error
    return outcome.requeue_after


def test_conflict_is_debug_with_a_short_delay(guard, logged):
    assert all(0 < reconcile(guard, conflict()) <= 1 for _ in range(20))
    assert logged("DEBUG")[0].startswith("Reconciler error key=default/web")
    assert not logged("ERROR")


@pytest.mark.parametrize(
    "error", [KeyError(), api_error("already_exists"), caused(RetriesExhausted("x"), conflict())]
)
def test_failure_is_an_error_with_backoff_for_its_key_until_a_success(guard, caplog, error):
    delays = [reconcile(guard, error) for _ in range(12)]
    assert delays[:8] == sorted(delays[:8])
    assert delays[0] <= 1 < 200 < delays[-1] <= 300
    assert reconcile(guard, error, "default/other") <= 1
    assert reconcile(guard) is None
    assert reconcile(guard, error) <= 1
    record = caplog.records[0]
    assert (record.levelname, record.key, record.exc_info[1]) == ("ERROR", "default/web", error)


def test_state_is_dropped_on_success(guard):
    for error in (conflict(), KeyError(), None):
        reconcile(guard, error)
    assert not guard._conflicts._table
    assert not guard._failures._table


def test_stuck_key_escalates_however_slowly_and_survives_the_filter(guard, clock, caplog, logged):
    kconflict.install()
    for error in (conflict(), conflict(), conflict(), None, conflict(), conflict()):
        clock.sleep(500)
        reconcile(guard, error)
    assert [record.levelname for record in caplog.records] == ["DEBUG"] * 2 + ["ERROR"] + [
        "DEBUG"
    ] * 2
    assert caplog.records[2].conflict_count == 3


def test_structlog_logger():
    with (
        structlog.testing.capture_logs() as events,
        ReconcileGuard(logger=structlog.get_logger()) as guard,
    ):
        reconcile(guard, conflict())
        reconcile(guard, KeyError())
    assert [(e["event"], e["log_level"], e["key"]) for e in events] == [
        ("Reconciler error", level, "default/web") for level in ("debug", "error")
    ]


@pytest.mark.parametrize("error", [KeyboardInterrupt, SystemExit, asyncio.CancelledError])
def test_interruptions_pass_through_and_leave_nothing_running(guard, clock, logged, error):
    with pytest.raises(error):
        reconcile(guard, error())
    clock.sleep(601)
    guard.heartbeat()
    assert guard.health().ok


def test_standby_and_idle_loop_are_healthy(guard, clock, logged):
    clock.sleep(10_000)
    assert guard.health().ok
    for _ in range(5):
        guard.heartbeat()
        clock.sleep(599)
        assert guard.health().ok
    assert not logged("ERROR")


def test_silence_is_one_error_for_each_stall(clock, logged):
    with ReconcileGuard(600) as guard:
        for _ in range(2):
            guard.heartbeat()
            assert guard.health().ok
            clock.sleep(600)
            assert "No reconcile or heartbeat" in guard.health().reason
            assert not guard.health()
    # After the block: the watchdog's thread may have seen a stall first, and still be logging it.
    assert len(logged("ERROR")) == 2


def test_hung_thread_is_logged_with_its_stack_though_nobody_polls(logged):
    release = threading.Event()

    def hang_in_here():
        with guard.reconciling("default/web"):
            release.wait()

    with ReconcileGuard(stall_after=0.5) as guard:
        thread = threading.Thread(target=hang_in_here)
        thread.start()
        # Other work goes on, and does not cover for it.

        def is_logged_in_spite_of_heartbeats():
            guard.heartbeat()
            return logged("ERROR")

        eventually(is_logged_in_spite_of_heartbeats)
        assert "default/web" in guard.health().reason
        release.set()
        thread.join()
    [error] = logged("ERROR")
    assert "in hang_in_here" in error
    assert logged("INFO") == ["Reconcile loop recovered"]


def test_hung_coroutine_shows_where_it_waits(logged):
    async def innermost():
        await asyncio.Event().wait()

    async def worker(guard):
        with guard.reconciling("default/web"):
            await innermost()

    async def main():
        with ReconcileGuard(stall_after=0.2) as guard:
            task = asyncio.create_task(worker(guard))
            await asyncio.to_thread(eventually, lambda: logged("ERROR"))
            task.cancel()

    asyncio.run(main())
    assert "in innermost" in logged("ERROR")[0]


def test_bad_input(guard):
    with pytest.raises(ValueError, match="stall_after"):
        ReconcileGuard(stall_after=0)
    with pytest.raises(TypeError, match="logger"):
        ReconcileGuard(logger="app")
    with pytest.raises(TypeError, match="not the object"):
        reconcile(guard, key={"kind": "Widget"})


def test_escalation_through_an_adapter_is_not_downgraded_again(caplog):
    kconflict.install()
    adapter = logging.LoggerAdapter(logging.getLogger("loop"), {"shard": 1})
    with ReconcileGuard(logger=adapter, escalation=Escalation(after=1, lasting=0)) as guard:
        reconcile(guard, conflict())
    [record] = caplog.records
    assert (record.levelname, record.shard, record.conflict_count) == ("ERROR", 1, 1)


def test_loguru_shows_the_key_and_the_exception():
    lines = []
    sink = loguru.logger.add(lines.append, level="INFO")
    with ReconcileGuard(logger=loguru.logger) as guard:
        reconcile(guard, conflict())
        reconcile(guard, OSError("disk full"), key="default/{web}")
    loguru.logger.remove(sink)
    [line] = lines
    assert "Reconciler error key=default/{web}" in line
    assert "OSError: disk full" in line
