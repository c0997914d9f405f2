"""Pick the rivals that fit each write, and the runs that a disturbed run is compared with."""

from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

from kconflict._json.diff import Path
from kconflict.testing._check.edits import ADD_LABEL, ADD_TO_STATUS
from kconflict.testing._check.intrusion import CreateToCopy, Intrusion, Timing
from kconflict.testing._check.snapshot import ObjectName
from kconflict.testing._check.steps import BY_THE_TEST, Step
from kconflict.testing._kinds import CRDS
from kconflict.testing._rival import Edit


class Race(Enum):
    """The ways in which a write is disturbed."""

    LABEL = auto()  # A rival adds a label just before the write, and marks a status too.
    USERS_RIVAL = auto()
    SAME_FIELDS = auto()  # A rival changes what a write without a version changes.
    BEFORE_LAST_READ = auto()  # The same edits, before the read that gives a write its version.
    CREATED_FIRST = auto()
    LOST_ANSWER = auto()


class Trial(NamedTuple):
    """One race for one write of the first run."""

    write: Step
    race: Race
    intrusion: Intrusion
    has_fixed_name: bool  # False if the object has another name in each run.

    def simpler(self) -> list["Trial"]:
        """Return the trials to make if the program cannot digest this one's edits at all."""
        edits = self.intrusion.edits
        parts: list[tuple[Edit, ...]]
        if len(edits) > 1:
            parts = [(edit,) for edit in edits]
        else:
            parts = [()] if edits == (ADD_LABEL,) and self.race is Race.LABEL else []
        return [self._replace(intrusion=self.intrusion._replace(edits=part)) for part in parts]


def trials_for(
    write: Step, earlier: list[Step], users_rival: Edit | None, *, has_fixed_name: bool
) -> Iterator[Trial]:
    """Yield the trials for a write of the first run, which came after the `earlier` steps."""

    def before(step: Step, *edits: Edit) -> Intrusion:
        return Intrusion(Timing.BEFORE, step.key, write.target, edits)

    def trial(race: Race, intrusion: Intrusion) -> Trial:
        return Trial(write, race, intrusion, has_fixed_name)

    if write.is_create:
        if has_fixed_name and _was_looked_for(write.target, earlier):
            yield trial(Race.CREATED_FIRST, before(write)._replace(create=True))
        lost = Intrusion(Timing.IN_PLACE_OF_ANSWER, write.key, write.target)
        yield trial(Race.LOST_ANSWER, lost)
        return
    marks = (ADD_LABEL, *(ADD_TO_STATUS if write.at.subresource == "status" else ()))
    yield trial(Race.LABEL, before(write, *marks))
    if users_rival:
        yield trial(Race.USERS_RIVAL, before(write, users_rival))
    if not write.has_version:
        if write.fitting_edits:
            yield trial(Race.SAME_FIELDS, before(write, *write.fitting_edits))
    elif write.method != "DELETE" and (read := _last_of_several_reads(write, earlier)):
        fitted = {edit.route for edit in write.fitting_edits}
        edits = (*(mark for mark in marks if mark.route not in fitted), *write.fitting_edits)
        yield trial(Race.BEFORE_LAST_READ, before(read, *edits))


def _was_looked_for(target: ObjectName, earlier: list[Step]) -> bool:
    """Tell whether the program has read an object, or has learnt from an edit that it is absent."""
    return any(
        step.is_read_of(target)
        or (step.target == target and step.method in ("PUT", "PATCH") and step.status == 404)
        for step in earlier
    )


def _last_of_several_reads(write: Step, earlier: list[Step]) -> Step | None:
    """Return the last read before a write, if the program may also hold an older copy.

    A copy does not count if the program has since changed every field that this write changes. It
    would then undo its own work even without a rival.
    """
    last_read = None
    unchanged = set(write.fields)
    for step in reversed(earlier):
        is_read = step.is_read_of(write.target) and step.status == 200
        is_own = step.target == write.target and step.is_write and step.status < 300
        if last_read and (is_read or (is_own and step.is_create)):
            return last_read
        if is_read:
            last_read = step
        elif is_own and step.fields:
            unchanged -= step.fields
            if write.fields and not unchanged:
                break
    return None


def rival_first(trial: Trial, earlier: list[Step], touched: set[Path]) -> Intrusion:
    """Return the plan to make the trial's edits before the program can see the object.

    That is when it is made, or when the test last loads the `touched` fields over it.
    """
    origins = [
        step.key
        for step in earlier
        if step.target == trial.write.target
        and (step.created_uid or (step.method == BY_THE_TEST and step.fields & touched))
    ]
    return trial.intrusion._replace(timing=Timing.WITHIN, step=origins[-1] if origins else None)


def rival_earlier(
    trial: Trial, earlier: list[Step], touched: set[Path], status: int
) -> Intrusion | None:
    """Return the plan to make the rival's edits after the program's last change of those fields.

    That races with nothing if the program then reads them again, or if its write is guarded, which
    shows in the `status` that the write got. Otherwise there is no such plan.
    """
    next_read = None
    for step in reversed(earlier):
        if step.is_read_of(trial.write.target):
            next_read = step
        elif step.is_write and step.target == trial.write.target and step.fields & touched:
            if next_read:
                return trial.intrusion._replace(step=next_read.key)
            after = trial.intrusion._replace(timing=Timing.AFTER, step=step.key)
            return after if status == 422 else None
    return None


def rival_after(trial: Trial) -> Intrusion:
    """Return the plan to make the trial's edits just after its write, as the program runs on."""
    return trial.intrusion._replace(timing=Timing.AFTER, step=trial.write.key)


def created_from_the_start(trial: Trial, earlier: list[Step], create: CreateToCopy) -> Intrusion:
    """Return the plan to create the object as early as it can be there.

    That is when its namespace, its CRD and its owner exist, and the test has deleted any old one.
    """
    resource, namespace, _ = trial.write.target
    containers = {ObjectName("namespaces", None, namespace or ""), ObjectName(CRDS, None, resource)}
    needed = [
        step.key
        for step in earlier
        if (step.method, step.target) == (BY_THE_TEST, trial.write.target)
        or (step.created_uid and step.target in containers)
        or (step.created_uid and step.created_uid.encode() in create.request.body)
    ]
    return Intrusion(Timing.WITHIN, needed[-1] if needed else None, trial.write.target, (), create)
