"""Notice that we and another manager keep overwriting one field, each with a value of its own.

Both read before they write, so they rarely conflict, and nothing else would show it.
"""

import json
import logging
import math
import time
from collections import OrderedDict
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from kconflict._address import Target
from kconflict._concurrency import Lock
from kconflict._json.encode import Json, canonical
from kconflict._json.pointer import ABSENT, Path, pointer_to, steps, value_at
from kconflict._own_log import log
from kconflict._writes.change import Change
from kconflict._writes.rivals import owners_of

IN_A_ROW = 5
PERIOD = 300.0  # Between two warnings for one object.
FORGET_AFTER = 3600.0
MAX_ENTRIES = 10_000
_FIELDS_PER_WRITE = 100


class _Last(NamedTuple):
    value: int
    times: int
    at: float


_lock = Lock()
# Hashes only: of an object and a field, and of what we last wrote there.
_fields: OrderedDict[int, _Last] = OrderedDict()
_warned: OrderedDict[int, float] = OrderedDict()


def note(target: Target, change: Change, written: Json) -> None:
    """We have made `change`, and it had an effect."""
    now, subject = time.monotonic(), hash((target.identity, written["metadata"].get("uid")))
    for field, (value, path) in islice(_written_fields(change).items(), _FIELDS_PER_WRITE):
        if _count(hash((subject, field)), hash(value), now) < IN_A_ROW:
            continue
        rivals = _rivals(change.before, written, path)
        if rivals and _is_due(subject, now):
            log(
                logging.WARNING,
                "Another manager keeps changing a field that this process keeps setting",
                target=str(target),
                field=pointer_to(path),
                rival=", ".join(sorted(rivals)),
            )


def _written_fields(change: Change) -> dict[Path, tuple[str, Path]]:
    """What was written to each field, and exactly where. A list is one field: indexes shift."""
    fields: dict[Path, tuple[str, Path]] = {}
    for operation in change.operations:
        exact = steps(operation["path"])
        field = change.field_of(operation)
        if field != exact:
            earlier, first = fields.get(field, ("", exact))
            fields[field] = earlier + json.dumps(operation, sort_keys=True), first
            continue
        for leaf in (
            *_leaves(value_at(change.before, field), field),
            *_leaves(operation.get("value", ABSENT), field),
        ):
            value = value_at(change.after, leaf)
            fields[leaf] = "" if value is ABSENT else canonical(value), leaf
    return fields


def _leaves(value: Any, path: Path) -> Iterator[Path]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(item, (*path, key))
    elif value is not ABSENT:
        yield path


def _count(field: int, value: int, now: float) -> int:
    """How many of our writes to the field in a row were this value."""
    with _lock:
        last = _fields.pop(field, None)
        times = last.times if last and last.value == value and now - last.at < FORGET_AFTER else 0
        _put(_fields, field, _Last(value, times + 1, now))
    return times + 1


def _rivals(before: Json, written: Json, path: Path) -> set[str]:
    ours, owners = owners_of(written, path), owners_of(before, path)
    if owners:
        return owners - ours
    # Nobody owns a field that was removed. Whoever else wrote last is the best guess.
    entries = before["metadata"].get("managedFields") or ()
    others = [entry for entry in entries if entry.get("manager") not in (None, *ours)]
    last = max((entry.get("time") or "" for entry in others), default="")
    return {entry["manager"] for entry in others if (entry.get("time") or "") == last}


def _is_due(subject: int, now: float) -> bool:
    with _lock:
        is_due = now - _warned.get(subject, -math.inf) >= PERIOD
        if is_due:
            _put(_warned, subject, now)
    return is_due


def _put(table: OrderedDict[int, Any], key: int, value: object) -> None:
    table[key] = value
    table.move_to_end(key)
    if len(table) > MAX_ENTRIES:
        table.popitem(last=False)
