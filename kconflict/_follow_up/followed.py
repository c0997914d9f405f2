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
    # What has to happen for it to be settled without a write. Each is a run that has to succeed, or
    # a logged 409 that has failed no run so far. Most entries have one, so a set would be wasteful.
    owed: tuple[Hashable, ...] = ()
    announced: tuple[Hashable, ...] = ()  # Those of the runs that a next process would take up.
    logged: int = 1  # How many of its conflicts were logged.
    unlogged: int = 0  # How many 409s it has met since the last record.
    is_swallowed: bool = False  # The last 409 was not logged, and has failed no run.
    is_create: bool = False  # One of its conflicts refused a create.
    was_requested: bool = False  # Since the last 409, though not in a way that settles it.

    def note_logged(self, conflict: LocatedConflict) -> None:
        self.unlogged, self.is_swallowed = 0, False
        self.is_create |= conflict.is_create
        if conflict.blind_spot is None:
            self.blind_spot = None
        if conflict.mark.moment >= self.mark.moment:  # Else it was logged after a later one came.
            self.mark, self.was_requested = conflict.mark, conflict.was_requested

    def extend(self, deadline: float) -> None:
        """The alarm is set for an earlier time already, and is set again when it has rung."""
        if deadline > self.deadline:
            self.deadline = deadline

    def strike(self, paid: Hashable) -> None:
        self.owed = tuple(key for key in self.owed if key != paid)
        self.announced = tuple(key for key in self.announced if key != paid)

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
        if self.is_stuck(self.unlogged + 1, now):
            return Finding.STUCK
        if self.was_requested:
            return Finding.READ
        if found := lists.finding(self.address, self.mark):
            return found
        return Finding.NO_RERUN if self.is_left_to_the_next_process else Finding.NOTHING

    @property
    def is_left_to_the_next_process(self) -> bool:
        return 0 < len(self.announced) == len(self.owed)

    @property
    def was_deleted_with_the_rest(self) -> bool:
        return not self.is_create and lists.was_emptied(self.address, self.mark)

    def may_be_in(self, subresource: str) -> bool:
        return not self.address.server or self.address.subresource == subresource
