"""Write the library's own log lines, each a constant message with fields."""

import logging
from typing import Any

from kconflict import _stack
from kconflict._stack import Site

LOGGER = logging.getLogger("kconflict")


def log(
    level: int,
    message: str,
    *,
    to: Any = LOGGER,
    exc_info: BaseException | None = None,
    **fields: object,
) -> None:
    """Log a line from the caller's site, to a stdlib, structlog or loguru logger."""
    if not isinstance(to, logging.Logger) or to.isEnabledFor(level):
        log_at(_stack.caller().site, to, level, message, fields, exc_info)


def log_at(
    site: Site,
    to: Any,
    level: int,
    message: str,
    fields: dict[str, object],
    exc_info: BaseException | None = None,
    unprinted: dict[str, object] | None = None,
) -> None:
    """Log as if from `site`. The `unprinted` fields go on the record, but not into its text."""
    everything = fields | (unprinted or {})
    # The usual formats of the stdlib and loguru print no extras, so put the fields in the text too.
    template = message + "".join(f" {name}=%s" for name in fields)
    values = tuple(fields.values())
    if isinstance(to, logging.Logger | logging.LoggerAdapter):
        _to_stdlib(site, to, level, template, values, exc_info, everything)
    elif type(to).__module__.partition(".")[0] == "loguru":
        to = to.bind(**everything).opt(exception=exc_info, depth=2)
        to.log(logging.getLevelName(level), template % values)
    else:
        if exc_info is not None:
            everything["exc_info"] = exc_info
        getattr(to, logging.getLevelName(level).lower())(message, **everything)


def _to_stdlib(
    site: Site,
    to: Any,
    level: int,
    template: str,
    values: tuple[object, ...],
    error: BaseException | None,
    fields: dict[str, object],
) -> None:
    """Make and handle the record by hand, so that it names `site` and keeps its fields."""
    if not to.isEnabledFor(level):
        return
    keywords: Any = {"extra": dict(fields)}
    while isinstance(to, logging.LoggerAdapter):
        template, keywords = to.process(template, keywords)
        to = to.logger
    extra = {**(keywords.get("extra") or {}), **fields}  # An adapter replaces `extra` by its own.
    exc_info = None if error is None else (type(error), error, error.__traceback__)
    file, line, function = site
    record = to.makeRecord(to.name, level, file, line, template, values, exc_info, function, extra)
    to.handle(record)
