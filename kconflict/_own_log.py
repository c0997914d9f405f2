"""The library's own log lines: a constant message plus fields."""

import logging
from typing import Any

LOGGER = logging.getLogger("kconflict")


def log(
    level: int,
    message: str,
    *,
    to: Any = LOGGER,
    exc_info: BaseException | None = None,
    **fields: object,
) -> None:
    """Write to a stdlib or a structlog logger."""
    if isinstance(to, logging.Logger | logging.LoggerAdapter):
        # The usual stdlib formats print no extras, so the fields go into the text as well.
        template = message + "".join(f" {name}=%s" for name in fields)
        to.log(level, template, *fields.values(), exc_info=exc_info, extra=fields, stacklevel=2)
    else:
        if exc_info is not None:
            fields["exc_info"] = exc_info
        getattr(to, logging.getLevelName(level).lower())(message, **fields)
