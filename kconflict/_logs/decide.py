"""What becomes of a record of harmless conflicts: it is downgraded and followed, or escalated."""

import logging
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

from kconflict import _checks, _telemetry
from kconflict._follow_up import table, watch
from kconflict._follow_up.refusals import locate, whereabouts
from kconflict._follow_up.report import Origin
from kconflict._follow_up.table import Retry, Terms
from kconflict._logs import kopf_lines
from kconflict._logs.chains import Found
from kconflict._logs.entry import Entry
from kconflict._logs.harmless import harmless_conflicts
from kconflict._recognise.kinds import ConflictInfo
from kconflict._streaks import (
    DEFAULT_ESCALATION,
    Escalation,
    Tally,
    add_to_streak,
    check_escalation,
)

_LEVELS = {"debug": logging.DEBUG, "info": logging.INFO, "warning": logging.WARNING}


class Decision(NamedTuple):
    conflict: ConflictInfo
    tally: Tally

    @property
    def downgrade(self) -> bool:
        return not self.tally.escalated

    @property
    def fields(self) -> dict[str, object]:
        fields: dict[str, object] = {
            "conflict_resource": self.conflict.resource,
            "conflict_name": self.conflict.name,
        }
        if self.tally.escalated:
            fields["conflict_count"] = self.tally.length
        return fields


class Failure(NamedTuple):
    """A run that conflicts failed. `tally` is given if the run has a streak of its own."""

    retry: Retry
    tally: Tally | None = None
    escalation: Escalation | None = None


class Judge:
    """The options that the processor, the filter and `install()` share, and their effect."""

    retry_within: float | None = 120  # Also of one that release 1.0.0 pickled.

    def __init__(
        self,
        level: str | int = "debug",
        match_text: bool = True,
        escalation: Escalation | None = DEFAULT_ESCALATION,
        retry_within: float | None = 120,
    ) -> None:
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

    def decide(self, entry: Entry, origin: Callable[[], Origin]) -> Decision | None:
        """None leaves the record as it is."""
        # conflict_count marks a record that was escalated on its way here.
        if entry.fields.get("keep_level") or "conflict_count" in entry.fields:
            return None
        failure = None
        if not kopf_lines.is_from_kopf(entry):
            found = harmless_conflicts(entry, match_text=self.match_text)
        elif (line := kopf_lines.read(entry, match_text=self.match_text)) is None:
            return None
        else:
            found, failure = line.found, Failure(line.retry, *line.streak)
        return self.settle(found, entry.fields, origin, failure) if found else None

    def settle(
        self,
        found: list[Found],
        fields: Mapping[str, object],
        origin: Callable[[], Origin],
        failure: Failure | None,
    ) -> Decision | None:
        """Count each conflict, and await its retry. None if there is no room to."""
        if self.retry_within is not None:
            watch.keep_up(self)
        retry, own_tally, escalation = failure or (None, None, self.escalation)
        terms = Terms(self, self.retry_within or 0, escalation if own_tally else self.escalation)
        decisions: dict[Hashable, Decision] = {}
        for conflict, error in found:
            seen = locate(conflict, error, fields)
            key = seen.place[1:] if seen else (origin().site, *whereabouts(fields))
            if key not in decisions:
                tally: Tally | None = own_tally or add_to_streak(self.escalation, key)
                if tally and seen and terms.within:
                    tally = table.follow(seen, terms, tally, retry, origin)
                if tally is None:
                    return None
                decisions[key] = Decision(conflict, tally)
        for decision in decisions.values():
            if decision.tally.escalated:
                _telemetry.count_escalation(decision.conflict.resource)
                return decision
        decision = next(iter(decisions.values()))
        _telemetry.count_downgrade(decision.conflict.resource)
        return decision


# It has the options of install(), and decides for whatever has none of its own.
AMBIENT = Judge()
