"""The downgraded conflicts that still wait for their retry.

The table has one entry for each object, subresource and `DowngradePolicy`. An entry is in one of
four states, and is called open while WAITING or ESCALATED, and closed after its report:

    a conflict is downgraded ──> WAITING ── deadline ──> WARNED or REPORTED
                                    │  ^──── a further conflict is logged ───┘
           the conflicts escalate   v
                                ESCALATED ── deadline ──> removed

An entry has a `Debt` for each of its conflicts, and is removed when all are paid: by a write from
the code that met the conflict, or by the success of the run that it failed. The object's deletion
or NotFound removes the entry too. So does a write by any code, once the entry is no longer WAITING.
"""

import functools
import time
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from kconflict._address import Address
from kconflict._clients.registry import answer_of
from kconflict._concurrency import Lock, in_forked_child
from kconflict._follow_up import refusals
from kconflict._follow_up.alarm import Alarm
from kconflict._follow_up.callers import Writer, interned
from kconflict._follow_up.followed import OPEN, Debt, EntryState, FollowedObject, FollowUpPolicy
from kconflict._follow_up.lists import MOMENTS
from kconflict._follow_up.refusals import LocatedConflict
from kconflict._follow_up.report import RUNNING_HANDLER, Origin, Report
from kconflict._recognise.classify import cause_of, classify
from kconflict._streaks import end_streaks

_Shared = TypeVar("_Shared", bound=Hashable)

MAX_ENTRIES = 10_000
_MAX_DEBTS = 200  # Per entry. Past that they are merged, and only a write pays them.
_MERGED = object()  # The key of a merged debt.


class Rerun(NamedTuple):
    """The coming retry of a run that a conflict has failed. Its success settles the conflict."""

    run: Hashable  # Identifies a kopf handler and its object, a guard's key, or a decorated call.
    delay: float = 0  # Seconds until the retry.
    is_announced: bool = True  # kopf or the guard has scheduled it, so a restart makes it too.
    handler: str | None = None  # The id of the kopf handler, for a report.


@dataclass(slots=True)
class Standing:
    """What the table knows of an object whose conflict was logged, to decide on escalation."""

    entry: FollowedObject
    has_had_error: bool  # The user has just seen an ERROR about this object.
    is_stuck: bool  # Too many conflicts have come with no write, so the record is to stay an ERROR.


class _Index(dict[Hashable, tuple[FollowedObject, ...]]):
    """A map from a key to the entries that have it."""

    def add(self, key: Hashable, entry: FollowedObject) -> None:
        self[key] = (*self.get(key, ()), entry)

    def discard(self, key: Hashable, entry: FollowedObject) -> None:
        if others := tuple(one for one in self.pop(key, ()) if one is not entry):
            self[key] = others


