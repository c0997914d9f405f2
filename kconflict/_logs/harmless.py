"""Decide whether stale conflicts explain all of a record.

`harmless_conflicts` first finds the conflicts, in exceptions and in text. It then asks each of
`_RULES`, which are the ways in which a record can report something more.
"""

import functools
import re
import sys
from collections.abc import Iterable

from kconflict import _stack
from kconflict._logs import fields, quoting
from kconflict._logs.entry import LogEntry, exception_in
from kconflict._logs.evidence import Evidence, KeepLevel, is_error_key
from kconflict._recognise.chains import FoundConflict, explain
from kconflict._recognise.quotes import MAX_TEXT, find_quotes
from kconflict._recognise.text import (
    conflicts_in,
    is_plain,
    reports_nothing_around,
    reports_nothing_else,
)
from kconflict._recognise.wording import names_exception, shows_another

_MESSAGE_FIELDS = frozenset({"message", "msg", "reason"})
# Loggers that report an exception only once it has escaped the code that could have retried.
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
# Packages that catch such exceptions too, but log them on the application's own logger.
_LAST_RESORT_CATCHERS = frozenset(
    {"bottle", "celery", "cherrypy", "falcon", "flask", "quart", "starlette"}
)
_FLASK = ("Exception on /", "Exception on request ")  # How Flask and Quart report one.
_SPELLS_OUT = re.compile(r"[(:\[]")  # No exception is printed without one of these.


def harmless_conflicts(entry: LogEntry, *, match_text: bool) -> list[FoundConflict]:
    """Return the stale conflicts that explain all of `entry`, or [] if it must keep its level."""
    if (error := _lone_exception(entry)) is not None:
        return [] if _has_escaped(entry.logger, error) else explain(error)
    try:
        record = Evidence(entry)
    except KeepLevel:
        return []
    if not _admit_active_exception(record):
        return []
    found: list[FoundConflict] = []
    for error in record.errors:
        if not (conflicts := explain(error)):
            return []
        found += conflicts
    if len(found) > 1:  # One conflict can be both an argument and the exc_info.
        found = list({id(one.error): one for one in found}.values())
    has_texts = record.error_texts or record.statuses or record.possible_errors
    if has_texts or not is_plain(record.message):
        found += _only_in_text(record, found, match_text)
    for rule in _RULES if found else ():
        if rule(record, found):
            return []
    return found


def _lone_exception(entry: LogEntry) -> BaseException | None:
    """Return the exception if the record holds nothing else that a rule could object to.

    This is the usual record, and a shortcut past `Evidence` and the rules.
    """
    for key, value in entry.fields.items():
        if type(value) is str and len(value) < 100:
            if not _is_neutral(key) or _SPELLS_OUT.search(value):
                return None
        elif key != "exc_info" and not (key == "args" and value == ()):
            return None
    error, active = exception_in(entry.fields.get("exc_info")), sys.exception()
    message = entry.message
    is_usual = type(message) is str and is_plain(message) and not message.startswith(_FLASK)
    return error if is_usual and (active is None or active is error) else None


@functools.lru_cache(maxsize=256)
def _is_neutral(key: str) -> bool:
    """Return whether no rule cares about a short text under this key."""
    return not (key in _MESSAGE_FIELDS or is_error_key(key) or fields.matters(key))


def _admit_active_exception(record: Evidence) -> bool:
    """Add the exception being handled to the evidence, if the record quotes it.

    Returns False if the active exception forbids a downgrade.
    """
    active = sys.exception() or _retried_by_tenacity(record.message)
    if active is None or id(active) in map(id, record.errors):
        return True
    texts = [record.message, *record.error_texts]
    if any(quoting.quotes(text, active) for text in texts):
        record.errors.append(active)
    elif not (conflicts := explain(active)):
        # A real failure is being handled. Go on only if the record has an exception of its own,
        # and does not mention this one.
        return bool(record.errors) and not quoting.mentions(record.message, active)
    elif not record.errors and _has_excerpt(record, conflicts):
        record.errors.append(active)
        record.has_only_excerpts = True
    return True


def _retried_by_tenacity(message: str) -> BaseException | None:
    """Return the exception behind a line of tenacity's `before_sleep_log`, which has only text."""
    for frame in _stack.caller().outwards() if message.startswith("Retrying ") else ():
        if frame.package == "tenacity" and frame.site.function == "log_it":
            return frame.variables["retry_state"].outcome.exception()  # type: ignore[no-any-return]
    return None


def _has_excerpt(record: Evidence, found: list[FoundConflict]) -> bool:
    """Return whether the record quotes the code, reason or body of a conflict in `found`."""
    if any(conflict.name is None for conflict in conflicts_in(record.message)):
        return True
    # A number in any other field could be anything.
    named = (
        value for key, value in record.other_fields if re.search("status|code|err|reason|body", key)
    )
    values = (str(value) for value in (*record.error_texts, *named))
    return quoting.EXCERPT.search(quoting.shortened(record.message, found)) is not None or any(
        quoting.is_only_excerpt(quoting.shortened(value, found)) for value in values
    )


