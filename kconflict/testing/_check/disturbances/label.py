"""A rival adds a label just before a write, and marks a status too."""

import dataclasses
from typing import Self

from kconflict.testing._check.disturbances.rival_edit import RivalEdit
from kconflict.testing._check.edits import ADD_LABEL, ADD_TO_STATUS, FieldEdit
from kconflict.testing._check.steps import Step
from kconflict.testing._rival import Edit


class Label(RivalEdit):
    def edits(self) -> tuple[Edit, ...]:
        return marks_for(self.write)

    def simpler(self) -> list[Self]:
        if self.plan.edits == (ADD_LABEL,):  # With no edit, the object's version still moves.
            return [dataclasses.replace(self, fewer_edits=())]
        return super().simpler()


def marks_for(write: Step) -> tuple[FieldEdit, ...]:
    return (ADD_LABEL, *(ADD_TO_STATUS if write.at.subresource == "status" else ()))
