"""A rival gets in before the read that gives a write its version."""

from kconflict.testing._check.case import Case
from kconflict.testing._check.disturbances.base import Advice
from kconflict.testing._check.disturbances.label import marks_for
from kconflict.testing._check.disturbances.rival_edit import OLD_COPY, RivalEdit
from kconflict.testing._check.steps import Step
from kconflict.testing._rival import Edit


class BeforeLastRead(RivalEdit):
    def edits(self) -> tuple[Edit, ...]:
        fitted = {edit.route for edit in self.write.fitting_edits}
        marks = (mark for mark in marks_for(self.write) if mark.route not in fitted)
        return (*marks, *self.write.fitting_edits)

    def step(self) -> Step | None:
        is_guarded = self.write.has_version and self.write.method != "DELETE"
        return _last_of_several_reads(self.write, self.earlier) if is_guarded else None

    def describe(self, case: Case) -> str:
        return f"Just before the program's last read, a rival {self.deeds(case)}."

    def advice(self, case: Case) -> Advice:
        return OLD_COPY if case.write.status < 300 else super().advice(case)

    def how_to_repeat(self, case: Case) -> str:
        return (
            "To repeat it, `load` that change between the program's last two reads of the object."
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
        is_own = step.is_write_to(write.target) and step.status < 300
        if last_read and (is_read or (is_own and step.is_create)):
            return last_read
        if is_read:
            last_read = step
        elif is_own and step.fields:
            unchanged -= step.fields
            if write.fields and not unchanged:
                break
    return None
