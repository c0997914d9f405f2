"""Let the pickles of earlier releases load, wherever their classes and functions are now.

A pickle names the module that a class had when it was made. Public names say `kconflict` there,
but release 1.0.0 gave their private modules, and any release gives those of their private parts.
"""

import sys
from types import ModuleType

from kconflict import _errors, _retry, _streaks
from kconflict._guard.guard import ReconcileOutcome
from kconflict._guard.watchdog import Health
from kconflict._logs.decide import DowngradePolicy
from kconflict._logs.integrations.processor import DowngradeConflicts
from kconflict._logs.integrations.stdlib import ConflictFilter, install
from kconflict._recognise.classify import classify, is_conflict
from kconflict._recognise.kinds import ConflictInfo, ConflictKind
from kconflict._writes.result import Outcome, WriteResult

# Every private name that a released pickle can hold, and what it means today.
_RELEASED = {
    "_errors.BadEdit": _errors.BadEdit,
    "_errors.KConflictError": _errors.KConflictError,
    "_errors.ObjectReplaced": _errors.ObjectReplaced,
    "_errors.OutcomeUnknown": _errors.OutcomeUnknown,
    "_errors.Reentry": _errors.Reentry,
    "_errors.RetriesExhausted": _errors.RetriesExhausted,
    "_guard.guard.ReconcileOutcome": ReconcileOutcome,
    "_guard.watchdog.Health": Health,
    "_logs.decide.Judge": DowngradePolicy,
    "_logs.hosts.install.install": install,
    "_logs.judge.Judge": DowngradePolicy,
    "_logs.processor.DowngradeConflicts": DowngradeConflicts,
    "_logs.stdlib.ConflictFilter": ConflictFilter,
    "_logs.stdlib.install": install,
    "_recognise.classify.classify": classify,
    "_recognise.classify.is_conflict": is_conflict,
    "_recognise.kinds.ConflictInfo": ConflictInfo,
    "_recognise.kinds.ConflictKind": ConflictKind,
    "_retry.fast_retries": _retry.fast_retries,
    "_retry.retry_on_conflict": _retry.retry_on_conflict,
    "_streaks.Escalation": _streaks.Escalation,
    "_streaks.Streaks": _streaks.Streaks,
    "_streaks.Tally": _streaks.StreakCount,
    "_streaks._Streak": _streaks._Streak,
    "_writes.result.Outcome": Outcome,
    "_writes.result.WriteResult": WriteResult,
}


def register_released_names() -> None:
    """Put each name where pickle looks for it. An empty module stands in for one that is gone."""
    for old_name, value in _RELEASED.items():
        *path, name = f"kconflict.{old_name}".split(".")
        for depth in range(2, len(path) + 1):
            module_name = ".".join(path[:depth])
            module = sys.modules.setdefault(module_name, ModuleType(module_name))
        setattr(module, name, value)
