"""The stdlib side: a filter for one logger."""

import logging
import sys
from typing import Any

from kconflict._logs.decide import Decision, Judge
from kconflict._logs.entry import Entry
from kconflict._logs.hosts.structlog_call import event_entry, find_call
from kconflict._streaks import DEFAULT_ESCALATION, Escalation


class ConflictFilter(logging.Filter):
    """Downgrade the harmless conflicts that one stdlib logger reports at ERROR.

    Add it to the logger that makes the records. A parent's filters never see them, and a
    handler's come too late. `install()` covers every logger.

    Args:
        level: `"debug"`, `"info"` or `"warning"`.
        match_text: Also recognise a conflict of which the record has only the text.
        escalation: When endless conflicts stay errors. None means never.

    Raises:
        TypeError, ValueError: A bad option. Filtering itself never raises.
    """

    def __init__(
        self,
        level: str | int = "debug",
        match_text: bool = True,
        escalation: Escalation | None = DEFAULT_ESCALATION,
    ) -> None:
        super().__init__()
        self._judge = Judge(level, match_text, escalation)

    def filter(self, record: logging.LogRecord) -> bool:
        """Downgrade `record` if it is harmless. False if its logger then no longer takes it."""
        if record.levelno != logging.ERROR:
            return True
        judge = self._judge
        try:
            decision = _decide(judge, record)
        except Exception:  # Logging must not raise, and in doubt a record keeps its level.
            return True
        if decision is None:
            return True
        vars(record).update(decision.fields)
        event = _wrapped_event(record)
        if event is not None:
            event.update(decision.fields)
        if not decision.downgrade:
            return True
        record.levelno, record.levelname = judge.level, logging.getLevelName(judge.level)
        if event is not None:
            vars(record)["_name"] = judge.level_name
            relabel(event, judge)
        if hasattr(record, "k8s_ref"):
            record.k8s_skip = True  # Or kopf posts the record as an Event.
        # The logger let the record in as an error, and does not look again.
        logger = sys._getframe(1).f_locals.get("self")  # It need not be registered by its name.
        if not isinstance(logger, logging.Logger):
            logger = logging.getLogger(record.name)
        return logger.isEnabledFor(judge.level)


def relabel(event: Any, judge: Judge) -> None:
    event["level"] = judge.level_name
    if "level_number" in event:
        event["level_number"] = judge.level


def record_entry(record: logging.LogRecord) -> Entry:
    if isinstance(record.msg, dict):
        return event_entry(record, record.msg.get("event"), {**vars(record), **record.msg})
    return Entry(record.name, record.getMessage(), vars(record))


def _wrapped_event(record: logging.LogRecord) -> dict[str, Any] | None:
    """The event that structlog's `wrap_for_formatter` put into the record."""
    return record.msg if isinstance(record.msg, dict) and hasattr(record, "_name") else None


def _decide(judge: Judge, record: logging.LogRecord) -> Decision | None:
    call = find_call(in_processor=False)
    if call is None or getattr(call.logger, "name", None) != record.name:
        return judge.decide(record_entry(record), lambda: (record.pathname, record.lineno))
    # structlog has rendered this record, perhaps into a string that hides its other errors.
    if not call.judged:
        call.settle(judge.decide(call.entry(_wrapped_event(record) or vars(record)), call.site))
    return call.decision
