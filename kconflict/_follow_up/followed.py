"""One entry of the table: what is known of an object's conflicts, and what that amounts to."""

from collections.abc import Hashable
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from kconflict._address import Address
from kconflict._follow_up import lists
from kconflict._follow_up.lists import Mark
from kconflict._follow_up.refusals import LocatedConflict
from kconflict._follow_up.report import Finding, Origin
from kconflict._stack import CallPath
from kconflict._streaks import Escalation

# An object is stuck at this many conflicts without a write, unless they all came in one burst:
# within this share of `retry_within`.
_STUCK_AFTER, _BURST = 10, 2 / 3


class FollowUpPolicy(NamedTuple):
    """This says who follows a conflict, and for how long."""

    owner: object  # Undoing it drops its entries.
    within: float  # The user's `retry_within`.
    escalation: Escalation | None


class EntryState(Enum):
    """This says whether an entry still waits, and what the user has heard of it."""

    WAITING = auto()  # It will be reported at its deadline.
    ESCALATED = auto()  # A record has stayed an ERROR, so its deadline has nothing to add.
    # After its report, an entry stays only to count, in case the object conflicts again.
    WARNED = auto()
    REPORTED = auto()


OPEN = (EntryState.WAITING, EntryState.ESCALATED)


class Debt(NamedTuple):
    """A conflict that is not made up for yet. A write by `met_by` pays it, as does its run."""

    # The run that it failed, whose success pays it. If it has failed none so far, its own identity.
    key: Hashable
    met_by: CallPath
    is_announced: bool = False  # The next process would take its run up, if this one ends.


@dataclass(slots=True, eq=False)
class FollowedObject:
    """This is an entry of the table: an object whose downgraded conflicts no write has followed."""

    address: Address
    policy: FollowUpPolicy
    origin: Origin  # Where its report goes.
    since: float  # The time of the first conflict, or of the last ERROR.
    mark: Mark  # That of the last 409.
    blind_spot: Finding | None  # Why a retry would not be seen, if that is so of every conflict.
    state: EntryState = EntryState.WAITING
    deadline: float = 0
    debts: tuple[Debt, ...] = ()  # Most entries have one, so a set would be wasteful.
    logged: int = 1  # How many of its conflicts were logged.
    unlogged: int = 0  # How many 409s it has met since the last record.
    # The line that met the last 409, if that was neither logged nor retried, and failed no run.
    swallowed_by: CallPath | None = None
    is_create: bool = False  # One of its conflicts refused a create.
    was_requested: bool = False  # Since the last 409, though not in a way that settles it.
    other_write: int = 0  # The moment of the last write that did not settle it, or 0.

    def note_logged(self, conflict: LocatedConflict) -> None:
        self.unlogged, self.swallowed_by = 0, None
        if conflict.other_write > self.other_write:
            self.other_write = conflict.other_write
        self.is_create |= conflict.is_create
        if conflict.blind_spot is None:
            self.blind_spot = None
        if conflict.mark.moment >= self.mark.moment:  # Else it was logged after a later one came.
            self.mark, self.was_requested = conflict.mark, conflict.was_requested

    def extend(self, deadline: float) -> None:
        """The alarm is set for an earlier time already, and is set again when it has rung."""
        if deadline > self.deadline:
            self.deadline = deadline

    def owes(self, key: Hashable) -> bool:
        return any(debt.key == key for debt in self.debts)

    def has_just_escalated(self, escalation: Escalation | None, now: float) -> bool:
        pause = escalation.lasting if escalation else 0
        return self.state is EntryState.ESCALATED and now - self.since < pause

    def is_stuck(self, conflicts: int, now: float) -> bool:
        _, within, escalation = self.policy
        past_burst = now - self.since - within * _BURST
        if conflicts < _STUCK_AFTER or past_burst < 0:
            return False
        # After an ERROR, the pace of the next ones is the escalation's to set.
        is_paced = escalation is not None and past_burst < escalation.lasting
        return self.state is EntryState.WAITING or not is_paced

    def finding(self, now: float) -> Finding:
        if self.blind_spot:
            return self.blind_spot
        if self.other_write and self.is_stuck(max(self.logged, self.unlogged + 1), now):
            return Finding.OTHER_WRITE
        if self.is_stuck(self.unlogged + 1, now):
            return Finding.STUCK
        if self.other_write > self.mark.moment:
            return Finding.OTHER_WRITE
        if self.was_requested:
            return Finding.READ
        if found := lists.finding(self.address, self.mark):
            return found
        return Finding.NO_RERUN if self.is_left_to_the_next_process else Finding.NOTHING

    @property
    def may_have_been_written(self) -> bool:
        """Whether other code has written the object, or a write could have gone unseen."""
        return self.other_write > 0 or self.blind_spot is Finding.UNWATCHED

    @property
    def is_left_to_the_next_process(self) -> bool:
        return bool(self.debts) and all(debt.is_announced for debt in self.debts)

    @property
    def was_deleted_with_the_rest(self) -> bool:
        return not self.is_create and lists.was_emptied(self.address, self.mark)

    def may_be_in(self, subresource: str) -> bool:
        return not self.address.server or self.address.subresource == subresource
