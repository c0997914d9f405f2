"""Count conflicts in a row, to tell a stuck object from a busy one."""

import math
import time
import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property

from kconflict import _validate
from kconflict._address import Address
from kconflict._concurrency import BoundedMap, Lock

MAX_STREAKS = 30_000

_lock = Lock()  # Shared by all tables.


@dataclass(frozen=True)
class Escalation:
    """Says when conflicts that do not stop become a real failure.

    Conflicts on one object form a streak. Once it has `after` conflicts and has lasted `lasting`
    seconds, one record per `lasting` seconds keeps its ERROR level. A streak ends with a
    successful write, or after `forget_after` quiet seconds. Processors and filters
    that share an `Escalation`, as they share the default one, share its streaks.

    Raises:
        TypeError, ValueError: `after` is not a positive whole number, or a duration is bad.
    """

    after: int = 10
    lasting: float = 60
    forget_after: float = 90

    def __post_init__(self) -> None:
        _validate.count("after", self.after)
        _validate.seconds("lasting", self.lasting, zero=True)
        _validate.seconds("forget_after", self.forget_after)

    @cached_property
    def _streaks(self) -> "Streaks":
        return object_streaks(self.forget_after)

    def __getstate__(self) -> dict[str, object]:
        # Leave the streaks out: they rely on this process's hashes and clock.
        return {name: value for name, value in vars(self).items() if name != "_streaks"}


DEFAULT_ESCALATION = Escalation()


def check_escalation(escalation: object) -> None:
    if escalation is not None and not isinstance(escalation, Escalation):
        raise TypeError("escalation must be a kconflict.Escalation(...), or None to turn it off.")


@dataclass(slots=True)
class StreakCount:
    """Where a streak stands after one more conflict."""

    length: int
    escalated: bool  # Whether the record of this conflict is to stay an error.


NOT_ESCALATED = StreakCount(1, escalated=False)


@dataclass(slots=True)
class _Streak:
    """Conflicts in a row, with no success in between."""

    quiet_since: float  # When it began, or last escalated.
    seen: float  # The time of its last conflict.
    length: int = 0


class Streaks:
    """A bounded, thread-safe table of streaks. When it is full, the longest idle one is evicted."""

    def __init__(self, forget_after: float = math.inf) -> None:
        self._forget_after = forget_after
        # Keyed by the key's hash, so that an entry has a fixed size and keeps nothing alive.
        self._table = BoundedMap[int, _Streak](MAX_STREAKS)

    def add(self, key: Hashable, escalation: Escalation | None = None) -> StreakCount:
        """Count one more conflict for `key`, and return whether its record escalates."""
        slot = hash(key)
        with _lock:
            now = time.monotonic()
            streak = self._table.get(slot)
            if streak is None or now - streak.seen > self._forget_after:
                self._table.put(slot, streak := _Streak(quiet_since=now, seen=now))
            else:
                self._table.move_to_end(slot)
            streak.seen = now
            streak.length += 1
            escalated = (
                escalation is not None
                and streak.length >= escalation.after
                and now - streak.quiet_since >= escalation.lasting
            )
            if escalated:
                streak.quiet_since = now
            return StreakCount(streak.length, escalated)

    def __len__(self) -> int:
        return len(self._table)

    def end(self, key: Hashable) -> None:
        with _lock:
            self._table.pop(hash(key), None)


_object_streaks: weakref.WeakSet[Streaks] = weakref.WeakSet()


def object_streaks(forget_after: float = math.inf) -> Streaks:
    """Return a new table that is keyed by `streak_key`, and that `end_streaks` reaches."""
    streaks = Streaks(forget_after)
    with _lock:
        _object_streaks.add(streaks)
    return streaks


def add_to_streak(escalation: Escalation | None, key: Hashable) -> StreakCount:
    """Count a conflict in the table that belongs to `escalation`. With None, count nothing."""
    return escalation._streaks.add(key, escalation) if escalation else NOT_ESCALATED


def streak_key(address: Address) -> tuple[str | None, ...]:
    """Return the key of an object's streak. Its subresource is None if the request was not seen."""
    subresource = address.subresource if address.server else None
    return address.resource, address.namespace, address.name, subresource


def end_streaks(address: Address) -> None:
    """End the object's streaks in every table, because a write has shown that it is not stuck."""
    resource, namespace, name, _ = key = streak_key(address)
    # A conflict whose request was not seen has no subresource, and perhaps no namespace.
    keys = key, (resource, namespace, name, None), (resource, None, name, None)
    with _lock:
        for streaks in list(_object_streaks):
            if streaks:
                for key in keys:
                    streaks.end(key)
