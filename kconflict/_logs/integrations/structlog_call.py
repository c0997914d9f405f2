"""Find, on the stack, the structlog call that is being served.

A processor is handed an event that earlier processors have changed: the exception may be a
string by now, and the message renamed. A stdlib filter gets even less. The call itself still
has the bound logger and the arguments as the user gave them, so it can be judged whole and
repeated exactly.
"""

import logging
from collections.abc import Mapping
from contextvars import ContextVar
from types import FrameType
from typing import Any

import structlog

from kconflict import _stack
from kconflict._follow_up.report import Origin
from kconflict._logs.decide import Decision
from kconflict._logs.entry import LogEntry, event_entry
from kconflict._stack import Frame, Site

# The code of two private methods of structlog, to look for on the stack. If either is renamed, no
# call is found, and events are only relabelled.
_CALL, _RUNNING_PROCESSORS = (
    getattr(getattr(structlog.BoundLoggerBase, name, None), "__code__", None)
    for name in ("_proxy_to_logger", "_process_event")
)
_LIBRARIES = ("structlog", "kconflict._logs", "kconflict._follow_up", __package__)
_MAX_DEPTH = 12
_DECISION = "kconflict.decision"
# Where structlog starts to look for the caller's file and line.
_calling_frame: ContextVar[FrameType] = getattr(
    structlog.contextvars, "_ASYNC_CALLING_STACK", ContextVar("unused")
)


class StructlogCall:
    """One call of a structlog logger, with its arguments as the user gave them."""

    __slots__ = ("_bound", "_event", "_frame", "_keywords", "_method", "logger")

    def __init__(self, frame: Frame) -> None:
        arguments = frame.variables
        self._frame = frame
        self._bound = arguments["self"]
        self._method = arguments["method_name"]
        self._event = arguments["event"]
        self._keywords: dict[str, Any] = arguments["event_kw"]
        self.logger = self._bound._logger

    def entry(self, processed: Mapping[str, Any]) -> LogEntry:
        """Return the event as it was logged, plus whatever the processors so far have added."""
        given = {**self._bound._context, **self._keywords}
        if self._method == "exception":
            given.setdefault("exc_info", True)
        fields = {**processed, **given}
        if "exception" not in given and "exc_info" in given:
            fields.pop("exception", None)  # Only a rendering of exc_info.
        if isinstance(self._event, str) and (":" in self._event or "(" in self._event):
            # The native logger has formatted its % arguments into the text by now.
            caller = self._frame.caller
            if caller is not None and caller.package == "structlog":
                fields.setdefault("args", caller.variables.get("args"))
        return event_entry(self.logger, self._event, fields)

    def origin(self) -> Origin:
        """Return where a report would go: the same logger, without its possibly large context."""
        context = self._bound._context
        return Origin(self._bound.try_unbind(*context), call_site(self._frame))

    @property
    def uses_configured_chain(self) -> bool:
        """Whether the logger has the processors of `structlog.configure`, and not its own."""
        return self._bound._processors is structlog.get_config()["processors"]

    # The call's own keyword dict lives exactly as long as the event, and is not logged again.
    # That makes it the place where the processor leaves its decision for the filter.
    @property
    def is_decided(self) -> bool:
        return _DECISION in self._keywords

    @property
    def decision(self) -> Decision | None:
        return self._keywords.get(_DECISION)

    def keep_decision(self, decision: Decision | None) -> None:
        self._keywords[_DECISION] = decision

    def is_enabled_for(self, level: int) -> bool:
        """Return False only if an event at `level` is certain to be dropped."""
        if isinstance(self.logger, logging.Logger):
            return self.logger.isEnabledFor(level)
        # Ask the class: a generic BoundLogger takes any other attribute for a log method.
        can_ask = hasattr(type(self._bound), "is_enabled_for")
        cannot_tell = not can_ask or isinstance(self._bound, structlog.stdlib.BoundLogger)
        return cannot_tell or self._bound.is_enabled_for(level)

    def repeat(self, method: str, extra: Mapping[str, object]) -> None:
        """Log the event again through `method`, such as "debug", with `extra` fields."""
        keywords = {**self._keywords, **extra}
        keywords.pop(_DECISION, None)
        # Without this, the repeated event would name this file as its source.
        token = _calling_frame.set(_calling_frame.get(self._frame.raw))
        try:
            getattr(self._bound, method)(self._event, **keywords)
        finally:
            _calling_frame.reset(token)


def find_call(*, in_processor: bool) -> StructlogCall | None:
    """Return the structlog call that the calling processor or filter is serving, if any.

    A processor runs inside structlog's `_process_event`, and a stdlib filter after it. A call that
    is in the other phase belongs to a different event.
    """
    frame, is_processing = _stack.running(_CALL, _MAX_DEPTH, marker=_RUNNING_PROCESSORS)
    return StructlogCall(frame) if frame and is_processing == in_processor else None


def call_site(frame: Frame) -> Site:
    """Return the user's line that led to `frame`, or that awaited an async log method."""
    return _stack.site_outside(_LIBRARIES, Frame(_calling_frame.get(frame.raw)))
