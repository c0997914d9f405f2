"""A record or an event, in one form."""

import sys
from collections.abc import Mapping
from typing import Any, NamedTuple


class Entry(NamedTuple):
    """An ERROR record or event, whichever library made it."""

    logger: str
    message: object
    fields: Mapping[str, Any]  # With `exc_info` and the `%` arguments.


def exception_in(exc_info: object) -> BaseException | None:
    if exc_info is True:
        return sys.exception()
    if isinstance(exc_info, (tuple, list)) and len(exc_info) == 3:
        return exc_info[1] if isinstance(exc_info[1], BaseException) else None
    if isinstance(exc_info, BaseException):
        return exc_info
    return sys.exception() if exc_info else None
