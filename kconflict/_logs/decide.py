"""Turn a verdict into a decision: downgrade the record, or escalate it."""

import logging
from collections.abc import Callable, Hashable, Mapping
from operator import attrgetter
from typing import NamedTuple

from kconflict import _telemetry
from kconflict._logs.entry import Entry
from kconflict._logs.harmless import harmless_conflicts
from kconflict._logs.hosts import kopf_lines
from kconflict._recognise.kinds import ConflictInfo
from kconflict._streaks import Escalation, Tally, add_to_streak, check_escalation

_LEVELS = {"debug": logging.DEBUG, "info": logging.INFO, "warning": logging.WARNING}


class Decision(NamedTuple):
    """What becomes of a record that reports only harmless conflicts."""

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

    def counted(self) -> "Decision":
        count = _telemetry.count_downgrade if self.downgrade else _telemetry.count_escalation
        count(self.conflict.resource)
        return self


class Decided(Exception):
    """An exception whose raiser keeps its own streak, and has made the decision already."""

    decision: Decision


class Judge:
    """The options that the processor, the filter and `install()` share, and their effect."""

    def __init__(self, level: str | int, match_text: bool, escalation: Escalation | None) -> None:
        name = logging.getLevelName(level) if isinstance(level, int) else level
        if not isinstance(name, str) or name.lower() not in _LEVELS:
            raise ValueError(f'level must be "debug", "info" or "warning"; got {level!r}.')
        if not isinstance(match_text, bool):
            raise TypeError(f"match_text must be True or False, not {type(match_text).__name__}.")
        if isinstance(escalation, Mapping):  # A dictConfig in YAML or JSON can give no more.
            escalation = Escalation(**{k: v for k, v in escalation.items() if k != "()"})
        check_escalation(escalation)
        self.level_name = name.lower()
        self.level = _LEVELS[self.level_name]
        self.match_text = match_text
        self.escalation = escalation

    def decide(self, entry: Entry, call_site: Callable[[], Hashable]) -> Decision | None:
        """None leaves the record as it is."""
        # conflict_count marks a record that was escalated on its way here.
        if entry.fields.get("keep_level") or "conflict_count" in entry.fields:
            return None
        if not kopf_lines.is_from_kopf(entry):
            conflicts = harmless_conflicts(entry, match_text=self.match_text)
        elif (failure := kopf_lines.retried_failure(entry)) is None:
            return None
        elif isinstance(failure, Decided):
            return failure.decision.counted()
        else:
            conflicts = kopf_lines.conflicts_behind(failure, match_text=self.match_text)
        if not conflicts:
            return None
        if self.escalation is None:
            return Decision(conflicts[0], Tally(1, escalated=False)).counted()

        namespace, handled = _whereabouts(entry.fields)
        decisions: dict[Hashable, Decision] = {}
        for conflict in conflicts:
            key = (conflict.resource, namespace, conflict.name or (call_site(), handled), None)
            if key not in decisions:
                decisions[key] = Decision(conflict, add_to_streak(self.escalation, key))
        return min(decisions.values(), key=attrgetter("downgrade")).counted()


def _whereabouts(fields: Mapping[str, object]) -> tuple[str | None, object]:
    """The namespace, which no Status gives, and the name of the object that kopf is handling."""
    handled = fields.get("k8s_ref")
    if isinstance(handled, dict):
        return handled.get("namespace"), handled.get("name")
    namespace, key = fields.get("namespace"), fields.get("key")
    if isinstance(namespace, str):
        return namespace, None
    return key.partition("/")[0] if isinstance(key, str) and key.count("/") == 1 else None, None
