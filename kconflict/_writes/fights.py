"""Notice that we and another manager keep overwriting one field, each with a value of its own.

Both read before they write, so they rarely conflict, and nothing else would show it.
"""

import logging
import math
import time
from collections.abc import Hashable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from kconflict._address import Address
from kconflict._concurrency import BoundedMap, Lock
from kconflict._json.diff import ABSENT, Change, Path, pointer_to, value_at
from kconflict._json.encode import Json, canonical
from kconflict._json.rebase import merge_key
from kconflict._own_log import log
from kconflict._writes.rivals import owners_of

IN_A_ROW = 5
PERIOD = 300.0  # The seconds between two warnings for one object.
FORGET_AFTER = 3600.0
MAX_ENTRIES = 10_000
_FIELDS_PER_WRITE = 100


Field = tuple[Hashable, ...]


class _Leaf(NamedTuple):
    """One scalar of an object, with its value as text."""

    path: Path
    value: str


class _LastWrite(NamedTuple):
    """What this process last wrote to one field."""

    value: int  # The value's hash.
    times: int  # How many times in a row that value was written.
    at: float


_lock = Lock()
# The last write to each field, by the hash of the object and the field. No contents are kept.
_fields = BoundedMap[int, _LastWrite](MAX_ENTRIES)
_warned = BoundedMap[int, float](MAX_ENTRIES)  # The time of the last warning, by the object's hash.


def note(address: Address, change: Change, written: Json) -> None:
    """Record a change that had an effect, and warn if it is part of a fight."""
    now, subject = time.monotonic(), hash((address.identity, written["metadata"].get("uid")))
    for field, old, new in islice(_changed_leaves(change), _FIELDS_PER_WRITE):
        if _count(hash((subject, field)), hash(new and new.value), now) < IN_A_ROW:
            continue
        ours = owners_of(written, new.path) if new else set()
        # The server does not record who has removed a field, and a Scale shows no owners.
        is_recorded = written.get("kind") != "Scale"
        rivals = owners_of(change.before, old.path) - ours if old and is_recorded else {"unknown"}
        if rivals and _is_due(subject, now):
            log(
                logging.WARNING,
                "Another manager keeps changing a field that this process keeps setting",
                target=str(address),
                field=pointer_to(next(leaf.path for leaf in (new, old) if leaf)),
                rival=", ".join(sorted(rivals)),
            )


def _changed_leaves(change: Change) -> Iterator[tuple[Field, _Leaf | None, _Leaf | None]]:
    for path in change.paths:
        old = dict(_leaves(value_at(change.before, path), path, path))
        new = dict(_leaves(value_at(change.after, path), path, path))
        for field in old | new:
            if field not in old or field not in new or old[field].value != new[field].value:
                yield field, old.get(field), new.get(field)


def _leaves(value: Any, path: Path, field: Field) -> Iterator[tuple[Field, _Leaf]]:
    """Yield each scalar in `value` with a key that is stable between versions of the object.

    The key is like the path, but names a list's element by its merge key or value, as indexes
    shift.
    """
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(item, (*path, key), (*field, key))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            name = merge_key(item) or canonical(item)
            yield from _leaves(item, (*path, str(index)), (*field, name))
    elif value is not ABSENT:
        yield field, _Leaf(path, repr(value))


def _count(field: int, value: int, now: float) -> int:
    """Record a write to a field, and return how many in a row have had this value."""
    with _lock:
        last = _fields.get(field)
        times = last.times if last and last.value == value and now - last.at < FORGET_AFTER else 0
        _fields.put(field, _LastWrite(value, times + 1, now))
    return times + 1


def _is_due(subject: int, now: float) -> bool:
    with _lock:
        is_due = now - _warned.get(subject, -math.inf) >= PERIOD
        if is_due:
            _warned.put(subject, now)
    return is_due


def forget() -> None:
    """Forget every write so far. `check_conflicts` calls this when it has put the objects back."""
    with _lock:
        _fields.clear()
