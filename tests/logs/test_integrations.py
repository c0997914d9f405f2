"""What is particular to structlog, or to the stdlib."""

import asyncio
import gc
import json
import logging
import subprocess
import sys
import textwrap

import pytest
import structlog
from hypothesis import given
from hypothesis import strategies as st
from structlog.processors import CallsiteParameter, CallsiteParameterAdder, add_log_level
from structlog.stdlib import ProcessorFormatter

import kconflict
from kconflict import ConflictFilter, DowngradeConflicts, Escalation
from tests.logs.conftest import SETUPS, Sink, native_chain
from tests.logs.test_verdict import Result
from tests.support.errors import STALE, caused, conflict, during


def levels(sink):
    return [record.levelname for record, _ in sink.records]


@pytest.mark.parametrize("setup", ["native", "native_last", "stdlib_json", "stdlib_formatter"])
@pytest.mark.parametrize(
    ("level", "expected"), [(logging.INFO, []), (logging.DEBUG, ["debug"] * 4)]
)
def test_async_methods_and_percent_arguments(setup, level, expected, app_logger, sink):
    app_logger.setLevel(level)
    _, read = SETUPS[setup](level, {}, app_logger, sink)
    log = structlog.get_logger("app")

    async def main():
        try:
            raise conflict()
        except Exception as error:
            await log.aexception("failed")
            await log.aerror("failed", exc_info=error)
            log.exception("failed")
            log.error("100%% failed: %s", error)
        await log.aerror("disk full")

    asyncio.run(main())
    assert [event["level"] for event in read()] == [*expected, "error"]


def test_repeated_event_keeps_its_context_and_call_site():
    site = CallsiteParameterAdder([CallsiteParameter.FUNC_NAME])

    def prefix(logger, method, event):
        return event | {"event": f"app: {event['event']}"}

    _, read = native_chain([add_log_level, prefix, DowngradeConflicts(), site], logging.DEBUG)
    structlog.get_logger().bind(widget="web").error("failed", error=STALE)
    [event] = read()
    assert (event["event"], event["widget"]) == ("app: failed", "web")
    assert event["func_name"] == "test_repeated_event_keeps_its_context_and_call_site"


def test_only_errors_are_candidates(app_logger, sink):
    kconflict.install()
    for level in (logging.WARNING, logging.CRITICAL):
        app_logger.log(level, STALE)
    assert levels(sink) == ["WARNING", "CRITICAL"]
    assert DowngradeConflicts()(None, "critical", {"event": STALE}) == {"event": STALE}


def test_called_directly_or_in_a_local_chain_it_sets_the_level():
    processor = DowngradeConflicts()
    structlog.configure(processors=[processor])
    assert processor(None, "error", {"event": STALE, "level": "error"})["level"] == "debug"
    local = structlog.wrap_logger(structlog.ReturnLogger(), processors=[add_log_level, processor])
    assert local.error(STALE)[1]["level"] == "debug"


def test_foreign_pre_chain_sets_the_level_and_counts_a_record_once(app_logger, sink):
    processor = DowngradeConflicts(escalation=Escalation(after=2, lasting=0))
    formatter = ProcessorFormatter(
        processor=structlog.processors.JSONRenderer(),
        foreign_pre_chain=[add_log_level, structlog.processors.format_exc_info, processor],
    )
    app_logger.addHandler(second := Sink())
    for handler in (sink, second):
        handler.setFormatter(formatter)
    app_logger.error("failed", exc_info=conflict())
    app_logger.error("failed: %s", conflict())
    for handler in (sink, second):
        assert [json.loads(text)["level"] for _, text in handler.records] == ["debug", "error"]


def test_filter_respects_what_the_processor_saw_before_it_was_rendered(app_logger, sink):
    kconflict.install()
    SETUPS["stdlib_json"](logging.DEBUG, {}, app_logger, sink)
    try:
        raise conflict()
    except Exception:
        structlog.get_logger("app").exception("failed", rollback=OSError("disk full"))
    assert levels(sink) == ["ERROR"]


