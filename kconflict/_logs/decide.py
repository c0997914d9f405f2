"""Decide what becomes of an ERROR record: it is downgraded, escalated or left as it is.

A record of harmless conflicts is downgraded, and the follow-up waits for their retry. If the
conflicts on an object do not stop, the record escalates: it stays an ERROR and gains a count.
"""

import logging
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from kconflict import _streaks, _telemetry, _validate, _wrappers
from kconflict._follow_up.callers import RUNNING
from kconflict._follow_up.locate import locate
from kconflict._follow_up.refusals import Refusal, Rerun
from kconflict._follow_up.report import Origin
from kconflict._follow_up.table import TABLE, Terms
from kconflict._kopf import lines as kopf_lines
from kconflict._logs.entry import LogEntry, exception_in
from kconflict._logs.harmless import harmless_conflicts
from kconflict._recognise.chains import FoundConflict
from kconflict._recognise.kinds import ConflictInfo
from kconflict._streaks import DEFAULT_ESCALATION, NOT_ESCALATED, Escalation, StreakCount

_LEVELS = {"debug": logging.DEBUG, "info": logging.INFO, "warning": logging.WARNING}


@dataclass(slots=True)
class Decision:
    """The verdict on a record of harmless conflicts: downgrade it, unless it has escalated."""

    conflict: ConflictInfo
    streak: StreakCount

    @property
    def downgrade(self) -> bool:
        return not self.streak.escalated

    @property
    def fields(self) -> dict[str, object]:
        """The fields to add to the record."""
        fields: dict[str, object] = {
            "conflict_resource": self.conflict.resource,
            "conflict_name": self.conflict.name,
        }
        if self.streak.escalated:
            fields["conflict_count"] = self.streak.length
        return fields


class FailedRun(NamedTuple):
    """A run of a kopf handler or a `reconciling` block that a conflict has failed."""

    rerun: Rerun
    streak: StreakCount | None = None  # The run's own streak. If None, the object's is used.
    escalation: Escalation | None = None  # Applies only with `streak`.


