"""Compare what several runs have left, field by field.

A field has to end as it would if the rival had come first or last. Say that a counter starts at 0,
the program adds 1, and the rival adds 10:

    undisturbed    rival last    rival first    disturbed
    1              11            11             1            the rival's edit is lost

A program that sets the counter to 1 without reading it has 1 under "rival first" too, and passes.

Two more things are acceptable. One is what the field has when the rival comes between two steps of
the program, where it races with nothing. The other is any value at all, if the field varies among
the undisturbed runs, so long as the program has written it.
"""

from collections.abc import Iterator, Mapping, Sequence
from enum import Enum, auto
from itertools import groupby
from typing import Any, NamedTuple

from kconflict._json.diff import ABSENT, child, same
from kconflict._json.encode import canonical
from kconflict.testing._check.line_up import Part, line_up, parts_of
from kconflict.testing._check.snapshot import ObjectName, Snapshot


class Role(Enum):
    """Says where a version of the objects comes from."""

    UNDISTURBED = auto()
    RIVAL_LAST = auto()  # An undisturbed run, with the rival's edit made afterwards.
    RIVAL_FIRST = auto()
    RIVAL_BETWEEN = auto()  # The rival came during the run, but not in a race.
    DISTURBED = auto()
    UNWRITTEN = auto()  # The objects as the test loaded them, or as the trial's write found one.


Snapshots = Mapping[Role, Sequence[Snapshot]]


class Version(NamedTuple):
    """One of the runs that have a role."""

    role: Role
    number: int
    is_earlier: bool = False  # The run as it was at its last wait before the rival came.

    @property
    def is_outcome(self) -> bool:
        """Whether this version is compared. The others only show what a run has written."""
        return self.role is not Role.UNWRITTEN and not self.is_earlier


class Fate(Enum):
    """How a field or an object differs, in the words of a finding."""

    MISSING = "is missing"
    EXTRA = "is extra"
    CHANGED = "is changed"
    RIVAL_UNDONE = "was written by the rival, and that is gone"


class Field(NamedTuple):
    """One field on which the runs do not agree, with its value in each of them.

    For a whole object or an element of a list, the value only says whether it is there.
    """

    object: ObjectName
    pointer: str  # Empty for the whole object.
    values: Mapping[Version, Any]
    has_varying_siblings: bool = False  # The number of parts beside it varies from run to run.

    def of(self, *roles: Role) -> list[Any]:
        return [self.values[version] for version in self._versions(roles)]

    def has_stayed(self, *roles: Role) -> list[bool]:
        """Return for each run whether the field still has the value that it had earlier."""
        earlier = (one._replace(is_earlier=True) for one in self._versions(roles))
        return [
            value is not ABSENT and same(value, self.values.get(version, ABSENT))
            for value, version in zip(self.of(*roles), earlier, strict=True)
        ]

    def varies_in(self, role: Role) -> bool:
        values = self.of(role)
        return not all(same(values[0], other) for other in values[1:])

    def _versions(self, roles: Sequence[Role]) -> list[Version]:
        return [one for one in self.values if one.role in roles and not one.is_earlier]


def fields_that_differ(
    snapshots: Snapshots, initial: Snapshot, earlier: Snapshots | None = None
) -> Iterator[Field]:
    """Yield each field that is not the same in all the snapshots. `initial` fills their gaps.

    `earlier` has the same runs as they were at their last wait before the rival came.
    """
    versions = {
        Version(role, number, is_earlier): snapshot
        for is_earlier, by_role in ((False, snapshots), (True, earlier or {}))
        for role in Role
        for number, snapshot in enumerate(by_role.get(role, ()))
    }
    names = sorted({name for snapshot in versions.values() for name in snapshot}, key=str)
    for _, group in groupby(names, lambda name: name.resource):
        parts: dict[Version, list[Part]] = {version: [] for version in versions}
        for name in group:
            for version, snapshot in versions.items():
                if saved := snapshot.get(name, initial.get(name)):
                    parts[version].append(Part("", name, saved.fields))
        yield from _walk_parts(parts, None, "", are_elements=True)


def _walk_parts(
    parts: Mapping[Version, list[Part]],
    name: ObjectName | None,
    pointer: str,
    *,
    are_elements: bool,
) -> Iterator[Field]:
    """Walk the parts of one container. Elements and objects can be missing as a whole."""
    undisturbed, last = (
        [version for version in parts if version.role is role and version.is_outcome]
        for role in (Role.UNDISTURBED, Role.RIVAL_LAST)
    )
    count_varies = len({len(parts[version]) for version in undisturbed}) > 1
    for row in line_up(parts, (undisturbed, last)):
        shown = next((row[v] for v in row if v.role is Role.DISTURBED), next(iter(row.values())))
        owner: Any = name or shown.identity
        path = child(pointer, shown.step) if name else ""
        if are_elements:
            if any(version not in row for version in parts if version.is_outcome):
                yield Field(owner, path, {v: v in row or ABSENT for v in parts}, count_varies)
            yield from _walk(Field(owner, path, {v: row[v].value for v in parts if v in row}))
        else:
            values = {v: row[v].value if v in row else ABSENT for v in parts}
            yield from _walk(Field(owner, path, values, count_varies))


