"""Decide whether stale conflicts explain all of an exception, its causes and its members."""

import asyncio
import functools
import sys
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from kconflict._clients.base import ErrorAnswer, lineage
from kconflict._clients.registry import answer_of, library_of
from kconflict._recognise.classify import cause_of, conflict_in, is_final
from kconflict._recognise.kinds import ConflictInfo, ConflictKind, from_answer
from kconflict._recognise.quotes import find_quotes
from kconflict._recognise.text import reports_nothing_else
from kconflict._recognise.wording import shows_another


class FoundConflict(NamedTuple):
    """One stale conflict in a record, with the exception that carried it."""

    conflict: ConflictInfo
    error: BaseException | None  # The client's own exception. None if the record has only text.
    caught: BaseException | None = None  # The outermost exception, if that wraps `error`.


# Results by the exception's id, as one exception can be reached as both a cause and a context.
_Known = dict[int, list[FoundConflict]]


def explain(error: BaseException) -> list[FoundConflict]:
    """Return the stale conflicts behind `error`, or [] if anything else went wrong too.

    Never raises.
    """
    try:
        if (body := _body_of_lone_409(error)) is not None:
            return _if_stale(error, _answered_in(body))
        return [found._replace(caught=error) for found in _explain(error, {})]
    except Exception:  # A broken __str__, or a chain that loops: in doubt, it is a failure.
        return []


def _body_of_lone_409(error: BaseException) -> str | None:
    """Return the body if `error` is a client's 409 with nothing chained to it and no notes.

    This is the usual case, and a shortcut past `_explain`.
    """
    if error.__context__ is error.__cause__ is None and "__notes__" not in vars(error):
        body = library_of(error).body_of_409(error)
        return body if body and len(body) < 1024 else None
    return None


@functools.lru_cache(maxsize=256)
def _answered_in(body: str) -> ConflictInfo | None:
    """Parse a 409's body. Cached, as a contended object gets the same bytes again and again."""
    return from_answer(ErrorAnswer.of(409, body))


def _if_stale(error: BaseException, answered: ConflictInfo | None) -> list[FoundConflict]:
    found = conflict_in(error, answered, error)
    return [FoundConflict(found, error)] if found and found.kind is ConflictKind.STALE else []


def _explain(error: BaseException, known: _Known) -> list[FoundConflict]:
    """Return the conflicts of `error`, unless its class, notes or context show another failure."""
    if id(error) not in known:
        found = [] if is_final(error) else _conflicts_of(error, known)
        notes = getattr(error, "__notes__", None)
        adds_nothing = not notes or all(map(reports_nothing_else, notes))
        is_harmless = found and adds_nothing and _follows_no_failure(error, known)
        known[id(error)] = found if is_harmless else []
    return known[id(error)]


def _conflicts_of(error: BaseException, known: _Known) -> list[FoundConflict]:
    """Return the conflict that `error` is, or those that it wraps or groups.

    Returns [] if any member is something else, or if the wrapper reports a failure of its own.
    """
    if answer := answer_of(error):
        return _if_stale(error, from_answer(answer))
    if isinstance(error, BaseExceptionGroup):
        members, says = list(error.exceptions), error.message
    elif batch := library_of(error).errors_collected_in(error):
        members, says = batch, ""
    elif not _is_a_failure_of_its_own(error) and (cause := cause_of(error)) is not None:
        members, says = [cause, *exceptions_among(error.args)], str(error)
    else:
        return []
    explained = [_explain(member, known) for member in members]
    if not all(explained):
        return []
    found = list({id(one.error): one for conflicts in explained for one in conflicts}.values())
    return found if _only_wraps(error, says, found) else []


def _is_a_failure_of_its_own(error: BaseException) -> bool:
    """Return whether `error` extends a stdlib class that names a fault, such as `KeyError`.

    `Exception` and `RuntimeError` are exempt, because people wrap anything in those.
    """
    return any(
        cls.__module__.partition(".")[0] in sys.stdlib_module_names and issubclass(cls, Exception)
        for cls in type(error).__mro__
        if cls not in (Exception, RuntimeError)
    )


def _only_wraps(error: BaseException, says: str, found: list[FoundConflict]) -> bool:
    """Return whether a wrapper's text, `says`, and its class names add no other failure."""
    quotes = find_quotes(says)
    if quotes is None or shows_another(quotes.gaps, len(found), class_names([error])):
        return False
    return reports_nothing_else(says, found[0].conflict.name) and all(
        reports_nothing_else(n) for _, n in lineage(error)
    )


def class_names(errors: Iterable[BaseException]) -> set[str]:
    """Return the class names of `errors` and of what they wrap, which a text may print."""
    waiting, seen = list(errors), {}
    while waiting:
        if id(error := waiting.pop()) not in seen:
            seen[id(error)] = type(error).__name__
            waiting += exceptions_among((cause_of(error), getattr(error, "exceptions", ())))
    return {"ApiException", *seen.values()}


def exceptions_among(values: Iterable[object]) -> Iterator[BaseException]:
    """Yield the exceptions in `values`, looking into nested lists and tuples."""
    for value in values:
        if isinstance(value, BaseException):
            yield value
        elif isinstance(value, tuple | list):
            yield from exceptions_among(value)


def _follows_no_failure(error: BaseException, known: _Known) -> bool:
    """Return whether the cause and the context of `error` are each absent or no failure."""
    cause, context = error.__cause__, error.__context__
    if cause is not None and not _is_ordinary(cause, error, known):
        return False
    return context is None or context is cause or _is_ordinary(context, error, known)


def _is_ordinary(earlier: BaseException, later: BaseException, known: _Known) -> bool:
    """Return whether `earlier`, the cause or the context of `later`, is no failure of its own.

    Stale conflicts qualify, and so do answers that code branches on, such as a NotFound.
    """
    if isinstance(later, BaseExceptionGroup) and isinstance(earlier, asyncio.CancelledError):
        return True  # A TaskGroup cancels its own block when a task fails.
    answer = answer_of(earlier)
    if _is_same_response(earlier, later) or (answer and _is_expected(answer)):
        return _follows_no_failure(earlier, known)
    return bool(_explain(earlier, known))


def _is_expected(answer: ErrorAnswer) -> bool:
    """Return whether the answer is a NotFound or an AlreadyExists, which code branches on.

    The 404 of a mistyped plural does not count.
    """
    if answer.code == 404:
        return "page not found" not in f"{answer.text} {answer.status.get('message')}"
    conflict = from_answer(answer)
    return conflict is not None and conflict.kind is ConflictKind.ALREADY_EXISTS


def _is_same_response(earlier: BaseException, later: BaseException) -> bool:
    """Return whether `earlier` is the HTTP library's error for the same response as `later`."""
    package = type(earlier).__module__.partition(".")[0]
    if package not in library_of(later).http_libraries or (answer := answer_of(later)) is None:
        return False
    response = getattr(earlier, "response", None)
    return answer.code == getattr(response, "status_code", getattr(earlier, "status", None))