class DowngradePolicy:
    """Holds the options of a processor, a filter or `install()`, and decides on records by them."""

    def __init__(self) -> None:
        self._owner = object()  # Stands for this policy in the follow-up, and keeps nothing alive.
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
        if isinstance(escalation, Mapping):  # From a dictConfig, which may be YAML or JSON.
            escalation = Escalation(**{k: v for k, v in escalation.items() if k != "()"})
        _streaks.check_escalation(escalation)
        if retry_within is not None:
            _validate.seconds("retry_within", retry_within)
        self.level_name = name.lower()
        self.level = _LEVELS[self.level_name]
        self.match_text = match_text
        self.escalation = escalation
        self.retry_within = retry_within
        self._terms = Terms(self._owner, retry_within or 0, escalation.lasting if escalation else 0)

    def forget(self) -> None:
        """Stop following the conflicts that this policy has downgraded, with no report."""
        TABLE.forget(self._owner)

    def need(self) -> _wrappers.Need:
        """Return what has to be wrapped under the current options."""
        return _wrappers.Need.RESENDS if self.retry_within is None else _wrappers.Need.FOLLOW_UP

    def watch(self) -> None:
        """Wrap the clients for as long as this policy lives, so that its first conflict is seen."""
        _wrappers.hold(self, self.need())

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self.watch()

    def decide(self, entry: LogEntry, origin: Callable[[], Origin]) -> Decision | None:
        """Return the decision on a record, or None to leave the record as it is."""
        # conflict_count marks a record that was escalated on its way here.
        if entry.fields.get("keep_level") or "conflict_count" in entry.fields:
            return None
        run = None
        if not kopf_lines.is_from_kopf(entry.logger, entry.file, entry.message):
            found = harmless_conflicts(entry, match_text=self.match_text)
            if self.retry_within is not None and _is_nameless_text(found):
                return None
        else:
            error = exception_in(entry.fields.get("exc_info"))
            line = kopf_lines.read(entry.message, entry.fields, error, match_text=self.match_text)
            if line is None:
                return None
            found, run = line.found, FailedRun(line.rerun, *line.streak)
        return self.count_and_follow(found, entry.fields, origin, run) if found else None

    def count_and_follow(
        self,
        found: list[FoundConflict],
        fields: Mapping[str, object],
        origin: Callable[[], Origin],
        run: FailedRun | None,
    ) -> Decision | None:
        """Count each conflict in its streak, wait for its retry, and decide on the record.

        A conflict whose object is unknown is counted by the line that logs it, and not followed.
        Returns None, so that the record keeps its level, if the follow-up's table refuses a
        conflict, or if a text turns out to be about a write that was sent twice.
        """
        chosen = None
        counts: dict[Hashable, StreakCount] = {}  # A line counts once in each streak.
        for one in found:
            refusal = locate(one, lambda: _whereabouts(fields)[0])
            if refusal and refusal.was_resent:
                return None
            if run and run.streak:
                streak = run.streak
            elif refusal and refusal.is_logged:  # A 409 counts once, however many lines it gets.
                streak = NOT_ESCALATED
            else:
                key: Hashable = refusal and _streaks.streak_key(refusal.address)
                key = key or (origin().site, *_whereabouts(fields))
                if key in counts and not (refusal and refusal.path):
                    continue  # A text can name one conflict twice.
                streak = counts.get(key) or _streaks.add_to_streak(self.escalation, key)
                counts[key] = streak
            if (verdict := self._follow(refusal, streak, origin, run)) is None:
                return None
            if chosen is None or (verdict.escalated and chosen.downgrade):
                chosen = Decision(one.conflict, verdict)
        assert chosen is not None
        count = _telemetry.count_downgrade if chosen.downgrade else _telemetry.count_escalation
        count(chosen.conflict.resource)
        return chosen

    def _follow(
        self,
        refusal: Refusal | None,
        streak: StreakCount,
        origin: Callable[[], Origin],
        run: FailedRun | None,
    ) -> StreakCount | None:
        """Hand one conflict to the follow-up, if it awaits a retry. See `FollowUpTable.follow`."""
        if refusal is None:
            return streak
        refusal.is_logged = True
        if self.retry_within is None or refusal.is_settled:
            return streak
        if not refusal.address.server:  # The request was not seen, so a wrapper may be gone.
            _wrappers.mend()
        terms, handler = self._terms, run and run.rerun.handler
        if run and run.streak:
            terms = terms._replace(lasting=run.escalation.lasting if run.escalation else 0)
        followed = TABLE.follow(
            refusal, terms, lambda: origin().within(handler or RUNNING.get().handler), streak
        )
        if run:
            TABLE.failed(refusal, run.rerun)
        return followed


def _whereabouts(fields: Mapping[str, object]) -> tuple[str | None, object]:
    """Return the namespace that a record's fields give, and the name of kopf's object if any.

    The namespace is that of kopf's `k8s_ref`, else `namespace`, else a `key` such as "prod/web".
    """
    handled = fields.get("k8s_ref")
    if isinstance(handled, dict):
        return handled.get("namespace"), handled.get("name")
    namespace, key = fields.get("namespace"), fields.get("key")
    if isinstance(namespace, str):
        return namespace, None
    return key.partition("/")[0] if isinstance(key, str) and key.count("/") == 1 else None, None


def _is_nameless_text(found: list[FoundConflict]) -> bool:
    """Return whether all conflicts are only text, and one names no object that can be followed."""
    for one in found:
        if one.error is not None:
            return False
    return not all(one.conflict.resource and one.conflict.name for one in found)


# The policy that install() configures. The kopf decorator and the guard use it too.
DEFAULT_POLICY = DowngradePolicy()
