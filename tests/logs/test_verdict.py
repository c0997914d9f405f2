"""The verdict table, at the sink, in every set-up."""

import collections
import dataclasses
import json
import logging
import sqlite3
import sys
import traceback
from unittest import mock

import aiohttp
import kopf
import pytest
import structlog
import tenacity
from kubernetes.client import V1ConfigMap

from kconflict import DowngradeConflicts, OutcomeUnknown, RetriesExhausted
from tests.support import private
from tests.support.errors import STALE, STATUSES, api_error, caused, conflict, during, rows


class GaveUp(Exception):
    pass


class SyncError(Exception):
    pass


@dataclasses.dataclass(slots=True)
class Result:
    name: str
    outcome: object


class Box:
    def __init__(self, **attributes):
        vars(self).update(attributes)


def inside(error, log_it):
    """A case that logs while `error` is being handled."""

    def case(log):
        try:
            raise error
        except BaseException as handled:
            log_it(log, handled)

    return case


def carrying(error, message="failed"):
    return lambda log: log(message, exc_info=error)


def saying(message="failed", **fields):
    return lambda log: log(message, **fields)


def beside(message="failed", **fields):
    return saying(message, exc_info=conflict(), **fields)


def quoting(template):
    """An f-string, logged while a conflict is being handled."""
    return inside(conflict(), lambda log, e: log(template.format(e=e, status=json.loads(e.body))))


def noted(error, note):
    error.add_note(note)
    return error


def group(*members):
    return ExceptionGroup("unhandled errors in a TaskGroup", list(members))


DISK_FULL = OSError("disk full")

HARMLESS = {
    "exc_info instance": carrying(conflict()),
    "exc_info True": inside(conflict(), lambda log, e: log("failed", exc_info=True)),
    "exc_info tuple": inside(conflict(), lambda log, e: log("failed", exc_info=sys.exc_info())),
    "exception in any field": saying(cause=conflict()),
    "quoted while active": inside(conflict(), lambda log, e: log(f"got {e} so requeueing")),
    "printed traceback": inside(
        conflict(), lambda log, e: log("x", exception=traceback.format_exc())
    ),
    "traceback in message": inside(conflict(), lambda log, e: log(f"x\n{traceback.format_exc()}")),
    "quoted wrapper": inside(
        caused(RuntimeError("sync"), conflict()), lambda log, e: log("x", err=str(e))
    ),
    "reason beside it": saying(exc_info=conflict(), error="Conflict"),
    "status in a field": saying(error=STATUSES["stale_put_core"]["body"]),
    **{
        f"text in {key}": saying(**{key: f"a: b: {STALE}"})
        for key in ("error", "err", "exception", "exc")
    },
    "client's text": saying(f"[default/demo] update failed: {conflict()}"),
    "repr of an error": saying(error=f"ApiError({STALE!r})"),
    "failure word in a key": saying(f"could not sync prod/dropped-frames: {STALE}"),
    "wrapped twice": carrying(caused(SyncError("a"), caused(RuntimeError("b"), conflict()))),
    "quoted with no cause": carrying(during(RuntimeError(f"failed: {conflict()}"), conflict())),
    "message with no cause": carrying(during(SyncError(STALE), conflict())),
    "group": carrying(group(conflict(), group(caused(Exception(), conflict())))),
    "list": saying(results=[conflict(), None, conflict()]),
    "dict of errors": saying(errors={"a": conflict(), "b": conflict()}),
    "context after the quote": inside(conflict(), lambda log, e: log(f"{e} while saving web")),
    "retry after the quote": inside(conflict(), lambda log, e: log(f"failed: {e}; will retry")),
    "attempts left": carrying(conflict(), "attempt 2/5 failed"),
    "list of texts": saying(error=[STALE, STALE]),
    "after AlreadyExists": carrying(during(conflict(), api_error("already_exists"))),
    "after NotFound": carrying(during(conflict(), api_error("not_found"))),
    "after another conflict": carrying(during(conflict(), conflict())),
    **{
        template: quoting(template)
        for template in (
            "Server answered {e.status}",
            "Could not save demo: {e.reason}",
            "Could not change pod shop: {e.reason} (status {e.status})",
            "Update failed: status={e.status}, reason={e.reason}, response body: {e.body}",
            "[{e.status}] {e.reason} error while saving",
            "Status: {e.status}\nReason: {e.reason}\nBody: {e.body}",
            "failed: {e.body}",
            "failed: {e.body!r}",
            "failed: {status}",
            "failed: {status[message]}",
            "namespace: prod, name: demo, error: {e}",
            "Could not scale to 3 replicas, retrying in 5 seconds: {e}",
            "ApiException: {e}",
            "failed: {e!r}",
        )
    },
    "code in a field": inside(conflict(), lambda log, e: log("failed", status=e.status)),
    "Status in any field": inside(conflict(), lambda log, e: log("x", body=json.loads(e.body))),
    "body in a field": inside(conflict(), lambda log, e: log("failed", error=e.body)),
    "results of conflicts": saying(results=[Result("a", conflict()), Result("b", None)]),
    "error with context": saying(result={"step": "save the status", "error": conflict()}),
    "object beside it": beside(body=V1ConfigMap(data={"a": "some text"})),
    "fields that go on": beside(will_retry=True, attempt=2, max_attempts=5, retry=0, failures=1),
    "flags that are off": beside(gave_up=False, dropped=0, final=False, all_namespaces=True),
    "a delay is no attempt": beside(retry_after=30, max_retries=5, dry_run=False, action="update"),
}

