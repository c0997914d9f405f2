"""Gather the runs of one trial, and say how they differ from what they should have left."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple

from kconflict._json.diff import ABSENT, Path, steps
from kconflict.testing._check import compare
from kconflict.testing._check.compare import Fate, Field, Role, Snapshots
from kconflict.testing._check.edits import ADD_LABEL, changed_fields
from kconflict.testing._check.run import Run, paired_waits
from kconflict.testing._check.snapshot import ObjectName, ObjectReader, Snapshot
from kconflict.testing._check.steps import Step

_END = -1


class Difference(NamedTuple):
    """One way in which the disturbed runs ended differently."""

    object: ObjectName
    pointer: str
    fate: Fate
    wait: int | None  # The number of the last `wait_until_quiet` to show it, if the end does not.


@dataclasses.dataclass(eq=False)
class Case:
    """A trial with its runs. More are added for as long as it looks like a finding."""

    planned: Step  # The write of the first run that is disturbed.
    reader: ObjectReader
    undisturbed: list[Run]  # The check's own list, which goes on growing.
    disturbed: list[Run]
    rival_first: Run | None = None  # The rival came first, or the object was there from the start.
    between: list[Run] = dataclasses.field(default_factory=list)
    rival_after: Run | None = None  # The one of `between` with the rival just after the write.
    first_wait: int = 0  # The runs are not compared at earlier waits than this.

    @property
    def write(self) -> Step:
        """The trial's write as the first disturbed run made it, if it made it."""
        steps = (step for step in self.disturbed[0].steps if step.key == self.planned.key)
        return next(steps, self.planned)

    @functools.cached_property
    def touched(self) -> set[Path]:
        """The fields that the rival changed."""
        if (made := self.disturbed[0].made_edits) is None:
            return set()
        name = self.planned.target
        before, after = (self.reader.comparable(name, one) for one in (made.before, made.after))
        return set(changed_fields(before, after))

    @property
    def has_raised(self) -> bool:
        """Whether the race makes the scenario raise, and not the rival's edit as such."""
        is_the_edit = self.rival_first and self.rival_first.error
        return all(run.error for run in self.disturbed) and not is_the_edit

    def is_suspect(self) -> bool:
        if not all(run.was_disturbed for run in self.disturbed):
            return False
        return self.has_raised or bool(self.differences())

    def differences(self) -> list[Difference]:
        found: dict[object, Difference] = {}
        for moment, field in self._fields():
            if fate := compare.fate_of(field, len(self.disturbed)):
                wait = None if moment == _END else moment + 1
                difference = Difference(field.object, field.pointer, fate, wait)
                found.setdefault((field.object, field.pointer, fate), difference)
        return sorted(found.values(), key=lambda one: str(one.object))

    def reached_differences(self) -> list[Difference]:
        """Return the differences, without what comes after the point where the scenario raised."""
        first = self.undisturbed[0]
        later = first.steps[len(first.steps_reached_by(self.disturbed[0])) :]
        changed = {
            (step.target, path)
            for step in later
            if step.method != "GET"
            # A create or a delete changes the whole object.
            for path in (step.fields if step.fields and not step.created_uid else [()])
        }

        def is_changed_later(one: Difference) -> bool:
            path = steps(one.pointer)
            return any((one.object, path[:length]) in changed for length in range(len(path) + 1))

        return [one for one in self.differences() if not is_changed_later(one)]

    def is_another_writes_fault(self) -> bool:
        """Tell whether all the same goes wrong when the rival comes just after the write."""
        if self.rival_after is None or self.has_raised:
            return False
        after = dataclasses.replace(self, disturbed=[self.rival_after], between=[])
        return set(self.differences()) <= set(after.differences())

    def erases_label(self) -> bool:
        """Tell whether the program removed the rival's label, and did so with no race too."""
        return self.rival_first is not None and any(
            field.pointer == ADD_LABEL.pointer
            and ABSENT not in field.of(Role.RIVAL_LAST)
            and field.of(Role.RIVAL_FIRST, Role.DISTURBED)[:2] == [ABSENT, ABSENT]
            and self._has_edited_object(self.rival_first, moment)
            for moment, field in self._fields()
        )

    def _fields(self) -> Iterator[tuple[int, Field]]:
        """Yield the fields that differ at the end, and then at each wait since the rival came."""
        waits = paired_waits(run for runs in self._runs().values() for run in runs)
        since = max(run.snapshots_before for run in self.disturbed)
        earlier = self._left_by_runs(since - 1) if 0 < since <= waits else None
        for moment in (_END, *reversed(range(max(since, self.first_wait), waits))):
            snapshots = self._snapshots(moment)
            for field in compare.fields_that_differ(snapshots, self.reader.initial, earlier):
                yield moment, field

    def _snapshots(self, moment: int) -> Snapshots:
        write = self.planned
        found = {ObjectName.of(write.at): write.object_before} if write.object_before else {}
        return {
            **self._left_by_runs(moment),
            Role.RIVAL_LAST: [self._with_rival_last(run, moment) for run in self.undisturbed],
            Role.UNWRITTEN: [self.undisturbed[0].loaded | found],
        }

    def _runs(self) -> dict[Role, list[Run]]:
        return {
            Role.UNDISTURBED: self.undisturbed,
            Role.RIVAL_FIRST: [self.rival_first] if self.rival_first else [],
            Role.RIVAL_BETWEEN: self.between,
            Role.DISTURBED: self.disturbed,
        }

    def _left_by_runs(self, at: int) -> Snapshots:
        return {role: [run.snapshots[at] for run in runs] for role, runs in self._runs().items()}

    def _with_rival_last(self, run: Run, moment: int) -> Snapshot:
        snapshot, made = run.snapshots[moment], self.disturbed[0].made_edits
        name = run.keys.name_of(self.planned.target)
        saved = snapshot.get(name, self.reader.initial.get(name))
        # An object that was deleted has taken the rival's edit with it, rightly.
        is_edited = self.touched and self._has_edited_object(self.disturbed[0], moment)
        if not (made and is_edited and saved and saved.original):
            return snapshot
        return snapshot | {name: self.reader.saved(name, made.made_on(saved.original))}

    def _has_edited_object(self, run: Run, moment: int) -> bool:
        saved = run.snapshots[moment].get(run.keys.name_of(self.planned.target))
        made = run.made_edits
        return bool(saved and made and saved.uid == made.after["metadata"]["uid"])