def _walk(field: Field) -> Iterator[Field]:
    """Yield the field itself if its values differ, or else the fields within it that do."""
    values = [value for version, value in field.values.items() if version.is_outcome]
    if all(same(values[0], other) for other in values[1:]):
        return
    shapes = {type(value) for value in values if value is not ABSENT}
    is_empty = not any(value for value in values if value is not ABSENT)
    if shapes not in ({dict}, {list}) or is_empty or _is_only_reordered(field):
        yield field
        return
    shape = shapes.pop()
    containers = {
        v: value if type(value) is shape else shape() for v, value in field.values.items()
    }
    for inner in _walk_parts(
        parts_of(containers), field.object, field.pointer, are_elements=shape is list
    ):
        is_new_here = field.has_varying_siblings and all(
            value is ABSENT for value in field.of(Role.UNDISTURBED)
        )
        yield inner._replace(has_varying_siblings=True) if is_new_here else inner


def _is_only_reordered(field: Field) -> bool:
    """Tell whether the program's whole work on a list is to reorder it. Else order is ignored."""
    return any(
        isinstance(old, list)
        and isinstance(new, list)
        and not same(old, new)
        and sorted(map(canonical, old)) == sorted(map(canonical, new))
        for old in field.of(Role.UNWRITTEN)
        for new in field.of(Role.UNDISTURBED)[:1]
    )


def fate_of(field: Field, disturbed_runs: int) -> Fate | None:
    """Say what is wrong with a field, if something is in every one of the disturbed runs."""
    disturbed, last = field.of(Role.DISTURBED), field.of(Role.RIVAL_LAST)
    if len(disturbed) < disturbed_runs or not field.of(Role.RIVAL_LAST, Role.RIVAL_FIRST):
        return None  # The object or the element around it is missing or extra as a whole.
    if any(_is_acceptable(value, field) for value in disturbed):
        return None
    if _is_touched_by_rival(field) and _is_among(
        disturbed[0], field.of(Role.UNDISTURBED) or [ABSENT]
    ):
        return Fate.RIVAL_UNDONE
    if disturbed[0] is ABSENT:
        return Fate.MISSING
    return Fate.EXTRA if all(value is ABSENT for value in last or [ABSENT]) else Fate.CHANGED


def _is_acceptable(value: Any, field: Field) -> bool:
    undisturbed = field.of(Role.UNDISTURBED)
    if _is_among(value, field.of(Role.RIVAL_LAST, Role.RIVAL_FIRST)):
        return True
    # A program may react to the rival's edit, or build on it between two writes of its own.
    # But a field of the rival's that shows no trace of its edit is never excused.
    if _is_among(value, field.of(Role.RIVAL_BETWEEN)):
        return not (_is_touched_by_rival(field) and _is_among(value, undisturbed or [ABSENT]))
    if field.varies_in(Role.UNDISTURBED) or field.varies_in(Role.RIVAL_LAST):
        # A time or a random value may be anything, so long as it was written.
        if _misses_a_rewrite(field):
            return False
        is_unwritten = value is ABSENT or _is_among(value, field.of(Role.UNWRITTEN))
        return not is_unwritten or _is_among(value, undisturbed)
    if value is ABSENT:
        return False
    if field.has_varying_siblings and all(one is ABSENT for one in undisturbed):
        return True
    # It may also be a time or a random value that is written only when there is a rival.
    with_rival = field.of(Role.RIVAL_FIRST, Role.RIVAL_BETWEEN)
    return field.varies_in(Role.DISTURBED) and any(
        one is not ABSENT and not _is_among(one, undisturbed) for one in with_rival
    )


def _misses_a_rewrite(field: Field) -> bool:
    """Tell whether the field has been written again in every run but the disturbed ones."""
    others = field.has_stayed(Role.UNDISTURBED, Role.RIVAL_FIRST, Role.RIVAL_BETWEEN)
    return all(field.has_stayed(Role.DISTURBED)) and not any(others)


def _is_touched_by_rival(field: Field) -> bool:
    """Tell whether the rival's edit touches this field."""
    last, undisturbed = field.of(Role.RIVAL_LAST), field.of(Role.UNDISTURBED)
    return len(last) != len(undisturbed) or not all(map(same, last, undisturbed))


def _is_among(value: Any, others: list[Any]) -> bool:
    return any(same(value, other) for other in others)
