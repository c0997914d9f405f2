"""The decorator and kopf's wordings, without an operator."""

import asyncio
import functools
import inspect
import logging
import subprocess
import sys
import types
import uuid

import kopf
import pytest
from kopf._core.actions import execution

import kconflict
from kconflict.kopf import requeue_on_conflict
from tests.support.errors import STALE, api_error, caused, conflict, during
from tests.support.private import table

objects_log = logging.getLogger("kopf.objects")


@pytest.fixture(autouse=True)
def registry():
    previous = kopf.get_default_registry()
    kopf.set_default_registry(registry := kopf.OperatorRegistry())
    yield registry
    kopf.set_default_registry(previous)


@pytest.fixture
def levels(caplog):
    caplog.set_level(logging.DEBUG)
    return lambda: [record.levelname for record in caplog.records]


def fail(error=None, patch=None, **_):
    if patch is not None:
        patch["status"] = {"done": True}
    if error:
        raise error
    return "done"


def run_like_kopf(handler, **kwargs):
    """The delay that kopf would wait."""
    try:
        handler(**kwargs)
    except kopf.TemporaryError as error:
        objects_log.error(f"Handler 'fail' failed temporarily: {error}")
        return error.delay
    return None


def test_delay_starts_short_grows_to_its_cap_and_resets():
    handler, uid = requeue_on_conflict(max_wait=3)(fail), uuid.uuid4()
    delays = [run_like_kopf(handler, error=conflict(), uid=uid) for _ in range(8)]
    assert 0 < delays[0] < delays[1] < delays[2] < 1 < delays[-1] <= 3
    assert run_like_kopf(handler, error=conflict(), uid=uuid.uuid4()) <= 0.2
    assert handler(uid=uid) == "done"
    assert run_like_kopf(handler, error=conflict(), uid=uid) <= 0.2


def test_slow_retries_escalate_by_installs_option_and_only_success_ends_the_streak(clock, levels):
    handler, uid = requeue_on_conflict(fail), uuid.uuid4()
    kconflict.install(escalation=kconflict.Escalation(after=3, lasting=60, forget_after=90))
    for error in (conflict(), conflict(), conflict(), None, conflict(), conflict()):
        clock.sleep(3600)
        run_like_kopf(handler, error=error, uid=uid)
    assert levels() == ["DEBUG", "DEBUG", "ERROR", "DEBUG", "DEBUG"]


@pytest.mark.parametrize(
    "error",
    [
        api_error("already_exists"),
        during(conflict(), OSError("disk full")),
        caused(kconflict.RetriesExhausted("x"), conflict()),
        caused(kopf.PermanentError(), conflict()),
        caused(kopf.TemporaryError(delay=30), conflict()),
    ],
)
def test_other_errors_pass_through(error):
    with pytest.raises(type(error)) as raised:
        requeue_on_conflict(fail)(error=error)
    assert raised.value is error


@pytest.mark.parametrize(
    ("message", "error", "level"),
    [
        (
            "Handler 'drop' failed temporarily: x",
            caused(kopf.TemporaryError("x"), conflict()),
            "DEBUG",
        ),
        (
            "Timer 't' failed temporarily: x",
            during(kopf.TemporaryError(STALE), conflict()),
            "DEBUG",
        ),
        ("Timer 't' failed temporarily: x", during(kopf.TemporaryError(STALE), OSError()), "ERROR"),
        ("Timer 't' failed temporarily: x", during(kopf.TemporaryError("x"), conflict()), "DEBUG"),
        ("Timer 't' failed temporarily: x", kopf.TemporaryError("409\nReason: Conflict"), "ERROR"),
        ("Indexer 'i' failed temporarily: x", caused(kopf.TemporaryError(), conflict()), "ERROR"),
        (
            "Handler 'h' failed temporarily but will time out after 5 seconds: x",
            conflict(),
            "ERROR",
        ),
        (f"Handler 'h' broke in a way that a later kopf invents: {STALE}", conflict(), "ERROR"),
    ],
)
def test_only_the_will_retry_wordings_are_downgraded(levels, message, error, level):
    kconflict.install()
    try:
        raise error
    except Exception:
        objects_log.error(message)
    assert levels() == [level]


def test_ids_are_kept_and_async_stays_async(registry):
    async def async_handler(**_):
        raise conflict()

    wrapped = requeue_on_conflict(functools.partial(async_handler))
    assert inspect.iscoroutinefunction(wrapped)
    with pytest.raises(kopf.TemporaryError):
        asyncio.run(wrapped())
    kopf.on.create("widgets")(requeue_on_conflict(fail))
    assert [handler.id for handler in registry._changing.get_all_handlers()] == ["fail"]


def test_wrapping_twice_gives_one_function_or_a_warning(logged):
    def handler(**_):
        pass

    wrapped = kopf.on.create("widgets")(requeue_on_conflict(handler))
    assert requeue_on_conflict(handler) is requeue_on_conflict(wrapped) is wrapped
    requeue_on_conflict(max_wait=1)(handler)
    assert "wrapped twice" in logged("WARNING")[0]


def test_decorator_above_the_registration_is_an_error():
    with pytest.raises(TypeError, match="below"):
        requeue_on_conflict(kopf.on.create("widgets")(lambda **_: None))


def test_async_wrapper_around_a_sync_handler_is_an_error():
    @functools.wraps(fail)
    async def async_around_sync(**_):
        pass

    with pytest.raises(TypeError, match="async def"):
        requeue_on_conflict(async_around_sync)()


def test_patch_filled_before_a_conflict_is_reported_once(logged):
    for _ in range(2):
        run_like_kopf(requeue_on_conflict(fail), error=conflict(), patch=kopf.Patch())
    [warning] = logged("WARNING")
    assert "`patch`" in warning


def test_import_without_kopf_names_the_extra():
    program = "import sys; sys.modules['kopf'] = None; import kconflict.kopf"
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "kconflict[kopf]" in run.stderr


def test_install_fails_clearly_without_its_seam_and_changes_nothing(monkeypatch):
    factory = logging.getLogRecordFactory()
    monkeypatch.delattr("kopf._core.actions.execution.invoke_handler")
    with pytest.raises(RuntimeError, match="requeue_on_conflict"):
        kconflict.kopf.install()
    assert logging.getLogRecordFactory() is factory


def test_a_fault_in_the_follow_up_does_not_fail_a_handler_that_has_succeeded(monkeypatch):
    async def invoke_handler(*, handler, cause):
        return "done"

    monkeypatch.setattr(execution, "invoke_handler", invoke_handler)
    monkeypatch.setattr(type(table), "succeeded", lambda *_: 1 / 0)
    undo = kconflict.install()
    assert execution.invoke_handler is not invoke_handler
    cause = types.SimpleNamespace(body=None)
    assert asyncio.run(execution.invoke_handler(handler=None, cause=cause)) == "done"
    undo()


@pytest.mark.parametrize("option", [{"max_wait": 0}, {"retry_within": "1"}, {"level": "error"}])
def test_install_names_a_bad_option(option):
    with pytest.raises((TypeError, ValueError), match=next(iter(option))):
        kconflict.kopf.install(**option)
