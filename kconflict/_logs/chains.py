"""Decide whether stale conflicts explain all of an exception, with its causes and members."""

import asyncio
from collections.abc import Iterator

from kconflict._checks import lineage
from kconflict._recognise.classify import is_final
from kconflict._recognise.client_errors import Answer, answer_of, batch_of
from kconflict._recognise.kinds import ConflictInfo, ConflictKind, from_answer
from kconflict._recognise.text import is_calm

# The clients that chain their HTTP library's error for the same response, by that library.
_CHAINED_BY = {
    "aiohttp": {("kopf", "APIError")},
    "httpx": {("kr8s", "ServerError"), ("lightkube", "ApiError")},
    "httpx2": {("kr8s", "ServerError"), ("lightkube", "ApiError")},
    "requests": {("pykube", "HTTPError")},
}

# By id. An exception can be reached by many paths, as a cause on one and a context on another.
_Known = dict[int, list[ConflictInfo]]


def explain(error: BaseException) -> list[ConflictInfo]:
    """The stale conflicts behind `error`. Empty if anything else went wrong too. Never raises."""
    try:
        return _explain(error, {})
    except Exception:  # A broken __str__, or a chain that loops: in doubt, it is a failure.
        return []


def _explain(error: BaseException, known: _Known) -> list[ConflictInfo]:
    if id(error) not in known:
        found = [] if is_final(error) else _conflicts_of(error, known)
        notes = getattr(error, "__notes__", None)
        calm = not notes or all(map(is_calm, notes))
        known[id(error)] = found if found and calm and _follows_no_failure(error, known) else []
    return known[id(error)]


def _conflicts_of(error: BaseException, known: _Known) -> list[ConflictInfo]:
    if answer := answer_of(error):
        conflict = from_answer(answer)
        return [conflict] if conflict and conflict.kind is ConflictKind.STALE else []
    if isinstance(error, BaseExceptionGroup):
        members, says = list(error.exceptions), error.message
    elif batch := batch_of(error):
        members, says = batch, ""
    elif error.__cause__ is not None:
        members, says = [error.__cause__, *_exceptions_among(error.args)], str(error)
    else:
        return []
    explained = [_explain(member, known) for member in members]
    if not all(explained):
        return []
    found = list(dict.fromkeys(conflict for conflicts in explained for conflict in conflicts))
    classes = (name for _, name in lineage(error))
    return found if is_calm(says, found[0].name) and all(map(is_calm, classes)) else []


def _exceptions_among(values: tuple[object, ...] | list[object]) -> Iterator[BaseException]:
    for value in values:
        if isinstance(value, BaseException):
            yield value
        elif isinstance(value, tuple | list):
            yield from _exceptions_among(value)


def _follows_no_failure(error: BaseException, known: _Known) -> bool:
    """Whether all that was being handled when `error` was raised is ordinary flow."""
    cause, context = error.__cause__, error.__context__
    if cause is not None and not _is_ordinary(cause, error, known):
        return False
    return context is None or context is cause or _is_ordinary(context, error, known)


def _is_ordinary(earlier: BaseException, later: BaseException, known: _Known) -> bool:
    if isinstance(later, BaseExceptionGroup) and isinstance(earlier, asyncio.CancelledError):
        return True  # A TaskGroup cancels its own block when a task fails.
    answer = answer_of(earlier)
    if _is_same_response(earlier, later) or (answer and _is_expected(answer)):
        return _follows_no_failure(earlier, known)
    return bool(_explain(earlier, known))


def _is_expected(answer: Answer) -> bool:
    """NotFound and AlreadyExists, on which code branches. A mistyped plural's 404 is neither."""
    if answer.code == 404:
        return "page not found" not in f"{answer.text} {answer.status.get('message')}"
    conflict = from_answer(answer)
    return conflict is not None and conflict.kind is ConflictKind.ALREADY_EXISTS


def _is_same_response(earlier: BaseException, later: BaseException) -> bool:
    clients = _CHAINED_BY.get(type(earlier).__module__.partition(".")[0], set())
    if clients.isdisjoint(lineage(later)) or (answer := answer_of(later)) is None:
        return False
    response = getattr(earlier, "response", None)
    return answer.code == getattr(response, "status_code", getattr(earlier, "status", None))