REAL = {
    **{name: carrying(api_error(name)) for name, row in STATUSES.items() if row["kind"] != "stale"},
    **{row["text"][:60]: saying(row["text"]) for row in rows("messages") if not row["harmless"]},
    "bug while handling": carrying(during(KeyError("bug"), conflict())),
    "bug that quotes it": carrying(during(KeyError(STALE), conflict())),
    "quotes another conflict": carrying(during(RuntimeError(STALE), conflict("other"))),
    "quotes it and gives up": carrying(during(RuntimeError(f"giving up: {STALE}"), conflict())),
    "quotes it and more": carrying(during(RuntimeError(f"{STALE}; no space"), conflict())),
    "while handling a real error": carrying(during(conflict(), OSError("disk full"))),
    "403 behind a NotFound": carrying(
        during(conflict(), during(api_error("not_found"), api_error("forbidden")))
    ),
    "403 from a conflict": carrying(caused(api_error("forbidden"), conflict())),
    "mixed group": carrying(group(conflict(), KeyError("bug"))),
    "mixed list": saying(errors=[conflict(), "disk full"]),
    "mixed dict": saying(failures={"a": conflict(), "b": OSError()}),
    "retries exhausted": carrying(caused(SyncError(), caused(RetriesExhausted(""), conflict()))),
    "outcome unknown": carrying(during(conflict(), OutcomeUnknown())),
    "tenacity": carrying(caused(tenacity.RetryError(None), conflict())),
    "kopf permanent": carrying(caused(kopf.PermanentError(), conflict())),
    "exit": carrying(caused(SystemExit(1), conflict())),
    "wrapper gave up": carrying(caused(RuntimeError("giving up on demo"), conflict())),
    "wrapper's class gave up": carrying(caused(GaveUp(), conflict())),
    **{
        message: carrying(conflict(), message)
        for message in (
            "Max retries exceeded",
            "reconcile_gave_up",
            "update failed after 5 attempts",
            "won't retry",
            "attempt 5/5 failed",
            "retries left: 0",
            "retry count exceeded",
            "failed, retry=False",
            "not requeueing",
            "moved to dead-letter queue",
            "Task exception was never retrieved",
            "Unhandled exception in worker",
            "Uncaught exception",
            "Exception in ASGI application",
            "Exception on /sync [POST]",
            "Internal Server Error: /sync",
        )
    },
    "real exception, conflict text": saying(STALE, exc_info=OSError("disk full")),
    "real field, conflict exception": saying(exc_info=conflict(), error="disk full"),
    "real exception in a field": saying(exc_info=conflict(), rollback=OSError()),
    "two fields": saying(error=STALE, err="disk full"),
    "text in another field": saying(note=STALE),
    "unrelated inside except": inside(conflict(), lambda log, e: log("disk full")),
    "text inside a real except": inside(OSError(), lambda log, e: log(STALE)),
    "failure after the quote": inside(conflict(), lambda log, e: log(f"{e}; cleanup failed")),
    "failure before the quote": inside(conflict(), lambda log, e: log(f"disk full\n{e}")),
    "joined by a semicolon": saying(f"disk full; sync: {STALE}"),
    "prefixed member of a list": saying(f"[disk full, sync: {STALE}]"),
    "other error quoted": saying(f"first {api_error('unauthorized')}", exc_info=conflict()),
    **{
        f"joined: {template}": inside(conflict(), lambda log, e, t=template: log(t.format(e)))
        for template in (
            "no space; {}",
            "no space, {}",
            "no space; sync: {}",
            "{}; db is down",
            "cluster: {} / cache: ENOSPC",
            "{}\nno space",
        )
    },
    "wrapper of several": carrying(caused(RuntimeError([KeyError(), conflict()]), conflict())),
    "wrapper's base gave up": carrying(caused(type("Save", (GaveUp,), {})(), conflict())),
    "note": carrying(noted(conflict(), "giving up")),
    "wrapped NotFound": carrying(
        during(conflict(), caused(RuntimeError("no secret"), api_error("not_found")))
    ),
    "another service's 409": carrying(
        during(conflict(), aiohttp.ClientResponseError(mock.Mock(), (), status=409))
    ),
    "real error named": inside(
        OSError("no space"), lambda log, e: log(f"hit {e} in undo", exc_info=conflict())
    ),
    "second error field": saying(error=STALE, rollback_error="no space"),
    "abandoned in a field": saying(exc_info=conflict(), reason="giving up"),
    **{
        f"real error in {name}": beside(results=results)
        for name, results in {
            "a dataclass": [Result("a", DISK_FULL)],
            "a deque": collections.deque([DISK_FULL]),
            "values": {"a": DISK_FULL}.values(),
            "an object": Box(steps=[Box(raised=DISK_FULL)]),
            "a deep list": [[[[[[DISK_FULL]]]]]],
            "a nested field": [{"error": "disk full"}],
            "nested bytes": [{"error": b"disk full"}],
            "a nested code": {"db": {"error": {"code": 28}}},
            "a nested message": {"db": {"errorMessage": "disk full"}},
            "a dict of results": {"a": "timeout", "b": conflict()},
            "the same attribute": [Result("a", "disk full"), Result("b", conflict())],
            "a failed result": [{"name": "db", "ok": False}],
            "a named tuple": collections.namedtuple("Step", "name error")("a", "disk full"),
            "texts of results": {"a": "timeout", "b": STALE},
            "a repr": repr(DISK_FULL),
            "a Status": STATUSES["unauthorized"]["body"],
            "a huge list": [0] * 100_000,
        }.items()
    },
    "held twice, and one of several": inside(
        conflict(), lambda log, e: log("2 writes failed", exc_info=e, error=e)
    ),
    "results as fields": saying(a="quota used up", b=conflict()),
    **{
        message: beside(message)
        for message in (
            f"db: {DISK_FULL!r}",
            f"db: {OSError(28, 'No space left on device')}",
            "db: KeyError: 'x'",
            "db: DiskFull('no space')",
            "3 writes failed",
            "Exception on /any/path [PUT]",
            "Exception on /users/a@b:c d [PATCH]",
        )
    },
    **{
        template: quoting(template)
        for template in (
            "db: out of memory, cluster: {e}",
            "db: timeout | cluster: {e.status}",
            "7 of 20 writes failed. Last error: {e}",
            "Failed to sync 3/8 objects: {status[message]}",
            "13 saved, 7 failed: {e}",
            "Some writes failed: {e}",
            "no space; {e.status}",
            "{e.reason}; db is down",
            "{e.status} and the backup broke",
            "{e.body} cleanup failed",
            "giving up: {e.status}",
            "Rollback after {e.status} failed: disk full",
            "{e} (+4 more)",
            "db answered 500 after {e.status}",
            "pod web-409 is down",
        )
    },
    **{
        f"{error!r} from it": carrying(caused(error, conflict()))
        for error in (
            OSError("disk full"),
            AssertionError(),
            KeyError("a"),
            type("Own", (TimeoutError,), {})(),
            sqlite3.OperationalError(),
            RuntimeError("7 of 20 writes failed"),
        )
    },
    **{
        str(fields): beside(**fields)
        for fields in (
            {"will_retry": False},
            {"retryable": False},
            {"can_retry": 0},
            {"attempt": 5.0, "max_attempts": 5},
            {"requeued": "no"},
            {"final": True},
            {"gave_up": True},
            {"attempt": 5, "max_attempts": 5},
            {"retries": "3", "retry_limit": 3},
            {"remaining_attempts": 0},
            {"attempt": "5/5"},
            {"outcome": "dropped"},
            {"failed": 7},
            {"failed": ["a", "b"]},
        )
    },
    "too little to tell": saying("failed: (409)\nReason: Conflict"),
    "keep_level": saying(exc_info=conflict(), keep_level=True),
    "over the size limit": saying("context: " * 8000 + STALE),
}