def test_stdlib_arguments(app_logger, sink):
    app_logger.addFilter(ConflictFilter())
    app_logger.error("%s: %r", "web", conflict())
    app_logger.error("%(error)s", {"error": conflict()})
    app_logger.error(conflict())
    app_logger.error("%s: %s", "Could not save", conflict())
    assert levels(sink) == ["DEBUG"] * 4
    app_logger.error("%s and %s", conflict(), OSError())
    app_logger.error("%s and %s", "out of memory", conflict())
    app_logger.error("db: %s", "out of memory", exc_info=conflict())
    app_logger.error("%s", {"a": "timeout", "b": conflict()})
    app_logger.error("%s", [Result("a", Unprinted())], exc_info=conflict())
    app_logger.error([Unprinted(), conflict()])
    assert levels(sink)[4:] == ["ERROR"] * 6


class Unprinted(Exception):
    __repr__ = object.__repr__


def test_endless_extra_keeps_the_level(app_logger, sink):
    app_logger.addFilter(ConflictFilter())
    endless = []
    endless += [endless, endless]
    for value in (endless, range(10**12), [[0] * 5000] * 5000):
        app_logger.error("failed", exc_info=conflict(), extra={"value": value})
    for _ in range(60):
        endless = {"a": endless, "b": endless}  # 2 ** 60 paths, were it printed.
    app_logger.error("failed", exc_info=conflict(), extra={"error": endless})
    assert levels(sink) == ["ERROR"] * 4


def test_real_flask_report_stays_an_error(logged):
    flask = pytest.importorskip("flask")
    kconflict.install()
    app = flask.Flask("web")

    @app.put("/<path:path>")
    def write(path):
        raise conflict()

    assert app.test_client().put("/any/path@2").status_code == 500
    assert logged("ERROR") == ["Exception on /any/path@2 [PUT]"]


def test_install_registers_no_logger():
    kconflict.install()
    logging.Logger("made.for.one.request").error("failed")
    assert "made.for.one.request" not in logging.root.manager.loggerDict


def test_without_structlogs_private_method_events_are_relabelled():
    program = """
        import structlog
        del structlog.BoundLoggerBase._proxy_to_logger
        import kconflict
        from tests.support.errors import conflict
        processor = kconflict.DowngradeConflicts(retry_within=None)
        print(processor(None, "error", {"exc_info": conflict()})["level"])
    """
    assert subprocess.check_output([sys.executable, "-c", textwrap.dedent(program)]) == b"debug\n"


def test_native_percent_arguments_and_asyncios_context():
    _, read = native_chain([add_log_level, DowngradeConflicts()], logging.DEBUG)
    log = structlog.get_logger()
    log.error("failed: %r", conflict())
    log.error("%s while saving: %s", OSError("no space"), conflict())
    log.error("asyncio", message="Task exception was never retrieved", exception=conflict())
    assert [event["level"] for event in read()] == ["debug", "error", "error"]


def test_chain_with_many_paths_to_each_error_is_walked_once(app_logger, sink):
    app_logger.addFilter(ConflictFilter())
    error = None
    for _ in range(60):  # 2 ** 60 paths.
        error = during(caused(RuntimeError(), during(conflict(), error)), error)
    app_logger.error("failed: %s", error)
    assert levels(sink) == ["DEBUG"]


def test_unregistered_logger_and_escalation_as_a_mapping():
    logger = logging.Logger("own", logging.INFO)
    logger.addHandler(sink := Sink())
    logger.addFilter(ConflictFilter("info", escalation={"after": 2, "lasting": 0}))
    for _ in range(2):
        logger.error(STALE)
    assert levels(sink) == ["INFO", "ERROR"]


