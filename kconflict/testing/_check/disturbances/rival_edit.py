"""What the disturbances share in which a rival edits the object of the write."""

import itertools
from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Self

from kconflict.testing._check.case import Case
from kconflict.testing._check.compare import Fate
from kconflict.testing._check.disturbances.base import REPEAT_WITH, USE_A_REF, Advice, Disturbance
from kconflict.testing._check.edits import ADD_LABEL, FieldEdit
from kconflict.testing._check.intrusion import Intrusion, Timing
from kconflict.testing._check.run import Intruder, Run
from kconflict.testing._check.runner import Runner
from kconflict.testing._check.steps import BY_THE_TEST, Step
from kconflict.testing._rival import Edit

_NO_VERSION = Advice(
    "this write has no resourceVersion, and was worked out from an earlier read.",
    f"{USE_A_REF}, also in place of a kopf handler's `patch`. Or send the version that was "
    "read, and read again after a conflict.",
)
OLD_COPY = Advice(
    "the program sent an old copy of the object with a new resourceVersion.",
    f"{USE_A_REF}, or apply the edit to the object that was read last.",
)
_NOT_RETRIED = Advice(
    "nothing retries the conflict.", f"{USE_A_REF}, or read the object again and repeat the edit."
)
_DROPPED = _NOT_RETRIED._replace(
    cause="the write was refused, and was not made again before the scenario ended."
)
_RETRY_EXACTLY = "Retry exactly the read, the edit and the write that conflicted."
_REPEATED = Advice("the retry repeated a step that had already taken effect.", _RETRY_EXACTLY)
_INEXACT_RETRY = Advice(
    "the write was dropped, or its retry repeated or left out a step.", _RETRY_EXACTLY
)


@dataclass
class RivalEdit(Disturbance):
    """A rival edits the object. Each field has to end as if it had come first or last."""

    fewer_edits: tuple[Edit, ...] | None = None  # These replace `edits` in a simpler trial.

    @abstractmethod
    def edits(self) -> tuple[Edit, ...]: ...

    def step(self) -> Step | None:
        """Return the step before which the rival gets in, if there is one that fits."""
        return self.write

    @property
    def plan(self) -> Intrusion:
        edits, step = self.edits() if self.fewer_edits is None else self.fewer_edits, self.step()
        return Intrusion(Timing.BEFORE, step.key if step else None, self.write.target, edits)

    def fits(self) -> bool:
        return not self.write.is_create and bool(self.step() and self.edits())

    def start(self, run: Run) -> Intruder:
        return self.plan(run)

    def simpler(self) -> list[Self]:
        edits = self.plan.edits
        return [replace(self, fewer_edits=(one,)) for one in edits if len(edits) > 1]

    def add_controls(self, case: Case, runner: Runner) -> bool:
        def run_between(plan: Intrusion | None) -> bool:
            """Add a run in which the rival races with nothing, if the case still needs one."""
            if not (plan and case.is_suspect()):
                return True
            run = runner.run(plan, waits_for_retry=self.waits_for_retry(case))
            if is_digested := runner.has_digested(run):
                case.between.append(run)
            return is_digested or not run.error

        if (made := case.disturbed[0].made_edits) and made.has_changed_anything:
            first = runner.run_once(replace(self._first(case), edits=made.edits))
            if not runner.has_digested(first):
                return False
            case.rival_first = first
        if case.touched:
            if not run_between(self._after_last_change(case)):
                return False
            if not case.has_raised:
                count = len(case.between)
                run_between(replace(self.plan, timing=Timing.AFTER, step=self.write.key))
                case.rival_after = next(iter(case.between[count:]), None)
        return True

    def _first(self, case: Case) -> Intrusion:
        """Return the plan to make the edits before the program can see the object.

        That is when it is made, or when the test last loads the rival's fields over it.
        """
        origins = [
            step.key
            for step in case.disturbed[0].steps_before
            if step.target == self.write.target
            and (step.created_uid or (step.method == BY_THE_TEST and step.fields & case.touched))
        ]
        return replace(self.plan, timing=Timing.WITHIN, step=origins[-1] if origins else None)

    def _after_last_change(self, case: Case) -> Intrusion | None:
        """Return the plan to make the edits after the program's last change of those fields.

        That races with nothing if the program then reads them again, or if its write is guarded,
        which shows in the status that the write got. Otherwise there is no such plan.
        """
        next_read = None
        for step in reversed(self.earlier):
            if step.is_read_of(self.write.target):
                next_read = step
            elif step.is_write_to(self.write.target) and step.fields & case.touched:
                if next_read:
                    return replace(self.plan, step=next_read.key)
                after = replace(self.plan, timing=Timing.AFTER, step=step.key)
                return after if case.write.status == 422 else None
        return None

    def describe(self, case: Case) -> str:
        return f"Just before the write, a rival {self.deeds(case)}."

    def deeds(self, case: Case) -> str:
        return " and ".join(edit.describe() for edit in _own_edits(case)) or "moved the version"

    def advice(self, case: Case) -> Advice:
        write, steps = case.write, case.disturbed[0].steps
        if write.status < 300:
            return _NO_VERSION
        fates = {one.fate for one in case.differences()}
        was_sent_again = any(
            (one.target, one.method) == (write.target, write.method) and one.status < 300
            for one in itertools.dropwhile(lambda step: step is not write, steps)
        )
        if not was_sent_again:
            return _NOT_RETRIED if case.has_raised else _DROPPED
        if Fate.RIVAL_UNDONE in fates:
            return OLD_COPY
        return _REPEATED if case.has_raised or Fate.EXTRA in fates else _INEXACT_RETRY

    def how_to_repeat(self, case: Case) -> str:
        # For a write that was simply refused, a new version is enough.
        is_undone = any(one.fate is Fate.RIVAL_UNDONE for one in case.differences())
        if case.write.status == 409 and not is_undone:
            return f"{REPEAT_WITH} {self.call(case)}"
        if not (codes := [code for edit in _own_edits(case) if (code := edit.as_code())]):
            call = self.call(case, "rival=rival")
            return f"To repeat it, write that edit as a function `rival`, and call: {call}"
        body = codes[0] if len(codes) == 1 else f"({', '.join(codes)})"
        return f"{REPEAT_WITH} {self.call(case, f'rival=lambda o: {body}')}"

    def call(self, case: Case, *keywords: str) -> str:
        aim = self.aim(case, lambda method, status: method != "POST" and status not in (201, 404))
        return f"conflict_next({', '.join([*aim, *keywords])})"


def _own_edits(case: Case) -> list[FieldEdit]:
    """Return those of the check's own edits that the server kept."""
    made, touched = case.disturbed[0].made_edits, case.touched
    return [
        edit
        for edit in (made.edits if made else ())
        if isinstance(edit, FieldEdit)
        and (edit == ADD_LABEL or any(edit.route[: len(path)] == path for path in touched))
    ]
