"""The one verdict behind the processor and the filter: do conflicts explain all of a record?"""

import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from kconflict._logs.chains import explain
from kconflict._recognise.classify import is_conflict
from kconflict._recognise.kinds import ConflictInfo, all_stale, from_status
from kconflict._recognise.quotes import MAX_TEXT
from kconflict._recognise.text import TRACEBACK, conflicts_in, is_calm, is_plain

_ERROR_FIELDS = frozenset({"error", "err", "exception", "exc", "errors", "exceptions"})
_MESSAGE_FIELDS = frozenset({"message", "msg", "reason"})
_COLLECTIONS = (list, tuple, set, frozenset)
# These log an exception only when it has escaped from the code that could have retried.
_LAST_RESORT_LOGGERS = (
    "aiohttp.server.",
    "aiohttp.web.",
    "apscheduler.",
    "asyncio.",
    "concurrent.futures.",
    "django.request.",
    "grpc.",
    "gunicorn.",
    "hypercorn.",
    "sanic.",
    "tornado.",
    "uvicorn.",
    "waitress.",
    "werkzeug.",
)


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


def harmless_conflicts(entry: Entry, *, match_text: bool) -> list[ConflictInfo]:
    """The stale conflicts that explain all of `entry`. Empty if it has to keep its level."""
    if entry.logger and f"{entry.logger}.".startswith(_LAST_RESORT_LOGGERS):
        return []
    message = "" if isinstance(entry.message, BaseException) else str(entry.message)
    errors: list[BaseException] = []
    texts: list[str] = []
    found: list[ConflictInfo] = []
    for item in _reported(entry):
        if isinstance(item, BaseException):
            errors.append(item)
        elif isinstance(item, str):
            texts.append(item)
        elif isinstance(item, Mapping) and (status := from_status(item)) and all_stale([status]):
            found.append(status)
        else:
            return []

    active = sys.exception()
    if active is not None and id(active) not in map(id, errors):
        if any(_quotes(text, active) for text in (message, *texts)):
            errors.append(active)
        # A real exception is being handled, and the record names it or has only text against it.
        elif (not errors or _mentions(message, active)) and not explain(active):
            return []
    for error in errors:
        conflicts = explain(error)
        if not conflicts or _went_uncaught(error):
            return []
        found += conflicts
    for text in texts:
        conflicts = conflicts_in(text)
        if not all_stale(conflicts) or not (conflicts or _repeats(text, errors, found)):
            return []
        found += conflicts if match_text else []

    if not is_plain(message):
        found += conflicts_in(message) if match_text else []
        for error in errors:
            message = _before_traceback(message, error)
        if not found or not is_calm(message, found[0].name):
            return []
    return found if found and _other_texts_are_calm(entry, found[0].name) else []


def _other_texts_are_calm(entry: Entry, name: str | None) -> bool:
    """These fields can keep a record's level, but never lower it."""
    for key, value in entry.fields.items():
        if not isinstance(value, str) or not value or value is entry.message:
            continue
        if key in _MESSAGE_FIELDS and not is_calm(value, name):
            return False
        if str(key).endswith(("_error", "_err", "_exception")) and not is_conflict(value):
            return False
    return True


def _reported(entry: Entry) -> Iterator[object]:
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


def _quotes(text: str, error: BaseException) -> bool:
    if not text or len(text) > MAX_TEXT:
        return False
    if TRACEBACK in text:
        return _before_traceback(text, error) != text
    own = str(error).strip()
    # A few words can turn up in an unrelated message by chance, unless they are all of its end.
    exact = own and (own in text if len(own) > 40 else f": {text.strip()}".endswith(f": {own}"))
    return bool(exact) or (type(error).__name__ + "(" in text and repr(error) in text)


def _mentions(text: str, error: BaseException) -> bool:
    own = str(error)
    return len(own) > 3 and own in text


def _repeats(text: str, errors: list[BaseException], found: list[ConflictInfo]) -> bool:
    """Whether an error field only repeats one of `errors`, in part or in full."""
    for error in errors:
        if _quotes(text, error):
            return is_calm(_before_traceback(text, error), found[0].name)
        if len(text) <= MAX_TEXT and (text == type(error).__name__ or text in str(error)):
            return True
    return False


def _before_traceback(text: str, error: BaseException) -> str:
    """Cut off a printed traceback of `error`, whose source lines could hold any word."""
    head, _, printed = text.partition(TRACEBACK)
    if not printed:
        return text
    own = str(error).strip()
    last = f"{type(error).__name__}: {own}" if own else type(error).__name__
    if isinstance(error, BaseExceptionGroup):
        is_own = last in printed and printed.rstrip().endswith("---")
    else:
        is_own = printed.rstrip().endswith(last)
    return head if is_own else text


def _went_uncaught(error: BaseException) -> bool:
    """Whether `error` ended the program or a thread, and this record comes from the hook."""
    top = error.__traceback__
    ended_thread = top is not None and top.tb_frame.f_code.co_name == "_bootstrap_inner"
    return ended_thread or error is vars(sys).get("last_value")