def test_install_is_idempotent_and_undone(app_logger, sink):
    factory = logging.getLogRecordFactory()
    undo = kconflict.install()
    kconflict.install(level="info")
    logging.getLogger("app.made.later").error(STALE)
    undo()
    logging.getLogger("app.made.later").error(STALE)
    assert logging.getLogRecordFactory() is factory
    kconflict.install()
    undo()  # That of an installation which is over.
    app_logger.error(STALE)
    assert levels(sink) == ["INFO", "ERROR", "DEBUG"]


def test_undo_keeps_a_factory_that_was_chained_on_later(app_logger, sink, monkeypatch):
    monkeypatch.setattr(logging, "_logRecordFactory", logging.getLogRecordFactory())
    undo = kconflict.install()
    ours = logging.getLogRecordFactory()
    logging.setLogRecordFactory(theirs := lambda *args, **kwargs: ours(*args, **kwargs))
    app_logger.error(STALE)
    undo()
    app_logger.error(STALE)
    assert (logging.getLogRecordFactory(), levels(sink)) == (theirs, ["DEBUG", "ERROR"])


def test_a_loggers_own_filter_wins_over_install(app_logger, sink):
    kconflict.install()
    app_logger.error(STALE)
    app_logger.addFilter(ConflictFilter(match_text=False))
    app_logger.error(STALE)
    assert levels(sink) == ["DEBUG", "ERROR"]


def test_task_that_nobody_awaited_stays_an_error(logged):
    kconflict.install()

    async def write():
        raise conflict()

    async def main():
        await asyncio.wait([asyncio.create_task(write())])

    asyncio.run(main())
    gc.collect()
    assert len(logged("ERROR")) == 1


def test_real_task_group_of_conflicts(app_logger, sink):
    kconflict.install()

    async def write():
        raise conflict()

    async def main():
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(write())
                await asyncio.Event().wait()
        except Exception:
            app_logger.exception("failed")

    asyncio.run(main())
    assert levels(sink) == ["DEBUG"]


def test_exception_hooks_stay_errors_whatever_they_say():
    program = """
        import logging, sys, threading, kconflict
        from kubernetes.client import ApiException
        kconflict.install()
        def write(): raise ApiException(409)
        sys.excepthook = lambda *info: logging.error("oops", exc_info=info)
        threading.excepthook = lambda info: logging.error("oops", exc_info=info[:3])
        thread = threading.Thread(target=write); thread.start(); thread.join()
        write()
    """
    run = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(program)], capture_output=True, text=True
    )
    assert run.stderr.count("ERROR:root:oops") == 2


class Hostile(Exception):
    def __str__(self):
        raise RuntimeError

    __repr__ = __bool__ = __iter__ = __str__

    def __eq__(self, other):
        raise RuntimeError

    __hash__ = Exception.__hash__


ODD = (
    st.sampled_from(
        [None, 1, b"\xff", STALE, "%d", (), (1, 2, 3), {}, [[]], object(), {"name": []}]
    )
    | st.builds(Hostile)
    | st.builds(conflict)
)
KEYS = st.sampled_from(
    ["event", "exc_info", "error", "k8s_ref", "namespace", "positional_args", "_record"]
)


@given(st.dictionaries(KEYS, ODD), ODD, ODD)
def test_no_input_makes_logging_raise(fields, message, arguments):
    assert DowngradeConflicts()(None, "error", event := dict(fields)) is event
    record = logging.makeLogRecord(
        {**fields, "name": "app", "levelno": 40, "msg": message, "args": arguments}
    )
    assert ConflictFilter().filter(record) or record.levelno == logging.DEBUG


@pytest.mark.parametrize("way_in", [DowngradeConflicts, ConflictFilter, kconflict.install])
@pytest.mark.parametrize(
    "option",
    [
        {"level": "error"},
        {"level": None},
        {"match_text": "no"},
        {"escalation": 10},
        {"retry_within": 0},
    ],
)
def test_bad_option_is_named(way_in, option):
    with pytest.raises((TypeError, ValueError), match=next(iter(option))):
        way_in(**option)
