"""Decide whether stale conflicts explain all of an exception, with its causes and members."""

import asyncio

from kconflict._recognise.answers import answer_of, batch_of
from kconflict._recognise.classify import is_final
from kconflict._recognise.kinds import ConflictInfo, ConflictKind, from_answer
from kconflict._recognise.text import is_calm
from kconflict._recognise.wording import vetoes

_HTTP_LIBRARIES = ("aiohttp", "httpx", "httpx2", "requests")


def explain(error: BaseException) -> list[ConflictInfo]:
    """The stale conflicts behind `error`. Empty if anything else went wrong too. Never raises."""
    try:
        return _explain(error, expected=False) or []
    except Exception:  # A broken __str__, or a chain that loops: in doubt, it is a failure.
        return []


def _explain(error: BaseException, *, expected: bool) -> list[ConflictInfo] | None:
    """None means a real failure. With `expected`, AlreadyExists and NotFound are none."""
    if is_final(error):
        return None
    if answer := answer_of(error):
        conflict = from_answer(answer)
        kind = conflict.kind if conflict else None
        if conflict and kind is ConflictKind.STALE:
            found = [conflict]
        elif expected and (answer.code == 404 or kind is ConflictKind.ALREADY_EXISTS):
            found = []
        else:
            return None
        return found if _earlier_is_ordinary(error, [], answer.code) else None

    batch = batch_of(error)
    if isinstance(error, BaseExceptionGroup):
        members, says = list(error.exceptions), error.message
    elif batch:
        members, says = batch, ""
    elif error.__cause__ is not None:
        members, says = [error.__cause__], str(error)
    else:
        return None
    found = []
    for member in members:
        conflicts = _explain(member, expected=expected)
        if conflicts is None:
            return None
        found += conflicts
    name = found[0].name if found else None
    if found and (vetoes(type(error).__name__) or not is_calm(says, name)):
        return None
    return found if _earlier_is_ordinary(error, members, None) else None


def _earlier_is_ordinary(
    error: BaseException, known: list[BaseException], code: int | None
) -> bool:
    """Whether what was being handled when `error` was raised is no failure of its own."""
    if error.__cause__ is not None and all(error.__cause__ is not one for one in known):
        if not _is_ordinary(error.__cause__, code):
            return False
        known = [error.__cause__, *known]
    context = error.__context__
    if isinstance(error, BaseExceptionGroup) and isinstance(context, asyncio.CancelledError):
        return True  # A TaskGroup cancels its own block when a task fails.
    return context is None or any(context is one for one in known) or _is_ordinary(context, code)


def _is_ordinary(earlier: BaseException, code: int | None) -> bool:
    if code is not None and _http_code(earlier) == code:
        # The client's own wrapping of the same response. What lies under it still counts.
        return _earlier_is_ordinary(earlier, [], code)
    return _explain(earlier, expected=True) is not None


def _http_code(error: BaseException) -> object:
    if type(error).__module__.partition(".")[0] not in _HTTP_LIBRARIES:
        return None
    response = getattr(error, "response", None)
    return getattr(response, "status_code", getattr(error, "status", None))
