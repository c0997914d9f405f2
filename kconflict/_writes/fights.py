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
PERIOD = 300.0  # Between two warnings for one object.
FORGET_AFTER = 3600.0
MAX_ENTRIES = 10_000
_FIELDS_PER_WRITE = 100


Field = tuple[Hashable, ...]


class _Leaf(NamedTuple):
    """A leaf is one scalar of an object, with its value as text."""

    path: Path
    value: str


class _LastWrite(NamedTuple):
    """This is what this process last wrote to one field."""

    value: int  # Its hash.
    times: int  # In a row.
    at: float


_lock = Lock()
# Hashes only: of an object and a field, and of what we last wrote there.
_fields = BoundedMap[int, _LastWrite](MAX_ENTRIES)
_warned = BoundedMap[int, float](MAX_ENTRIES)  # When, by object.


def note(address: Address, change: Change, written: Json) -> None:
    """We have made `change`, and it had an effect."""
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
        old, new = (
            dict(_leaves(value_at(side, path), path, path))
            for side in (change.before, change.after)
        )
        for field in old | new:
            if field not in old or field not in new or old[field].value != new[field].value:
                yield field, old.get(field), new.get(field)


def _leaves(value: Any, path: Path, field: Field) -> Iterator[tuple[Field, _Leaf]]:
    """`field` is like `path`, but names an element by its key or its value, as indexes shift."""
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
    """How many of our writes to the field in a row were this value."""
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
