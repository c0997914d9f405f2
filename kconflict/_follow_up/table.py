"""The refusals that are owed a report, grouped by object, each group with one deadline."""

import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from kconflict._address import Address, ByObject
from kconflict._alarm import Alarm
from kconflict._concurrency import in_forked_child
from kconflict._follow_up import lists, refusals
from kconflict._follow_up.refusals import LOCK, Refusal, Rerun
from kconflict._follow_up.report import Origin, Reason, Report
from kconflict._streaks import NOT_ESCALATED, StreakCount

MAX_OWED = 10_000
_MAX_PER_OBJECT = 1_000  # Each request for an object has to update all of its refusals.
# An object is stuck at `_STUCK_AFTER` conflicts without a retry, unless they all came in one burst.
# `_BURST` is the length of a burst, as a share of `retry_within`.
_STUCK_AFTER, _BURST = 10, 2 / 3


class Terms(NamedTuple):
    """The options of the filter, processor or `install()` that has downgraded a conflict."""

    owner: object  # Identifies the `DowngradePolicy`. Its entries are dropped when it is undone.
    within: float  # The user's `retry_within`.
    lasting: float  # The least time between two lines that escalate.


@dataclass(slots=True, eq=False)
class _Entry:
    """One object, or one subresource of it. After its report, it stays only to count conflicts."""

    address: Address
    terms: Terms
    since: float  # When the count began, or the time of the last ERROR.
    mark: lists.Mark  # The last 409. Only a read or a list after that softens a report.
    owed: list[Refusal] = field(default_factory=list)
    deadline: float = 0
    logged: int = 0
    unlogged: int = 0  # How many 409s the object has met since the last line.
    may_be_written: bool = False  # By other code, or through a library that has no seam.
    has_escalated: bool = False  # A line has stayed an ERROR, so no report is needed.
    was_reported: bool = False  # Its report was an ERROR, and no line has come since.

    def is_stuck(self, conflicts: int, now: float) -> bool:
        """Return whether this many conflicts are a real failure, though each moves the deadline."""
        pause = self.terms.lasting if self.has_escalated else 0
        return conflicts >= _STUCK_AFTER and now - self.since >= self.terms.within * _BURST + pause

    def report(self, now: float) -> Report | None:
        """Return the report on the oldest of the refusals that are worst off, if one is needed."""
        owed = [r for r in self.owed if r.is_create or not lists.was_emptied(r.address, r.mark)]
        if self.has_escalated or all(one.is_settled for one in owed):
            return None
        worst, reason = max(((r, r.reason(self.mark)) for r in owed), key=lambda x: x[1].is_error)
        if self.may_be_written and self.is_stuck(max(self.logged, self.unlogged + 1), now):
            worst, reason = owed[0], owed[0].blind_spot or Reason.OTHER_WRITE
        elif self.is_stuck(self.unlogged + 1, now):
            reason = Reason.STUCK
        return worst.origin and Report(worst.address, worst.origin, reason)


