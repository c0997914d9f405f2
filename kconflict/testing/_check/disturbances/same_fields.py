"""A rival changes the fields that a write without a version changes, just before it."""

from kconflict.testing._check.disturbances.rival_edit import RivalEdit
from kconflict.testing._rival import Edit


class SameFields(RivalEdit):
    def edits(self) -> tuple[Edit, ...]:
        return () if self.write.has_version else self.write.fitting_edits
