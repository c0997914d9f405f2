"""`classify` and `is_conflict`, which tell which 409 an error is and whether to retry it."""

import dataclasses
from collections.abc import Mapping

from kconflict import _stack
from kconflict._clients.base import lineage
from kconflict._clients.registry import answer_of, library_of
from kconflict._recognise.kinds import ConflictInfo, ConflictKind, from_answer, from_status
from kconflict._recognise.text import conflicts_in

_FINAL = {("kconflict", "KConflictError"), ("tenacity", "RetryError"), ("kopf", "PermanentError")}
_LEAST_QUOTE = 12  # Characters. A word or two can turn up in an unrelated error by chance.


def classify(error: object) -> ConflictInfo | None:
    """Say which Kubernetes 409 `error` is, or None if it is none. Never raises.

    `error` is a Kubernetes client's exception, a Status mapping, or an error's text.
    An error of requests or httpx counts if its response's body is a Kubernetes Status.
    `raise X from conflict` is followed, and so is an X that quotes the conflict which was being
    handled, unless X is a `KConflictError`, a `tenacity.RetryError` or a `kopf.PermanentError`.
    """
    try:
        if isinstance(error, BaseException):
            return _from_exception(error)
        if isinstance(error, Mapping):
            return from_status(error)
        if isinstance(error, str):
            return _worst(conflicts_in(error))
    except Exception:
        # This runs inside users' except blocks, where a second error would bury the first.
        return None
    return None


def is_conflict(error: object) -> bool:
    """Whether `error` is a stale write, which a fresh read and a retry can cure. Never raises."""
    conflict = classify(error)
    return conflict is not None and conflict.kind is ConflictKind.STALE


def conflict_in(
    error: BaseException, answered: ConflictInfo | None, caught: BaseException
) -> ConflictInfo | None:
    """Return the conflict in a client's exception, given the one that the server has answered.

    `caught` is `error`, or what wraps it. A resent write counts even if the code went on to raise
    another conflict while it handled that one, as a retry of the code would repeat both.
    """
    if answered is None or answered.kind is not ConflictKind.STALE:
        return answered
    was_resent = library_of(error).was_resent(error)
    if caught.__context__ is not None and not was_resent:
        handled = filter(answer_of, _stack.handled_within(caught))
        was_resent = any(library_of(one).was_resent(one) for one in handled)
    return dataclasses.replace(answered, kind=ConflictKind.RESENT) if was_resent else answered


def is_final(error: BaseException) -> bool:
    """Return whether the class of `error` says that no retry is wanted, whatever caused it."""
    return not isinstance(error, Exception) or not _FINAL.isdisjoint(lineage(error))


def cause_of(error: BaseException) -> BaseException | None:
    """Return the cause of `error`, or else its context if `error` quotes that. Otherwise None."""
    if error.__cause__ is not None or (handled := error.__context__) is None:
        return error.__cause__
    if any(argument is handled for argument in error.args):
        return handled
    answer = answer_of(handled)
    message = str(answer.status.get("message") or "") if answer else ""
    # A quote of the body, or a repr(), has the message with its quotation marks escaped.
    said = str(error).replace("\\", "")
    quotes = (text.strip().replace("\\", "") for text in (message, str(handled)))
    return handled if any(len(text) >= _LEAST_QUOTE and text in said for text in quotes) else None


def _from_exception(caught: BaseException) -> ConflictInfo | None:
    """Follow the causes of `caught` to a client's exception, and classify that."""
    error: BaseException | None = caught
    seen = set()
    while error is not None and id(error) not in seen and not is_final(error):
        seen.add(id(error))
        if answer := answer_of(error):
            return conflict_in(error, from_answer(answer), caught)
        if batch := library_of(error).errors_collected_in(error):
            conflicts = [conflict for member in batch if (conflict := classify(member))]
            return _worst(conflicts) if len(conflicts) == len(batch) else None
        error = cause_of(error)
    return None


def _worst(conflicts: list[ConflictInfo]) -> ConflictInfo | None:
    """Return the first conflict that is not stale, else the first one."""
    return min(conflicts, key=lambda conflict: conflict.kind is ConflictKind.STALE, default=None)