class FollowUpTable:
    """Holds the entries, updates them from records, runs and requests, and reports them."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._entries: dict[FollowedObject, None] = {}
        self._closed: dict[FollowedObject, None] = {}  # WARNED or REPORTED, oldest first.
        self._by_object = _Index()
        self._by_debt = _Index()  # By `Debt.key`.
        self._alarm = Alarm(self.report_overdue, self._report_at_exit)
        in_forked_child(self.forget)  # The parent reports its own conflicts.

    # Log records.

    def follow(
        self,
        conflict: LocatedConflict,
        policy: FollowUpPolicy,
        rerun: Rerun | None,
        origin: Callable[[], Origin],
    ) -> Standing | None:
        """Start waiting for the retry of a logged conflict, and return how its object stands.

        Returns None if no report could follow, because the table is full or the process is ending.
        `origin` is a function because it is slow, and only a new or reopened entry needs it.
        """
        with self._lock:
            if self._alarm.exited:
                return None
            now = time.monotonic()
            if rerun and (logged_already := self._by_debt.get(conflict.identity)):
                entry = logged_already[-1]  # Logged and then raised, it is still one conflict.
                has_had_error = entry.has_just_escalated(policy.escalation, now)
            elif found := self._find(conflict.address, policy):
                entry, has_had_error = found, found.state is EntryState.REPORTED
                entry.logged += 1
                if entry.state not in OPEN:
                    self._reopen(entry, policy, _with_handler(origin(), rerun), now)
            elif self._make_room():
                entry = self._add(conflict, policy, _with_handler(origin(), rerun), now)
                has_had_error = False
            else:
                return None
            entry.note_logged(conflict)
            self._add_debt(entry, conflict, rerun)
            entry.extend(now + policy.within + (rerun.delay if rerun else 0))
            is_stuck = entry.is_stuck(entry.logged, now)
            if is_stuck and entry.may_have_been_written:
                # Writes may have come between the conflicts, so warn now and do not escalate.
                self._expire(entry, now)
                is_stuck = False
            return Standing(entry, has_had_error, is_stuck)

    def escalated(self, entry: FollowedObject) -> None:
        """Note that a record of this entry has stayed an ERROR, so that it needs no report."""
        with self._lock:
            if entry.state in OPEN:
                entry.state, entry.since = EntryState.ESCALATED, time.monotonic()

    # Runs.

    def failed(self, error: BaseException, rerun: Rerun) -> None:
        """Note that a run has raised `error`, and will be made again.

        If `error` is a followed conflict, or its object has a 409 that seemed to be swallowed, the
        run's later success now settles that. This never starts to follow an object.
        """
        if not self._entries or (info := classify(error)) is None:
            return
        caught = error
        while answer_of(error) is None and (cause := cause_of(error)) is not None:
            error = cause
        if (conflict := refusals.locate(info, error, caught, {})) is None:
            return
        with self._lock:
            for entry in self._open_at(conflict.address):
                if entry.swallowed_by is not None or entry.owes(conflict.identity):
                    entry.swallowed_by = None
                    self._add_debt(entry, conflict, rerun)
                    entry.extend(time.monotonic() + entry.policy.within + rerun.delay)

    def succeeded(self, run: Hashable) -> None:
        """Pay the debts of a run that has succeeded.

        An entry stays if the object's last 409 was swallowed, as that is another dropped write.
        """
        if run in self._by_debt:
            with self._lock:
                for entry in self._by_debt.get(run, ()):
                    self._set_debts(entry, [debt for debt in entry.debts if debt.key != run])
                    if not entry.debts and entry.swallowed_by is None:
                        self._remove(entry)

    # Requests.

    def ref_wrote(self, address: Address) -> None:
        """Note that an `ObjectRef` write has succeeded, or has found nothing to do."""
        self.wrote(address._replace(server=refusals.server_of(address.server)))

    def ref_read(self, address: Address) -> None:
        self.read(address._replace(server=refusals.server_of(address.server)))

    def read(self, address: Address) -> None:
        """Note a read of the object, which softens a report to a WARNING."""
        refusals.note_read(address)
        if self._entries:
            with self._lock:
                for entry in self._about(address):
                    entry.was_requested = True

    def wrote(self, address: Address) -> None:
        """Note a successful write, which the current thread or task has just made.

        The write pays only the debts that it is the retry of. If an entry stays, as after a write
        by other code or to another subresource, its report is softened to a WARNING.
        """
        end_streaks(address)
        with self._lock:
            entries = self._about(address) if self._entries else ()
            is_waiting = any(entry.state is EntryState.WAITING for entry in entries)
            writer = refusals.note_write(address, has_open_conflict=is_waiting)
            for entry in entries:
                if not entry.may_be_in(address.subresource):
                    entry.was_requested = True
                elif entry.state is not EntryState.WAITING or self._pay(entry, writer):
                    self._remove(entry)
                else:
                    entry.other_write = next(MOMENTS)

    def gone(self, address: Address, *, deleted: bool) -> None:
        """Settle the conflicts of an object that was deleted or not found, in all subresources."""
        refusals.note_gone(address, deleted=deleted)
        ended = [address] if deleted else []
        if self._entries:
            with self._lock:
                for entry in self._about(address):
                    is_news = not entry.is_create and refusals.shows_gone(address, entry.address)
                    if deleted or is_news:
                        self._remove(entry)
                        ended.append(entry.address)
                    else:
                        entry.was_requested = True
        for one in ended:
            end_streaks(one)

    def refused(self, address: Address, headers: object, *, is_create: bool) -> None:
        """Remember a 409, and count it as swallowed until it is logged, raised or retried.

        If the object is followed, something may be retrying, so its deadline is extended. If the
        object is stuck, it is due at once instead.
        """
        mark, path = refusals.note_refusal(address, headers, is_create=is_create)
        with self._lock:
            now = time.monotonic()
            for entry in self._open_at(address):
                entry.unlogged += 1
                if not is_create:  # A create's 409 is usually an AlreadyExists that was expected.
                    entry.swallowed_by, entry.was_requested = path[:1], False
                    entry.mark, entry.blind_spot = mark, None
                if entry.is_stuck(entry.unlogged + 1, now):
                    self._expire(entry, now)
                else:
                    entry.extend(now + entry.policy.within)

    # Deadlines.

    def report_overdue(self) -> None:
        """Report every entry whose deadline has passed. The alarm's thread calls this."""
        now = time.monotonic()
        self._report(lambda entry: entry.deadline <= now)

    def _report_at_exit(self) -> None:
        """Report the open entries early, except those that the next process will retry."""
        now = time.monotonic()
        self._report(lambda entry: entry.deadline <= now or not entry.is_left_to_the_next_process)

    def forget(self, owner: object = None) -> None:
        """Drop the entries of `owner`, or all."""
        with self._lock:
            for entry in list(self._entries):
                if owner is None or entry.policy.owner is owner:
                    self._remove(entry)

    def _report(self, is_due: Callable[[FollowedObject], bool]) -> None:
        """Close and report the open entries that are due, and set the alarm for the rest."""
        reports = []
        with self._lock:
            for entry in filter(is_due, list(self._entries)):
                if entry.state not in OPEN:
                    continue
                if entry.state is EntryState.ESCALATED or entry.was_deleted_with_the_rest:
                    self._remove(entry)
                else:
                    reports.append(self._close(entry))
            if deadlines := [one.deadline for one in list(self._entries) if one.state in OPEN]:
                self._alarm.set(min(deadlines))
        for report in reports:  # Without the lock, as a handler can block, or log.
            report.send()

    def _close(self, entry: FollowedObject) -> Report:
        """End the wait of an entry, and return its report."""
        finding = entry.finding(time.monotonic())
        entry.state = EntryState.REPORTED if finding.is_error else EntryState.WARNED
        self._set_debts(entry, ())
        self._closed[entry] = None
        # A closed entry is kept only to count conflicts that have no write between them.
        if entry.may_have_been_written:
            self._remove(entry)
        return Report(entry.address, entry.origin, finding)

    # The entries and their indexes. The caller holds the lock.

    def _about(self, address: Address) -> list[FollowedObject]:
        """Return the entries for an object, including any with an unknown server or namespace."""
        resource, _, name = key = _object_key(address)
        keys = {key, (resource, None, name)}
        found = [entry for key in keys for entry in self._by_object.get(key, ())]
        return [entry for entry in found if entry.address.server in ("", address.server)]

    def _open_at(self, address: Address) -> list[FollowedObject]:
        """Return the open entries for an object and the subresource in `address`."""
        about = self._about(address)
        return [one for one in about if one.state in OPEN and one.may_be_in(address.subresource)]

    def _find(self, address: Address, policy: FollowUpPolicy) -> FollowedObject | None:
        """Return the entry that this policy's owner has for exactly this address, if any."""
        for entry in self._by_object.get(_object_key(address), ()):
            if entry.policy.owner is policy.owner and (
                entry.address == address or entry.address.key == address.key  # `key` is slower.
            ):
                return entry
        return None

    def _make_room(self) -> bool:
        """If the table is full, evict the oldest closed entry. Return False if all are open."""
        if len(self._entries) >= MAX_ENTRIES:
            if not self._closed:
                return False
            self._remove(next(iter(self._closed)))
        return True

    def _add(
        self, conflict: LocatedConflict, policy: FollowUpPolicy, origin: Origin, now: float
    ) -> FollowedObject:
        self._alarm.set(now + policy.within)  # First, as it raises if no thread can be started.
        if (newest := next(reversed(self._entries), None)) and newest.policy == policy:
            policy = newest.policy  # Share one tuple, to save memory.
        address = conflict.address
        entry = FollowedObject(address, policy, origin, now, conflict.mark, conflict.blind_spot)
        self._entries[entry] = None
        self._by_object.add(_object_key(address), entry)
        return entry

    def _reopen(
        self, entry: FollowedObject, policy: FollowUpPolicy, origin: Origin, now: float
    ) -> None:
        """Put an entry that was reported back to WAITING, as its object has conflicted again."""
        self._alarm.set(now + policy.within)
        if entry.state is EntryState.REPORTED:
            entry.since = now
        entry.state, entry.origin = EntryState.WAITING, origin
        del self._closed[entry]

    def _remove(self, entry: FollowedObject) -> None:
        self._entries.pop(entry, None)
        self._closed.pop(entry, None)
        self._set_debts(entry, ())
        self._by_object.discard(_object_key(entry.address), entry)

    def _expire(self, entry: FollowedObject, now: float) -> None:
        """Bring the entry's deadline forward to now."""
        entry.deadline = now
        self._alarm.set(now)

    def _add_debt(
        self, entry: FollowedObject, conflict: LocatedConflict, rerun: Rerun | None
    ) -> None:
        """Record on `entry` what would make up for `conflict`.

        A conflict is often logged first and then raised. The debt of the run that it fails then
        replaces the one from the record.
        """
        key = rerun.run if rerun else conflict.identity
        if rerun:
            self._set_debts(entry, [debt for debt in entry.debts if debt.key != conflict.identity])
        for debt in entry.debts:
            if debt.key == key and debt.met_by == conflict.met_by:
                return
        new = Debt(key, interned(conflict.met_by), rerun is not None and rerun.is_announced)
        debts = [*entry.debts, new]
        if len(debts) > _MAX_DEBTS or (not rerun and len(self._by_debt) >= 2 * MAX_ENTRIES):
            debts = list(dict.fromkeys(Debt(_MERGED, debt.met_by) for debt in debts))
        self._set_debts(entry, debts[:_MAX_DEBTS])

    def _pay(self, entry: FollowedObject, writer: Writer) -> bool:
        """Drop the debts that this write is the retry of. Return whether that settles `entry`.

        An entry with no debts is open only because of a swallowed 409, so it takes the retry of
        that to settle it.
        """
        had_debts = bool(entry.debts)
        self._set_debts(entry, [debt for debt in entry.debts if not writer.retries(debt.met_by)])
        if entry.swallowed_by is not None and writer.retries(entry.swallowed_by):
            entry.swallowed_by = None
        return not entry.debts if had_debts else entry.swallowed_by is None

    def _set_debts(self, entry: FollowedObject, debts: Iterable[Debt]) -> None:
        """Replace the debts of `entry`, and keep the index of their keys in step."""
        old = {debt.key for debt in entry.debts}
        entry.debts = tuple(debts)
        new = {debt.key for debt in entry.debts}
        for key in old - new:
            self._by_debt.discard(key, entry)
        for key in new - old - {_MERGED}:
            self._by_debt.add(key, entry)


def _with_handler(origin: Origin, rerun: Rerun | None) -> Origin:
    """Return `origin` with the id of the kopf handler that has failed, or that is running."""
    handler = rerun.handler if rerun and rerun.handler else RUNNING_HANDLER.get()
    return origin._replace(site=_shared(origin.site), handler=handler and _shared(handler))


@functools.lru_cache(maxsize=256)
def _shared(value: _Shared) -> _Shared:
    """Return a shared copy of `value`, as thousands of entries can come from one line."""
    return value


def _object_key(address: Address) -> tuple[str, str | None, str]:
    return address.resource, address.namespace, address.name


TABLE = FollowUpTable()


class FollowedAttempts:
    """Tells the table how each attempt of one `retry_on_conflict` call ends.

    The instance itself identifies the run, so only a later attempt of that call settles anything.
    """

    def __init__(self, delay: float) -> None:
        self._delay = delay

    def __enter__(self) -> None:
        pass

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if error is None:
            TABLE.succeeded(self)
        else:
            TABLE.failed(error, Rerun(self, self._delay, is_announced=False))
