"""The `rival` of the user's own gets in just before a write, or before its last read."""

from kconflict.testing._check.case import Case
from kconflict.testing._check.disturbances.base import REPEAT_WITH
from kconflict.testing._check.disturbances.before_last_read import BeforeLastRead
from kconflict.testing._check.disturbances.rival_edit import RivalEdit
from kconflict.testing._rival import Edit


class UsersRival(RivalEdit):
    def edits(self) -> tuple[Edit, ...]:
        return (self.users_rival,) if self.users_rival else ()

    def describe(self, case: Case) -> str:
        return "Your rival got in just before the write."

    def how_to_repeat(self, case: Case) -> str:
        name = getattr(self.users_rival, "__name__", "")
        keyword = f"rival={name if name.isidentifier() else 'rival'}"
        return f"{REPEAT_WITH} {self.call(case, keyword)}"


class UsersRivalBeforeLastRead(BeforeLastRead):
    def edits(self) -> tuple[Edit, ...]:
        return (self.users_rival,) if self.users_rival else ()

    def describe(self, case: Case) -> str:
        return "Your rival got in just before the program's last read."
