"""The one verdict behind the processor and the filter: do conflicts explain all of a record?"""

import sys
from collections.abc import Mapping

from kconflict._logs.chains import explain
from kconflict._logs.entry import Entry
from kconflict._logs.evidence import reported
from kconflict._recognise.classify import is_conflict
from kconflict._recognise.kinds import ConflictInfo, all_stale, from_status
from kconflict._recognise.quotes import MAX_TEXT
from kconflict._recognise.text import TRACEBACK, conflicts_in, is_calm, is_plain

_MESSAGE_FIELDS = frozenset({"message", "msg", "reason"})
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


def harmless_conflicts(entry: Entry, *, match_text: bool) -> list[ConflictInfo]:
    """The stale conflicts that explain all of `entry`. Empty if it has to keep its level."""
    if entry.logger and f"{entry.logger}.".startswith(_LAST_RESORT_LOGGERS):
        return []
    message = "" if isinstance(entry.message, BaseException) else str(entry.message)
    errors: list[BaseException] = []
    texts: list[str] = []
    found: list[ConflictInfo] = []
    for item in reported(entry):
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