def test_harmless_is_absent_at_info(configure):
    log = configure(logging.INFO, escalation=None)
    for name, case in HARMLESS.items():
        case(log.error)
        assert log.read() == [], name


def test_harmless_is_there_once_at_debug(configure):
    log = configure(escalation=None)
    for count, (name, case) in enumerate(HARMLESS.items(), 1):
        case(log.error)
        assert log.levels() == ["debug"] * count, name
        event = log.read()[-1]
        assert (event["conflict_resource"], event["conflict_name"]) == ("configmaps", "demo"), name


@pytest.mark.parametrize("level", [logging.INFO, logging.DEBUG])
def test_real_failure_stays_an_error(configure, level):
    log = configure(level, escalation=None)
    for count, (name, case) in enumerate(REAL.items(), 1):
        case(log.error)
        assert log.levels() == ["error"] * count, name
        assert "conflict_name" not in log.read()[-1], name


@pytest.mark.parametrize("source", ["messages", "exception_texts"])
def test_captured_texts(configure, source):
    log = configure(escalation=None)
    expected = []
    for row in rows(source):
        log.error(row["text"])
        log.error("failed", error=row["text"])
        expected += ["debug" if row.get("harmless") or row.get("kind") == "stale" else "error"] * 2
    assert log.levels() == expected


