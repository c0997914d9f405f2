"""`DowngradeConflicts`, the processor for structlog."""

import logging
import threading
from typing import Any

import structlog
from structlog.typing import EventDict

from kconflict import _stack
from kconflict._follow_up.report import Origin
from kconflict._logs.decide import Decision, DowngradePolicy
from kconflict._logs.entry import event_entry, record_entry
from kconflict._logs.integrations.stdlib import record_origin, registered_logger, relabel
from kconflict._logs.integrations.structlog_call import StructlogCall, call_site, find_call
from kconflict._streaks import DEFAULT_ESCALATION, Escalation

_ERROR_METHODS = frozenset({"error", "exception", "err"})

# The last record from foreign_pre_chain, and its decision. Each handler runs that chain on its own
# copy of a record, and the conflict must be counted only once.
_last_formatted = threading.local()


class DowngradeConflicts:
    """A structlog processor that turns harmless conflicts from errors into debug events.

    Put it after `add_log_level` and before the renderer. In the configured chain it logs the
    event again at the lower level, so the processors before it run twice. Anywhere else it can
    only set `level`.

    Args:
        level: `"debug"`, `"info"` or `"warning"`.
        match_text: Also recognise a conflict of which the event has only the text.
        escalation: When endless conflicts stay errors. None leaves that to the follow-up.
        retry_within: Seconds after which a downgraded conflict with no retry is reported. None
            turns that off.

    Raises:
        TypeError, ValueError: A bad option. Processing itself never raises.
    """

    def __init__(
        self,
        level: str | int = "debug",
        match_text: bool = True,
        escalation: Escalation | None = DEFAULT_ESCALATION,
        retry_within: float | None = 120,
    ) -> None:
        self._policy = DowngradePolicy()
        self._policy.configure(level, match_text, escalation, retry_within)
        self._policy.watch()

    def __call__(self, logger: Any, method_name: str, event_dict: EventDict) -> EventDict:
        if method_name not in _ERROR_METHODS:
            return event_dict
        try:
            call = None if "_record" in event_dict else find_call(in_processor=True)
            if call is not None and call.logger is not logger:
                call = None
            decision = self._decide(call, logger, event_dict)
            if decision is None:
                return event_dict
            if call is None or not decision.downgrade or not call.uses_configured_chain:
                event_dict.update(decision.fields)
                if decision.downgrade:
                    relabel(event_dict, self._policy)
                return event_dict
            # structlog has chosen the level filter and the logger's method by now, so only a
            # new call can make this a real debug event.
            if call.is_enabled_for(self._policy.level):
                call.repeat(self._policy.level_name, decision.fields)
        except Exception:  # Logging must not raise, and in doubt an event keeps its level.
            return event_dict
        raise structlog.DropEvent

    def _decide(
        self, call: StructlogCall | None, logger: Any, event_dict: EventDict
    ) -> Decision | None:
        """Decide on an event, from the best source there is.

        That is the user's own call if it was found, else the stdlib record that
        `ProcessorFormatter` is rendering, else the event as it is.
        """
        if call is not None:
            if not call.is_decided:
                call.keep_decision(self._policy.decide(call.entry(event_dict), call.origin))
            return call.decision
        record = event_dict.get("_record")
        if isinstance(record, logging.LogRecord):
            return self._decide_formatted(record, event_dict)
        entry = event_entry(logger, event_dict.get("event"), event_dict)
        return self._policy.decide(entry, lambda: _origin(logger))

    def _decide_formatted(
        self, record: logging.LogRecord, event_dict: EventDict
    ) -> Decision | None:
        """Decide on a stdlib record in `foreign_pre_chain`, once for all of its handlers."""
        said = f"{record.msg} {event_dict.get('event')} {record.exc_info and record.exc_info[1]}"
        identity = (record.created, record.name, record.lineno, hash(said))
        if getattr(_last_formatted, "identity", None) != identity:
            entry = record_entry(record)
            fields = {**event_dict, **entry.fields}
            if record.exc_info:
                fields.pop("exception", None)  # Only a rendering of exc_info.
            elif "exc_info" in event_dict:
                fields["exc_info"] = event_dict["exc_info"]
            # The formatter has taken the record's % arguments, and put the text in the event.
            entry = entry._replace(message=event_dict.get("event", entry.message), fields=fields)
            source = registered_logger(record.name) or logging.root
            decision = self._policy.decide(entry, lambda: record_origin(record, source))
            vars(_last_formatted).update(identity=identity, decision=decision)
        return _last_formatted.decision  # type: ignore[no-any-return]


class _ConfiguredChain:
    """A logger that writes through structlog's configured chain.

    It takes less memory than structlog's own proxy, and thousands of entries may hold one.
    """

    __slots__ = ("_logger",)

    def __init__(self, logger: Any) -> None:
        self._logger = logger

    def __getattr__(self, method: str) -> Any:
        return getattr(structlog.wrap_logger(self._logger), method)


def _origin(logger: Any) -> Origin:
    """Return the origin of an event whose call was not found on the stack."""
    return Origin(_ConfiguredChain(logger), call_site(_stack.caller()))
