"""What becomes of a record of harmless conflicts: it is downgraded and followed, or escalated."""

import logging
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

from kconflict import _checks, _telemetry
from kconflict._follow_up import watch
from kconflict._follow_up.followed import FollowUpPolicy
from kconflict._follow_up.refusals import locate, whereabouts
from kconflict._follow_up.report import Origin
from kconflict._follow_up.table import TABLE, Rerun
from kconflict._logs import kopf_lines
from kconflict._logs.chains import FoundConflict
from kconflict._logs.entry import LogEntry
from kconflict._logs.harmless import harmless_conflicts
from kconflict._recognise.kinds import ConflictInfo
from kconflict._streaks import (
    DEFAULT_ESCALATION,
    Escalation,
    StreakCount,
    add_to_streak,
    check_escalation,
    streak_key,
)

_LEVELS = {"debug": logging.DEBUG, "info": logging.INFO, "warning": logging.WARNING}


class Decision(NamedTuple):
    """This is the verdict on a record of harmless conflicts: downgrade it, unless they escalate."""

    conflict: ConflictInfo
    streak: StreakCount

    @property
    def downgrade(self) -> bool:
        return not self.streak.escalated

    @property
    def fields(self) -> dict[str, object]:
        fields: dict[str, object] = {
            "conflict_resource": self.conflict.resource,
            "conflict_name": self.conflict.name,
        }
        if self.streak.escalated:
            fields["conflict_count"] = self.streak.length
        return fields


class FailedRun(NamedTuple):
    """This is a run of a kopf handler or a guard's key that conflicts have failed."""

    rerun: Rerun
    streak: StreakCount | None = None  # If the run has one of its own, with its own escalation.
    escalation: Escalation | None = None


class DowngradePolicy:
    """A policy has the options of a processor, a filter or `install()`, and decides by them."""

    def __init__(self) -> None:
        self.configure()

    def configure(
        self,
        level: str | int = "debug",
        match_text: bool = True,
        escalation: Escalation | None = DEFAULT_ESCALATION,
        retry_within: float | None = 120,
    ) -> None:
        """Replace all options. If one is bad, raise and change nothing."""
        name = logging.getLevelName(level) if isinstance(level, int) else level
        if not isinstance(name, str) or name.lower() not in _LEVELS:
            raise ValueError(f'level must be "debug", "info" or "warning"; got {level!r}.')
        if not isinstance(match_text, bool):
            raise TypeError(f"match_text must be True or False, not {type(match_text).__name__}.")
        if isinstance(escalation, Mapping):  # A dictConfig in YAML or JSON can give no more.
            escalation = Escalation(**{k: v for k, v in escalation.items() if k != "()"})
        check_escalation(escalation)
        if retry_within is not None:
            _checks.seconds("retry_within", retry_within)
        self.level_name = name.lower()
        self.level = _LEVELS[self.level_name]
        self.match_text = match_text
        self.escalation = escalation
        self.retry_within = retry_within

    def watch(self) -> None:
        """Start before the first conflict, so that its request is seen."""
        if self.retry_within is not None:
            watch.start(self)

    def decide(self, entry: LogEntry, origin: Callable[[], Origin]) -> Decision | None:
        """None leaves the record as it is."""
        # conflict_count marks a record that was escalated on its way here.
        if entry.fields.get("keep_level") or "conflict_count" in entry.fields:
            return None
        run = None
        if not kopf_lines.is_from_kopf(entry):
            found = harmless_conflicts(entry, match_text=self.match_text)
            if self.retry_within is not None and _is_nameless_text(found):
                return None
        elif (line := kopf_lines.read(entry, match_text=self.match_text)) is None:
            return None
        else:
            found, run = line.found, FailedRun(line.rerun, *line.streak)
        return self.count_and_follow(found, entry.fields, origin, run) if found else None

    def count_and_follow(
        self,
        found: list[FoundConflict],
        fields: Mapping[str, object],
        origin: Callable[[], Origin],
        run: FailedRun | None,
    ) -> Decision | None:
        """Count each conflict, and await its retry. None if there is no room to."""
        if self.retry_within is not None:
            watch.keep_up(self)
        rerun, own_streak, escalation = run or (None, None, self.escalation)
        follow_up = FollowUpPolicy(
            self, self.retry_within or 0, escalation if own_streak else self.escalation
        )
        decisions: dict[Hashable, Decision] = {}
        for conflict, error, caught in found:
            located = locate(conflict, error, caught, fields)
            key = streak_key(located.address) if located else (origin().site, *whereabouts(fields))
            if key not in decisions:
                streak: StreakCount | None = own_streak or add_to_streak(self.escalation, key)
                if streak and located and follow_up.within:
                    if not located.address.server:
                        watch.mend(self)
                    streak = TABLE.follow(located, follow_up, streak, rerun, origin)
                if streak is None:
                    return None
                decisions[key] = Decision(conflict, streak)
        for decision in decisions.values():
            if decision.streak.escalated:
                _telemetry.count_escalation(decision.conflict.resource)
                return decision
        decision = next(iter(decisions.values()))
        _telemetry.count_downgrade(decision.conflict.resource)
        return decision


def _is_nameless_text(found: list[FoundConflict]) -> bool:
    """Return whether there is no exception, and a text names no object whose retry to wait for."""
    for one in found:
        if one.error is not None:
            return False
    return not all(one.conflict.resource and one.conflict.name for one in found)


# It has the options of install(), and decides for whatever has none of its own.
DEFAULT_POLICY = DowngradePolicy()
