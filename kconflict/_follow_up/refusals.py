"""The record of a refused write, and how later requests update it."""

import functools
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from kconflict._address import Address, ByObject
from kconflict._clients.registry import library_of
from kconflict._clients.seams import SeenRequest
from kconflict._concurrency import Lock
from kconflict._follow_up import callers, lists
from kconflict._follow_up.edits import Edit, Fingerprint
from kconflict._follow_up.report import Origin, Reason
from kconflict._stack import CallPath, chained

_MAX_RECENT = 1000
LOCK = Lock()  # Guards the records, and the table that holds those which are owed a report.


class Rerun(NamedTuple):
    """The coming retry of a run that a conflict has failed. Its success settles the conflict."""

    key: Hashable  # Identifies a kopf handler and its object, a guard's key, or a decorated call.
    delay: float = 0  # Seconds until the retry.
    is_announced: bool = True  # kopf or the guard has scheduled it, so a restart makes it too.
    handler: str | None = None  # The id of the kopf handler, for a report.


@dataclass(slots=True, eq=False)
class Refusal:
    """One write that got a 409, and what the process has done to its object since."""

    # If the request was not seen, the address has no server and stands for any subresource. It
    # then has a namespace only if the log line gives one.
    address: Address
    mark: lists.Mark  # When the 409 came.
    is_create: bool  # If so, a later NotFound is expected, and settles nothing.
    path: CallPath = ()  # The user's lines that sent it, innermost first.
    edit: Fingerprint | None = None
    was_resent: bool = False  # Kept for a log line that has only the text, and no exception to ask.
    blind_spot: Reason | None = None  # Why its retry would not be seen, if it would not.
    run: callers.Run = field(default_factory=callers.RUNNING.get)

    # A retry has to come through the first `lines_needed` lines of `path`. That number is known
    # only once the conflict is caught, so the best match of any possible retry is kept.
    lines_needed: int = 0
    lines_matched: int = -1
    was_read: bool = False  # Or written through another subresource.
    was_written: bool = False
    was_not_found: bool = False
    is_over: bool = False  # It was deleted, a rerun has succeeded, or a later record stands for it.

    is_logged: bool = False
    origin: Origin | None = None  # Where its report goes. It is set while one is owed.
    rerun: Rerun | None = None

    @property
    def is_settled(self) -> bool:
        """Whether the write was made up for, or is no longer needed."""
        is_gone = self.was_not_found and not self.is_create
        return self.is_over or is_gone or self.lines_matched >= self.lines_needed

    @property
    def is_announced(self) -> bool:
        return self.rerun is not None and self.rerun.is_announced

    def stands_for(self, earlier: "Refusal") -> bool:
        """Return whether a retry of this refusal would make up for an `earlier` one too."""
        ours = self.edit, self.path, self.lines_needed, self.run.subject
        theirs = earlier.edit, earlier.path, earlier.lines_needed, earlier.run.subject
        return ours == theirs and self.mark.moment > earlier.mark.moment

    def reason(self, last_409: lists.Mark) -> Reason:
        """Return what was seen since the 409, which gives a report its level."""
        if self.blind_spot or self.was_written or self.was_read:
            return self.blind_spot or (Reason.OTHER_WRITE if self.was_written else Reason.READ)
        unseen = Reason.NO_RERUN if self.is_announced else Reason.NOTHING
        return lists.reason(self.address, max(self.mark, last_409)) or unseen


# A client's exception has no URL, but it holds the very headers of the response. So the records
# from the seam go by the id of those, and have the headers, to keep the id taken, and the thread.
RECENT = OrderedDict[int, tuple[Refusal, object, int]]()
UNSEEN = weakref.WeakKeyDictionary[BaseException, Refusal]()  # Where the request was not seen.
OPEN = ByObject[Refusal]()  # The records that are owed a report, or may still be logged.


def behind(error: BaseException) -> Refusal | None:
    """Return the record of the 409 that a client's exception stands for, if it has one."""
    if recent := RECENT.get(id(library_of(error).headers_in(error))):
        return recent[0]
    try:
        return UNSEEN.get(error)
    except TypeError:  # It cannot be a key, as one of Python's own exceptions cannot.
        return None


def note_refusal(address: Address, request: SeenRequest, edit: Edit, *, is_create: bool) -> Refusal:
    """Make the record of a 409 that the current thread or task has just got."""
    headers = object() if request.headers is None else request.headers
    mark, (path, _) = lists.mark(address), callers.current_caller()
    refusal = Refusal(address, mark, is_create, path, edit.fingerprint(), request.was_resent)
    refusal.lines_needed = len(path)
    with LOCK:
        OPEN.add(refusal)
        RECENT[id(headers)] = refusal, headers, threading.get_ident()
        if len(RECENT) > _MAX_RECENT:
            _, (oldest, _, _) = RECENT.popitem(last=False)
            if oldest.origin is None:
                OPEN.discard(oldest)
    return refusal


def note_read(address: Address) -> None:
    for refusal in _to_update(address):
        refusal.was_read = True


def note_write(address: Address, sent: int, edit: Callable[[], Edit]) -> None:
    """Apply a successful write, which the current thread or task sent at the moment `sent`.

    The stack and the body are looked at only if the object has an open record.
    """
    if not (refusals := _to_update(address)):
        return
    edit, paths, run = functools.cache(edit), _paths_of_writer(address), callers.RUNNING.get()
    for refusal in refusals:
        if not refusal.address.may_be_in(address.subresource):
            refusal.was_read = True
            continue
        refusal.was_written = True
        if sent > refusal.mark.moment and refusal.run.subject in (None, run.subject):
            matched = max(callers.common_lines(refusal.path, path) for path in paths)
            is_better = matched > refusal.lines_matched
            if is_better and (refusal.edit is None or refusal.edit.can_be(edit())):
                refusal.lines_matched = matched


def note_gone(address: Address, *, deleted: bool) -> None:
    """Apply the deletion of an object, or else a NotFound, in all of its subresources."""
    for refusal in _to_update(address):
        refusal.is_over |= deleted
        refusal.was_not_found |= shows_gone(address, refusal.address)
        refusal.was_read = True


def has_swallowed_another(refusal: Refusal) -> bool:
    """Return whether the current run has met a 409 there, and neither logged nor retried it."""
    return any(
        one.run is callers.RUNNING.get() and one.address.key == refusal.address.key
        for one in OPEN.about(refusal.address)
        # A create's 409 is usually an AlreadyExists that was expected.
        if one.lines_matched < 1 and not (one.is_logged or one.is_create or one.is_settled)
    )


def shows_gone(asked: Address, refused: Address) -> bool:
    """Return whether a 404 at `asked` proves that the object of a refused write is gone.

    A version or a subresource that is not served gives a 404 too. The refused write's own are known
    to be served, so only a 404 from those, or from the object itself, is proof.
    """
    return (
        asked.namespace == refused.namespace
        and refused.version in ("", asked.version)
        and asked.subresource in ("", refused.subresource)
    )


def _to_update(address: Address) -> list[Refusal]:
    """Return the object's unsettled records. Any that is too old for a log line is closed too."""
    with LOCK:
        for one in (found := OPEN.about(address)):
            if one.origin is None and (one.is_settled or not one.mark.is_recent):
                OPEN.discard(one)
    return found and [one for one in found if not one.is_settled]


def _paths_of_writer(address: Address) -> list[CallPath]:
    """Return the path of the code that is writing, and those of the conflicts that it handles."""
    path, handled = callers.current_caller()
    records = filter(None, map(behind, chained(handled)))
    return [path, *(one.path for one in records if one.address.may_be(address))]
