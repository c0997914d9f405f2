"""Put a stdlib record or a structlog event into one form, a `LogEntry`."""

import logging
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

_OF_EVERY_RECORD = {*vars(logging.LogRecord("", 0, "", 0, "", (), None)), "message", "asctime"}
_OF_EVERY_RECORD -= {"args", "exc_info"}


class LogEntry(NamedTuple):
    """An ERROR record or event, whichever logging library made it."""

    logger: str
    message: object
    fields: Mapping[str, Any]  # Includes `exc_info` and the `%` arguments.
    file: str = ""  # The source file of the log call. Empty for a structlog event.


def record_fields(record: logging.LogRecord) -> dict[str, Any]:
    """Return a record's `extra` fields, with its `args` and `exc_info`."""
    return {key: value for key, value in vars(record).items() if key not in _OF_EVERY_RECORD}


def record_entry(record: logging.LogRecord) -> LogEntry:
    """Convert a stdlib record. Its `msg` is a dict if structlog has passed an event on."""
    fields = record_fields(record)
    if isinstance(record.msg, dict):
        entry = event_entry(record, record.msg.get("event", ""), fields | record.msg)
        return entry._replace(file=record.pathname)
    if not isinstance(record.msg, str):
        fields["msg"] = record.msg
    return LogEntry(record.name, record.getMessage(), fields, record.pathname)


def event_entry(logger: object, event: Any, fields: Mapping[str, Any]) -> LogEntry:
    """Convert a structlog event, filling in any `%` arguments."""
    if isinstance(event, str) and (arguments := fields.get("positional_args")):
        by_name = len(arguments) == 1 and isinstance(arguments[0], dict)
        try:
            event %= arguments[0] if by_name else arguments
        except (TypeError, ValueError):  # Formatted already, or never meant to be.
            event = " ".join(map(str, (event, *arguments)))
    name = getattr(logger, "name", None) or fields.get("logger")
    return LogEntry(name if isinstance(name, str) else "", event, fields)


def exception_in(exc_info: object) -> BaseException | None:
    """Return the exception that an `exc_info` value stands for, in any of its forms."""
    if exc_info is True:
        return sys.exception()
    if isinstance(exc_info, (tuple, list)) and len(exc_info) == 3:
        return exc_info[1] if isinstance(exc_info[1], BaseException) else None
    if isinstance(exc_info, BaseException):
        return exc_info
    return sys.exception() if exc_info else None
