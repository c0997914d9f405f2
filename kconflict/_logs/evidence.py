"""The exceptions and texts that a record holds."""

from collections.abc import Iterator
from typing import Any

from kconflict._logs.entry import Entry, exception_in

_ERROR_FIELDS = frozenset({"error", "err", "exception", "exc", "errors", "exceptions"})
_COLLECTIONS = (list, tuple, set, frozenset)


def reported(entry: Entry) -> Iterator[object]:
    """Everything in the record, apart from its message, that claims to be an error."""
    if isinstance(entry.message, BaseException):
        yield entry.message
    for key, value in entry.fields.items():
        if key == "exc_info":
            if (error := exception_in(value)) is not None:
                yield error
        elif key in _ERROR_FIELDS and not _is_errors_by_name(value):
            # A flag or a status code beside the error adds nothing to it.
            if value not in (None, "", True, False, 409):
                yield from _members(value) if isinstance(value, _COLLECTIONS) else (value,)
        elif not isinstance(value, (str, int)):
            yield from _exceptions_in(value, arguments=key in ("args", "positional_args"))


def _is_errors_by_name(value: object) -> bool:
    return isinstance(value, dict) and all(isinstance(v, BaseException) for v in value.values())


def _members(collection: Any) -> Iterator[object]:
    # asyncio.gather(return_exceptions=True) leaves None for each success.
    return (member for member in collection if member is not None)


def _exceptions_in(value: object, *, arguments: bool = False, depth: int = 3) -> Iterator[object]:
    if isinstance(value, BaseException):
        yield value
    elif depth and isinstance(value, (dict, *_COLLECTIONS)):
        members = list(value.values() if isinstance(value, dict) else value)
        is_list = not arguments and not isinstance(value, dict)
        is_error_list = is_list and any(isinstance(one, BaseException) for one in members)
        for member in members:
            if not isinstance(member, str):
                yield from _exceptions_in(member, depth=depth - 1)
            elif is_error_list:
                yield member