class FollowUpTable:
    """Holds the entries, drops what is settled, and reports the rest."""

    def __init__(self) -> None:
        self._entries = ByObject[_Entry]()
        self._reported: dict[_Entry, None] = {}  # The entries that are owed nothing, oldest first.
        self._entry_of: dict[Refusal, _Entry] = {}
        self._by_run: dict[Hashable, list[Refusal]] = {}  # By `Rerun.key`.
        self._alarm = Alarm(self.report_overdue, lambda: self.report_overdue(at_exit=True))
        in_forked_child(self.forget)  # The parent reports its own conflicts.

    def follow(
        self, refusal: Refusal, terms: Terms, origin: Callable[[], Origin], streak: StreakCount
    ) -> StreakCount | None:
        """Mark a logged refusal as owed a report, and return whether its line escalates.

        The line escalates if `streak` does, unless the user has just had an ERROR about the object.
        It also does if the object is stuck, which catches conflicts too far apart for a streak.
        Returns None if no report could follow, because the table is full or the process is ending.
        """
        with LOCK:
            now = time.monotonic()
            if entry := self._entry_of.get(refusal):  # A second line about the same 409.
                has_had_error = entry.has_escalated and now - entry.since < terms.lasting
            elif not self._alarm.exited and (entry := self._add(refusal, terms, origin, now)):
                has_had_error, entry.was_reported = entry.was_reported, False
                entry.since = now if has_had_error else entry.since
            else:
                return None
            entry.deadline = max(entry.deadline, now + terms.within)
            if not streak.escalated or has_had_error:
                if (is_stuck := entry.is_stuck(entry.logged, now)) and entry.may_be_written:
                    self._expire(entry, now)  # Writes may have come between, so only warn.
                if not is_stuck or entry.may_be_written:
                    return NOT_ESCALATED
                streak = StreakCount(entry.logged, escalated=True)
            entry.has_escalated, entry.since = True, now
            return streak

    def failed(self, refusal: Refusal, rerun: Rerun) -> None:
        """Note that `refusal` has failed a run, if it is owed a report."""
        with LOCK:
            if entry := self._entry_of.get(refusal):
                self._set_rerun(refusal, rerun)
                due = time.monotonic() + entry.terms.within + rerun.delay
                entry.deadline = max(entry.deadline, due)

    def succeeded(self, key: Hashable) -> None:
        """Settle the conflicts that have failed the current run before, which `key` identifies."""
        if key in self._by_run:
            with LOCK:
                while failed := self._by_run.get(key):
                    self._set_rerun(refusal := failed[0], None)
                    refusal.is_over = not refusals.has_swallowed_another(refusal)
                    self._drop_settled(self._entry_of[refusal])

    def refused(self, refusal: Refusal) -> None:
        """Note a 409. If its object is followed, something may be retrying, so wait longer."""
        with LOCK:
            for entry in self._at(refusal.address):
                now = time.monotonic()
                entry.unlogged += 1
                entry.deadline = max(entry.deadline, now + entry.terms.within)
                if entry.owed and entry.is_stuck(entry.unlogged + 1, now):
                    self._expire(entry, now)
                if not refusal.is_create:  # That is usually an AlreadyExists which was expected.
                    entry.mark = refusal.mark
                    for earlier in entry.owed:
                        earlier.was_read = False

    def wrote(self, address: Address) -> None:
        """Drop what a write has settled. Any write will do once the user has had a line."""
        with LOCK:
            for entry in self._at(address):
                entry.may_be_written = True
                self._drop_settled(entry)
                if entry.has_escalated:
                    self._remove(entry)

    def gone(self, address: Address, *, deleted: bool) -> list[Address]:
        """Drop what a deletion or a NotFound has settled. Return the addresses that this ends."""
        with LOCK:
            about = self._entries.about(address)
            ended = [one for one in about if deleted or refusals.shows_gone(address, one.address)]
            for entry in ended:
                self._drop_settled(entry)
            return [entry.address for entry in ended if not entry.owed]

    def report_overdue(self, *, at_exit: bool = False) -> None:
        """Report the entries that are due. At exit, all are, unless the next process retries."""
        reports = []
        with LOCK:
            now = time.monotonic()
            for entry in [one for one in self._entries.all() if one.owed]:
                is_announced = all(one.is_announced for one in entry.owed)
                if entry.deadline > now and (is_announced or not at_exit):
                    self._alarm.set(entry.deadline)
                    continue
                reports.append(report := entry.report(now))
                self._remove(entry)
                if report and not entry.may_be_written:
                    self._entries.add(entry)
                    entry.was_reported, self._reported[entry] = report.reason.is_error, None
        for report in filter(None, reports):  # Without the lock, as a handler can block, or log.
            report.send()

    def forget(self, owner: object = None) -> None:
        """Drop the entries of `owner`, or all."""
        with LOCK:
            for entry in self._entries.all():
                if owner is None or entry.terms.owner is owner:
                    self._remove(entry)

    # The caller of each of these holds the lock.

    def _at(self, address: Address) -> list[_Entry]:
        about = self._entries.about(address)
        return about and [one for one in about if one.address.may_be_in(address.subresource)]

    def _add(
        self, refusal: Refusal, terms: Terms, origin: Callable[[], Origin], now: float
    ) -> _Entry | None:
        """Put a refusal into the entry of its object. Return None if there is no room."""
        address, entry = refusal.address, None
        for one in self._entries.about(address):
            is_there = one.address == address or one.address.key == address.key  # `key` is slower.
            entry = one if is_there and one.terms.owner is terms.owner else entry
        entry = entry or _Entry(address, terms, now, refusal.mark)
        # An entry that has escalated gets no report, so one record is enough for it.
        alikes = (one for one in entry.owed if entry.has_escalated or refusal.stands_for(one))
        if alike := next(alikes, None):
            refusal.origin, alike.is_over = alike.origin, True
            self._drop(alike)
        elif len(self._entry_of) < MAX_OWED and len(entry.owed) < _MAX_PER_OBJECT:
            self._alarm.set(now + terms.within)  # First, as it raises if no thread can be started.
            refusal.origin = origin()
            self._reported.pop(entry, None)
            if self._reported and len(self._entry_of) + len(self._reported) >= MAX_OWED:
                self._remove(next(iter(self._reported)))
            self._entries.add(entry)
        else:
            return None
        refusals.OPEN.add(refusal)
        entry.owed.append(refusal)
        self._entry_of[refusal] = entry
        entry.terms, entry.logged, entry.unlogged = terms, entry.logged + 1, 0
        entry.may_be_written |= refusal.was_written or refusal.blind_spot is Reason.UNWATCHED
        return entry

    def _drop(self, refusal: Refusal) -> None:
        self._entry_of.pop(refusal).owed.remove(refusal)
        self._set_rerun(refusal, None)
        refusals.OPEN.discard(refusal)
        refusal.origin = None

    def _drop_settled(self, entry: _Entry) -> None:
        """Drop the settled refusals. If the oldest is among them, the count starts again."""
        if entry.owed and entry.owed[0].is_settled:
            entry.since, entry.logged, entry.unlogged = time.monotonic(), 0, 0
        for refusal in [one for one in entry.owed if one.is_settled]:
            self._drop(refusal)
        if not entry.owed:
            self._remove(entry)

    def _remove(self, entry: _Entry) -> None:
        while entry.owed:
            self._drop(entry.owed[0])
        self._reported.pop(entry, None)
        self._entries.discard(entry)

    def _expire(self, entry: _Entry, now: float) -> None:
        entry.deadline = now
        self._alarm.set(now)

    def _set_rerun(self, refusal: Refusal, rerun: Rerun | None) -> None:
        if refusal.rerun and (failed := self._by_run.pop(refusal.rerun.key)) != [refusal]:
            self._by_run[refusal.rerun.key] = [one for one in failed if one is not refusal]
        if rerun:
            self._by_run.setdefault(rerun.key, []).append(refusal)
        refusal.rerun = rerun


TABLE = FollowUpTable()