def _only_in_text(
    record: Evidence, held: list[FoundConflict], match_text: bool
) -> list[FoundConflict]:
    """Return the conflicts that the record has only as text or as a Status.

    `held` are the conflicts in its exceptions. Any other on one of their objects is left out.
    """
    conflicts = list(record.statuses)
    texts = [record.message, *record.error_texts]
    if match_text:
        # Any client of any API prints "(409) Reason: Conflict". That is too little to tell.
        conflicts += [one for text in texts for one in conflicts_in(text) if one.message]
    # A conflict in the middle of a text never causes a downgrade, but its retry is awaited too.
    if held or conflicts:
        known = set(conflicts)
        for quotes in filter(None, map(find_quotes, (record.message, *record.possible_errors))):
            conflicts += [one for one in quotes.conflicts if one.name and one not in known]
            known.update(quotes.conflicts)
    objects = {(one.conflict.resource, one.conflict.name) for one in held}
    return [
        FoundConflict(one, None) for one in conflicts if (one.resource, one.name) not in objects
    ]


def _is_last_resort(record: Evidence, found: list[FoundConflict]) -> bool:
    """Return whether the record reports an exception that no code will retry any more."""
    errors: Iterable[BaseException | None] = record.errors or [None]
    return record.message.startswith(_FLASK) or any(_has_escaped(record.logger, e) for e in errors)


def _has_escaped(logger: str, error: BaseException | None) -> bool:
    """Return whether the exception has reached a framework, or ended a thread or the program."""
    if logger and f"{logger}.".startswith(_LAST_RESORT_LOGGERS):
        return True
    if error is not None and error is sys.__dict__.get("last_value"):
        return True
    package, function = _stack.catching_function(error)
    return function == "_bootstrap_inner" or package in _LAST_RESORT_CATCHERS


def _holds_another_error(record: Evidence, found: list[FoundConflict]) -> bool:
    """Return whether a text that stands where an error could is not one of the conflicts."""
    texts = record.error_texts + record.possible_errors
    return bool(texts) and not all(_is_only_conflicts(text, record, found) for text in texts)


def _is_only_conflicts(text: str, record: Evidence, found: list[FoundConflict]) -> bool:
    """Return whether `text` is a conflict, or a part of one, and says nothing more."""
    if conflicts_in(text) or any(quoting.quotes(text, error) for error in record.errors):
        return not _says_more(text, record, found)
    if len(text) > MAX_TEXT or not record.errors:
        return False
    return quoting.is_only_excerpt(quoting.shortened(text, found)) or any(
        text == type(error).__name__ or text in str(error) for error in record.errors
    )


def _message_says_more(record: Evidence, found: list[FoundConflict]) -> bool:
    """Return whether the message abandons the work, or reports or counts another failure."""
    if is_plain(record.message) and not record.has_only_excerpts:
        return False
    return _says_more(record.message, record, found)


def _says_more(text: str, record: Evidence, found: list[FoundConflict]) -> bool:
    """Return whether `text`, apart from the conflicts that it quotes, reports anything worse."""
    for error in record.errors:
        text = quoting.before_traceback(text, error)
    name, short = found[0].conflict.name, quoting.shortened(text, found)
    if not reports_nothing_else(short, name) or (quotes := find_quotes(short)) is None:
        return True
    gaps = quotes.gaps
    if not quotes.conflicts and (record.has_only_excerpts or short != text):
        gaps = quoting.EXCERPT.split(short)
        if not reports_nothing_around(gaps, name, after_body=short != text):
            return True
    return shows_another(gaps, len(found), record.classes)


def _fields_say_more(record: Evidence, found: list[FoundConflict]) -> bool:
    """Return whether the fields end the work, count other failures, or print another exception."""
    telling = False  # Some field has a name that the rules in `fields` know.
    for key, value in record.other_fields:
        telling = telling or fields.matters(key)
        if not isinstance(value, str) or not (key in _MESSAGE_FIELDS or _SPELLS_OUT.search(value)):
            continue
        if _text_says_more(key, value, record, found):
            return True
    others = record.other_fields
    return telling and (fields.ends_the_work(others) or fields.counts_another(others, len(found)))


def _text_says_more(key: str, text: str, record: Evidence, found: list[FoundConflict]) -> bool:
    """Return whether the text of one field reports another failure."""
    if text is record.message or is_plain(text):
        return False
    if key in _MESSAGE_FIELDS or conflicts_in(text):
        return _says_more(text, record, found)
    for error in record.errors:
        text = quoting.before_traceback(text, error)
    return names_exception(text, record.classes)


_RULES = (_is_last_resort, _holds_another_error, _message_says_more, _fields_say_more)
