"""One entry of the follow-up's table: what has happened to an object since its conflict."""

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

# An object is stuck at `_STUCK_AFTER` conflicts without a write, unless they all came in one burst.
# `_BURST` is the length of a burst, as a share of `retry_within`.
_STUCK_AFTER, _BURST = 10, 2 / 3


@dataclass(slots=True)
class FollowUpPolicy:
    """The options of the filter, processor or `install()` that has downgraded a conflict."""

    owner: object  # The `DowngradePolicy`. Its entries are dropped when it is undone.
    within: float  # The user's `retry_within`.
    escalation: Escalation | None


class EntryState(Enum):
    """Whether an entry still waits for a retry, and what the user has been told of it."""

    WAITING = auto()  # The entry will be reported at its deadline.
    ESCALATED = auto()  # A record has stayed an ERROR, so no report is needed.
    # After its report, an entry is closed. It stays only to count further conflicts.
    WARNED = auto()  # The report was a WARNING.
    REPORTED = auto()  # The report was an ERROR.


OPEN = (EntryState.WAITING, EntryState.ESCALATED)


class Debt(NamedTuple):
    """One conflict that nothing has made up for yet.

    It is paid by a write from the code in `met_by`, or by the success of the run in `key`.
    """

    # The run that the conflict has failed. If it has failed none so far, the conflict's identity.
    key: Hashable
    met_by: CallPath
    is_announced: bool = False  # kopf or the guard has scheduled the run again.


@dataclass(slots=True, eq=False)
class FollowedObject:
    """An object, or one subresource of it, with downgraded conflicts that await their retry."""

    address: Address
    policy: FollowUpPolicy
    origin: Origin  # Where its report goes.
    since: float  # The time of the first conflict, or of the last ERROR.
    mark: Mark  # The moment of the last 409, and whether a watch was open then.
    blind_spot: Finding | None  # Why no retry could be seen. None if one could.
    state: EntryState = EntryState.WAITING
    deadline: float = 0  # By the monotonic clock.
    debts: tuple[Debt, ...] = ()  # Most entries have one, so a set would be wasteful.
    logged: int = 1  # How many of its conflicts were logged.
    unlogged: int = 0  # How many 409s it has met since the last record.
    # The line that met the last 409, if that was neither logged nor retried, and failed no run.
    swallowed_by: CallPath | None = None
    is_create: bool = False  # One of its conflicts refused a create.
    was_requested: bool = False  # Read, or written in another subresource, since the last 409.
    other_write: int = 0  # The moment of the last write that did not settle it, or 0.

    def note_logged(self, conflict: LocatedConflict) -> None:
        """Take in a logged conflict, and what happened between its 409 and its record."""
        self.unlogged, self.swallowed_by = 0, None
        if conflict.other_write > self.other_write:
            self.other_write = conflict.other_write
        self.is_create |= conflict.is_create
        if conflict.blind_spot is None:
            self.blind_spot = None
        if conflict.mark.moment >= self.mark.moment:  # Records can come out of order.
            self.mark, self.was_requested = conflict.mark, conflict.was_requested

    def extend(self, deadline: float) -> None:
        """Move the deadline to a later time. The alarm learns of that when it next rings."""
        if deadline > self.deadline:
            self.deadline = deadline

    def owes(self, key: Hashable) -> bool:
        return any(debt.key == key for debt in self.debts)

    def has_just_escalated(self, escalation: Escalation | None, now: float) -> bool:
        """Return whether a record stayed an ERROR within the last `escalation.lasting` seconds."""
        pause = escalation.lasting if escalation else 0
        return self.state is EntryState.ESCALATED and now - self.since < pause

    def is_stuck(self, conflicts: int, now: float) -> bool:
        """Return whether this many conflicts with no write amount to a real failure.

        Every further conflict moves the deadline, so without this rule an object that conflicts for
        ever would never be reported.
        """
        within, escalation = self.policy.within, self.policy.escalation
        past_burst = now - self.since - within * _BURST
        if conflicts < _STUCK_AFTER or past_burst < 0:
            return False
        # An ESCALATED entry has had its ERROR, so it waits `escalation.lasting` seconds longer.
        is_paced = escalation is not None and past_burst < escalation.lasting
        return self.state is EntryState.WAITING or not is_paced

    def finding(self, now: float) -> Finding:
        """Return the level and the reason for this entry's report. The first rule to apply wins."""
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
        """Whether kopf or the guard has scheduled every retry, so that a restart makes it too."""
        return bool(self.debts) and all(debt.is_announced for debt in self.debts)

    @property
    def was_deleted_with_the_rest(self) -> bool:
        """Whether the process has deleted the object's whole collection since the conflict."""
        return not self.is_create and lists.was_emptied(self.address, self.mark)

    def may_be_in(self, subresource: str) -> bool:
        """Return whether the refused write was to `subresource`. If it was not seen, assume so."""
        return not self.address.server or self.address.subresource == subresource
