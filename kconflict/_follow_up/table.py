"""The downgraded conflicts that still wait for their retry."""

import logging
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kconflict._address import Address
from kconflict._clients.registry import answer_of
from kconflict._concurrency import Lock, in_forked_child
from kconflict._follow_up import refusals
from kconflict._follow_up.alarm import Alarm
from kconflict._follow_up.refusals import Place, Sighting
from kconflict._follow_up.report import Origin, Report
from kconflict._recognise.classify import classify
from kconflict._streaks import Escalation, Tally, end_streaks

MAX_ENTRIES = 10_000
_MAX_EACH = 100  # The runs, and the loose 409s, of one entry. Past that, only a write settles it.
# An object is stuck at this many conflicts without a write, unless they all came in one burst:
# within this share of `retry_within`.
_STUCK_AFTER, _BURST = 10, 2 / 3
_TOO_MANY = object()


class Retry(NamedTuple):
    """The run that a conflict failed: a handler's on one object, a guard key's, or one call's."""

    run: Hashable
    delay: float = 0
    announced: bool = True  # So the next process takes it up, if this one ends.


class Terms(NamedTuple):
    """Who follows a conflict, and for how long."""

    owner: object
    within: float
    escalation: Escalation | None


@dataclass(slots=True, eq=False)
class _Entry:
    place: Place
    terms: Terms
    since: float  # The first conflict, or the last ERROR.
    origin: Origin | None = None  # None once reported. The entry then only keeps the count.
    deadline: float = 0
    conflicts: int = 0
    unlogged: int = 0  # The 409s since the last record.
    swallowed: bool = False  # The last 409 was not logged, and has failed no run.
    certain: bool = False
    touched: bool = False
    told: int = logging.NOTSET  # The level at which the user has heard of it.
    # The logged 409s that have failed no run, so that only a write makes up for them.
    loose: tuple[object, ...] = ()
    runs: dict[Hashable, bool] = field(default_factory=dict)  # And whether each was announced.


_lock = Lock()
_entries: dict[_Entry, None] = {}
_reported: dict[_Entry, None] = {}  # These make room, oldest first.
_by_object: dict[tuple[object, ...], list[_Entry]] = {}
_by_run: dict[Hashable, list[_Entry]] = {}
_by_loose: dict[object, _Entry] = {}


def follow(
    seen: Sighting, terms: Terms, tally: Tally, retry: Retry | None, origin: Callable[[], Origin]
) -> Tally | None:
    """Wait for the retry of a conflict. Returns whether it escalates; None if it does not fit."""
    if seen.retried:
        return tally
    with _lock:
        if _alarm.exited:
            return None
        now = time.monotonic()
        # A conflict that was logged and then raised is one conflict.
        entry = _by_loose.get(seen.identity) if retry else None
        if entry is None:
            if (entry := _find(seen.place, terms) or _add(seen.place, terms, now)) is None:
                return None
            entry.conflicts += 1
        elif entry.told and terms.escalation and now - entry.since < terms.escalation.lasting:
            tally = Tally(tally.length, escalated=False)  # It has had its ERROR.
        if entry.origin is None:
            tally = _reopen(entry, tally, origin(), now)
        entry.unlogged, entry.swallowed, entry.touched = 0, False, seen.touched
        entry.certain |= seen.certain
        if retry:
            _tie(entry, seen.identity, retry)
        else:
            _add_loose(entry, seen.identity)
        _extend(entry, now + terms.within + (retry.delay if retry else 0))
        if not tally.escalated and _is_stuck(entry, entry.conflicts, now):
            tally = Tally(entry.conflicts, escalated=True)
        if tally.escalated:
            entry.since, entry.told = now, logging.ERROR
        return tally


class Attempts:
    """Around each attempt of a call. A later one settles what an earlier one logged and raised."""

    def __init__(self, delay: float) -> None:
        self._delay = delay

    def __enter__(self) -> None:
        pass

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if error is None:
            succeeded(self)
        elif _by_object and (conflict := classify(error)):
            while error.__cause__ is not None and answer_of(error) is None:
                error = error.__cause__
            if seen := refusals.locate(conflict, error, {}):
                self._failed(seen)

    def _failed(self, seen: Sighting) -> None:
        with _lock:
            for entry in _open_at(seen.place):
                if entry.swallowed or seen.identity in entry.loose:
                    entry.swallowed = False
                    _tie(entry, seen.identity, Retry(self, announced=False))
                    _extend(entry, time.monotonic() + entry.terms.within + self._delay)


def succeeded(run: Hashable) -> None:
    if run in _by_run:
        with _lock:
            for entry in _by_run.pop(run, ()):
                entry.runs.pop(run, None)
                if not (entry.runs or entry.loose or entry.swallowed):
                    _remove(entry)


def wrote(address: Address, subresource: str) -> None:
    """An `ObjectRef` write ended well, or found nothing to do."""
    requested(_place_of(address, subresource), wrote=True)


def read(address: Address) -> None:
    requested(_place_of(address, ""), wrote=False)


def requested(place: Place, *, wrote: bool) -> None:
    """The object was read, or written successfully."""
    refusals.requested(place, wrote=wrote)
    if wrote:
        end_streaks(place.resource, place.namespace, place.name, place.subresource)
    if _by_object:
        with _lock:
            for entry in _about(place):
                if wrote and entry.place.subresource in (None, place.subresource):
                    _remove(entry)
                else:
                    entry.touched = True


def refused(place: Place, *, is_create: bool) -> None:
    """A further 409 shows that something retries, even if it is not logged."""
    with _lock:
        now = time.monotonic()
        for entry in _open_at(place):
            entry.unlogged += 1
            if not is_create:  # Code branches on AlreadyExists.
                entry.swallowed, entry.touched, entry.certain = True, False, True
            if _is_stuck(entry, entry.unlogged + 1, now):
                entry.deadline = now
                _alarm.set(now)
            else:
                _extend(entry, now + entry.terms.within)


