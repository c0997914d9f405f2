"""Find out which parts of several versions of a map, a list or a collection are the same part.

A list's order does not count, and a name or a key may be generated anew in each run.
"""

import re
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator
from enum import Enum, auto
from typing import Any, NamedTuple

from kconflict.testing._check.noise import without_times


class Version(Enum):
    """A comparison looks at these versions of each object, and lines them up in this order."""

    FIRST = auto()  # The first undisturbed run left this.
    SECOND = auto()  # The second undisturbed run left this.
    BEFORE_RIVAL = auto()  # Only the object that the rival edited has this version and the next.
    AFTER_RIVAL = auto()
    INITIAL = auto()  # The test itself put this there.
    DISTURBED = auto()  # The run with the rival left this.


class Part(NamedTuple):
    """A part is one entry of a map, one element of a list, or one object of a collection."""

    step: str  # This is its key, its index or its name, as a finding shows it.
    identity: str | None  # It keeps this when it is edited. Not every list element has one.
    content: str  # This is its value as text, with the times masked.
    value: Any


Row = dict[Version, Part]  # This is one part, in each version that has it.


def line_up(parts: dict[Version, list[Part]], is_copy: Callable[[Part], bool]) -> list[Row]:
    """`is_copy` tells a part that stems from the rival, and must not hide a missing one."""
    rows: list[Row] = []
    # The rival met a part that was not finished yet. What it became says more about which it is.
    became = {one.identity: one.value for one in parts.get(Version.DISTURBED, ()) if one.identity}
    for version in Version:
        left = parts.get(version, [])
        left = _place_equal(rows, version, left, lambda part: (part.identity, part.content))
        left = _place_equal(rows, version, left, lambda part: part.identity)
        copies = [part for part in left if version is Version.DISTURBED and is_copy(part)]
        looks = became if version is Version.BEFORE_RIVAL else {}
        left = _place_similar(rows, version, [part for part in left if part not in copies], looks)
        left += _place_copies(rows, copies)
        rows += [{version: part} for part in left]
    if any((Version.FIRST in row) != (Version.SECOND in row) for row in rows):
        # The number of parts varies by itself, so one more means nothing.
        return [row for row in rows if row.keys() - {Version.INITIAL, Version.DISTURBED}]
    return rows


def _place_equal(
    rows: list[Row], version: Version, parts: list[Part], key: Callable[[Part], Hashable]
) -> list[Part]:
    """Put each part into a free row that has its key. Returns the others."""
    by_key: dict[Hashable, deque[Row]] = defaultdict(deque)
    for row in rows:
        for one in {key(part) for part in row.values()} - {None}:
            by_key[one].append(row)
    left = []
    for part in parts:
        candidates = by_key[key(part)]
        while candidates and version in candidates[0]:
            candidates.popleft()
        if candidates:
            candidates[0][version] = part
        else:
            left.append(part)
    return left


def _place_similar(
    rows: list[Row], version: Version, parts: list[Part], looks: dict[str, Any]
) -> list[Part]:
    """Put each part into the free row that it most resembles, if any may be its own.

    `looks` has, by identity, values to go by in place of the parts' own.
    """
    free = [row for row in rows if version not in row] if parts else []
    theirs = [{leaf for part in row.values() for leaf in _leaves(part.value)} for row in free]
    pairs = []
    for index, part in enumerate(parts):
        ours = set(_leaves(looks.get(part.identity or "", part.value)))
        for place, row in enumerate(free):
            shared = len(ours & theirs[place])
            if _may_belong(part, version, row, resembles=shared > 0):
                pairs.append((-shared, len(theirs[place]), index, place))
    left = dict(enumerate(parts))
    for *_, index, place in sorted(pairs):
        if index in left and version not in free[place]:
            free[place][version] = left.pop(index)
    return list(left.values())


def _place_copies(rows: list[Row], copies: list[Part]) -> list[Part]:
    """A copy is the rival's own part, edited; or one of the program's that has only grown."""
    rivals = [row for row in rows if Version.FIRST not in row]
    left = []
    for part in _place_similar(rivals, Version.DISTURBED, copies, {}):
        free = (row for row in rows if Version.FIRST in row and Version.DISTURBED not in row)
        if row := next((one for one in free if _words(one[Version.FIRST]) <= _words(part)), None):
            row[Version.DISTURBED] = part
        else:
            left.append(part)
    return left


def _words(part: Part) -> set[str]:
    return set(re.findall(r"\w+", f"{part.identity} {part.content}"))


def _may_belong(part: Part, version: Version, row: Row, *, resembles: bool) -> bool:
    if version is Version.SECOND:
        return True  # What each undisturbed run alone has is one part that varies.
    first, second = row.get(Version.FIRST), row.get(Version.SECOND)
    is_nameless = part.identity is None and all(one.identity is None for one in row.values())
    if first and second and version is not Version.INITIAL:
        name_varies = first.identity != second.identity
        value_varies = is_nameless and first.content != second.content
        # What the rival adds is new, however much it looks like a part that varies.
        if (name_varies or value_varies) and version is not Version.AFTER_RIVAL:
            return True
    if version is Version.AFTER_RIVAL and Version.BEFORE_RIVAL not in row:
        return False
    return is_nameless and resembles


def _leaves(value: Any, path: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for key, child in value.items():
            yield from _leaves(child, f"{path}/{key}")
    elif isinstance(value, list):
        for child in value:
            yield from _leaves(child, path)
    else:
        yield path, without_times(repr(value))