def test_fields_are_kept_and_the_level_is_an_option(configure):
    log = configure(logging.INFO, level="warning")
    log.error("failed", exc_info=conflict(), widget="web")
    [event] = log.read()
    assert (event["level"], event["widget"]) == ("warning", "web")


def test_without_match_text_only_exceptions_count(configure):
    log = configure(match_text=False)
    log.error(STALE)
    log.error("failed", error=STALE)
    log.error("failed", exc_info=conflict(), error=STALE)
    assert log.levels() == ["error", "error", "debug"]


@pytest.mark.parametrize("shortcuts", [[], ["_lone_exception"], ["_body_of_lone_409"]])
def test_shortcuts_agree_with_the_general_rules(monkeypatch, shortcuts):
    """Both are off, but for the one that is named. The tests above have both on."""
    for module, name in (
        (private.harmless, "_lone_exception"),
        (private.chains, "_body_of_lone_409"),
    ):
        if name not in shortcuts:
            monkeypatch.setattr(module, name, lambda _: None)
    captured = structlog.testing.LogCapture()
    processor = DowngradeConflicts(escalation=None, retry_within=None)
    structlog.configure(processors=[structlog.processors.add_log_level, processor, captured])
    for level, cases in (("debug", HARMLESS), ("error", REAL)):
        for name, case in cases.items():
            case(structlog.get_logger().error)
            assert captured.entries.pop()["level"] == level, name