def forget(owner: object = None) -> None:
    """Drop the entries of `owner`, or all."""
    with _lock:
        for entry in list(_entries):
            if owner is None or entry.terms.owner is owner:
                _remove(entry)


def _place_of(address: Address, subresource: str) -> Place:
    server = refusals.server_of(address.server)
    return Place(server, address.resource, address.namespace, address.name, subresource)


def _about(place: Place) -> list[_Entry]:
    """The entries for an object, with those that do not know its server or its namespace."""
    keys = {place[1:4], (place.resource, None, place.name)}
    found = [entry for key in keys for entry in _by_object.get(key, ())]
    return [entry for entry in found if entry.place.server in (None, place.server)]


def _open_at(place: Place) -> list[_Entry]:
    subresources = (None, place.subresource)
    return [one for one in _about(place) if one.origin and one.place.subresource in subresources]


def _find(place: Place, terms: Terms) -> _Entry | None:
    for entry in _by_object.get(place[1:4], ()):
        if entry.place == place and entry.terms.owner is terms.owner:
            return entry
    return None


def _add(place: Place, terms: Terms, now: float) -> _Entry | None:
    if len(_entries) >= MAX_ENTRIES:
        if not _reported:
            return None
        _remove(next(iter(_reported)))
    _alarm.set(now + terms.within)
    entry = _Entry(place, terms, since=now)
    _entries[entry] = None
    _by_object.setdefault(place[1:4], []).append(entry)
    return entry


def _reopen(entry: _Entry, tally: Tally, origin: Origin, now: float) -> Tally:
    if entry.told == logging.ERROR:  # The deadline reports this object, so escalation need not.
        entry.since, tally = now, Tally(tally.length, escalated=False)
    entry.origin, entry.told = origin, logging.NOTSET
    _reported.pop(entry, None)
    return tally


def _extend(entry: _Entry, deadline: float) -> None:
    if deadline > entry.deadline:
        entry.deadline = deadline
        _alarm.set(deadline)


def _is_stuck(entry: _Entry, conflicts: int, now: float) -> bool:
    _, within, escalation = entry.terms
    # After an ERROR, the pace of the next ones is the escalation's to set.
    pause = escalation.lasting if escalation and entry.told else 0
    return conflicts >= _STUCK_AFTER and now - entry.since >= within * _BURST + pause


def _add_loose(entry: _Entry, identity: object) -> None:
    if identity in entry.loose or _TOO_MANY in entry.loose:
        return
    if identity is _TOO_MANY or len(entry.loose) >= _MAX_EACH or len(_by_loose) >= MAX_ENTRIES:
        _drop_loose(entry, *entry.loose)
        entry.loose = (_TOO_MANY,)
    else:
        entry.loose += (identity,)
        _by_loose[identity] = entry


def _drop_loose(entry: _Entry, *identities: object) -> None:
    entry.loose = tuple(one for one in entry.loose if one not in identities)
    for identity in identities:
        if _by_loose.get(identity) is entry:
            del _by_loose[identity]


def _tie(entry: _Entry, identity: object, retry: Retry) -> None:
    _drop_loose(entry, identity)
    if retry.run not in entry.runs:
        if len(entry.runs) >= _MAX_EACH:
            _add_loose(entry, _TOO_MANY)
            return
        _by_run.setdefault(retry.run, []).append(entry)
    entry.runs[retry.run] = retry.announced


def _untie(entry: _Entry) -> None:
    _drop_loose(entry, *entry.loose)
    while entry.runs:
        _unlist(_by_run, entry.runs.popitem()[0], entry)


def _remove(entry: _Entry) -> None:
    _entries.pop(entry, None)
    _reported.pop(entry, None)
    _untie(entry)
    _unlist(_by_object, entry.place[1:4], entry)


def _unlist(index: dict[Any, list[_Entry]], key: Hashable, entry: _Entry) -> None:
    if others := [one for one in index.pop(key, ()) if one is not entry]:
        index[key] = others


def _close(entry: _Entry) -> Report | None:
    """The report of an entry whose time is up. None if an escalation has said it all."""
    if entry.origin is None or entry.told:
        _remove(entry)
        return None
    doubt = None
    if not entry.certain:
        doubt = "only its text was seen, so a retry would not be"
    elif entry.touched and not _is_stuck(entry, entry.unlogged + 1, time.monotonic()):
        doubt = "the object was only read again, or written through another subresource"
    report = Report(entry.place, entry.origin, doubt)
    entry.origin, entry.told = None, logging.WARNING if doubt else logging.ERROR
    _untie(entry)
    _reported[entry] = None
    return report


def _report(is_due: Callable[[_Entry], bool]) -> None:
    with _lock:
        reports = [_close(entry) for entry in list(_entries) if entry.origin and is_due(entry)]
        waiting = [entry.deadline for entry in list(_entries) if entry.origin]
        if waiting:
            _alarm.set(min(waiting))
    for report in filter(None, reports):
        report.send()


def report_overdue() -> None:
    now = time.monotonic()
    _report(lambda entry: entry.deadline <= now)


def _report_at_exit() -> None:
    now = time.monotonic()
    _report(lambda entry: entry.deadline <= now or not _is_announced(entry))


def _is_announced(entry: _Entry) -> bool:
    return bool(entry.runs) and all(entry.runs.values()) and not entry.loose


_alarm = Alarm(report_overdue, _report_at_exit)
in_forked_child(forget)  # They are the parent's to report.
