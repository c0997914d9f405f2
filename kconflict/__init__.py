"""Retry Kubernetes 409 Conflicts correctly, and keep the harmless ones out of the error log."""

import importlib
from typing import TYPE_CHECKING

from kconflict._errors import KConflictError, ObjectReplaced, OutcomeUnknown, RetriesExhausted
from kconflict._guard.guard import ReconcileGuard, ReconcileOutcome
from kconflict._guard.watchdog import Health
from kconflict._leader.elector import AsyncLeaderElector, LeaderElector
from kconflict._logs.integrations.processor import DowngradeConflicts
from kconflict._logs.integrations.stdlib import ConflictFilter, install
from kconflict._recognise.classify import classify, is_conflict
from kconflict._recognise.kinds import ConflictInfo, ConflictKind
from kconflict._retry import retry_on_conflict
from kconflict._streaks import Escalation
from kconflict._writes.ref import AsyncObjectRef, ObjectRef
from kconflict._writes.result import Outcome, WriteResult

__all__ = [
    "AsyncLeaderElector",
    "AsyncObjectRef",
    "ConflictFilter",
    "ConflictInfo",
    "ConflictKind",
    "DowngradeConflicts",
    "Escalation",
    "Health",
    "KConflictError",
    "LeaderElector",
    "ObjectRef",
    "ObjectReplaced",
    "Outcome",
    "OutcomeUnknown",
    "ReconcileGuard",
    "ReconcileOutcome",
    "RetriesExhausted",
    "WriteResult",
    "classify",
    "install",
    "is_conflict",
    "retry_on_conflict",
]

# Make tracebacks, reprs and pickles say `kconflict.X`, and not the private module that defines it.
for _name in __all__:
    globals()[_name].__module__ = __name__

if TYPE_CHECKING:
    from kconflict import testing as testing
else:

    def __getattr__(name: str) -> object:
        # Import it on first use, so that an operator does not load an HTTP server.
        if name == "testing":
            return importlib.import_module("kconflict.testing")
        raise AttributeError(f"module 'kconflict' has no attribute {name!r}")
