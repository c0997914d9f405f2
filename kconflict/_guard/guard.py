"""Error handling for a reconcile loop that the user wrote."""

import logging
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from inspect import ismodule
from typing import Any, Self

from kconflict import _stack, _telemetry, _validate, _wrappers
from kconflict._clients.registry import fields_of
from kconflict._follow_up.callers import Run
from kconflict._follow_up.refusals import Rerun
from kconflict._follow_up.report import Origin
from kconflict._follow_up.table import TABLE
from kconflict._guard.watchdog import Health, Watchdog
from kconflict._logs.decide import DEFAULT_POLICY, FailedRun
from kconflict._own_log import LOGGER, log
from kconflict._recognise.chains import explain
from kconflict._retry import requeue_delay
from kconflict._streaks import DEFAULT_ESCALATION, Escalation, Streaks, check_escalation


@dataclass(slots=True)
class ReconcileOutcome:
    """What to do with a key. It is filled in when the `reconciling` block ends.

    Attributes:
        requeue_after: Seconds until the key should run again; None after a success.
    """

    requeue_after: float | None = None


class ReconcileGuard:
    """Logs a loop's errors, says when to requeue, and notices when the loop has stalled.

    Use it as a context manager, from any number of threads and coroutines.

    Args:
        stall_after: Seconds without activity, or within one reconcile, that count as a stall.
        logger: A stdlib, structlog or loguru logger. By default `logging.getLogger("kconflict")`.
        escalation: When a key that keeps conflicting logs an error. None turns that off.

    Raises:
        TypeError, ValueError: A bad option.
    """

    def __init__(
        self,
        stall_after: float = 600,
        *,
        logger: Any = None,
        escalation: Escalation | None = DEFAULT_ESCALATION,
    ) -> None:
        _validate.seconds("stall_after", stall_after)
        check_escalation(escalation)
        if logger is not None and (ismodule(logger) or not hasattr(logger, "error")):
            raise TypeError("logger must be a logger object, not a name or a module.")
        self._logger = LOGGER if logger is None else logger
        self._escalation = escalation
        self._conflicts = Streaks()
        self._failures = Streaks()
        self._watchdog = Watchdog(stall_after, self._logger)
        self._unwrap = _wrappers.hold(self, DEFAULT_POLICY.need)

    def __enter__(self) -> Self:
        self._watchdog.open()
        # An earlier block may have ended the hold.
        earlier, self._unwrap = self._unwrap, _wrappers.hold(self, DEFAULT_POLICY.need)
        earlier()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._watchdog.close()
        self._unwrap()

    @contextmanager
    def reconciling(self, key: Hashable) -> Iterator[ReconcileOutcome]:
        """Run one reconcile of `key`. An `Exception` is logged and sets `requeue_after`.

        Cancellation, `KeyboardInterrupt` and `SystemExit` pass through.

        Raises:
            TypeError: `key` is a whole object, or is not hashable.
        """
        # The key is logged, and an object may be a Secret.
        if not isinstance(key, Hashable) or fields_of(key) is not None:
            raise TypeError('Pass a key such as "default/web", not the object itself.')
        outcome = ReconcileOutcome()
        subject = {"kconflict.key": str(key)}
        with (
            self._watchdog.running(key),
            _telemetry.Span("reconcile", subject) as span,
            Run(("guard", key)),
        ):
            try:
                yield outcome
            except Exception as error:
                outcome.requeue_after = self._report(key, error, span)
            else:
                self._conflicts.end(key)
                self._failures.end(key)
                TABLE.succeeded((self, key))

    def heartbeat(self) -> None:
        """Report that the loop is alive, though it has nothing to reconcile."""
        self._watchdog.beat()

    def health(self) -> Health:
        """Whether the loop is making progress. Cheap, and safe from any thread."""
        return self._watchdog.check()

    def _report(self, key: Hashable, error: Exception, span: _telemetry.Span) -> float:
        """Log a failed reconcile at the right level, and return the delay before its retry."""
        fields: dict[str, object] = {"key": key}
        level = logging.ERROR
        if found := explain(error):
            streak = self._conflicts.add(key, self._escalation)
            delay = requeue_delay(streak.length, first=0.05, cap=1)
            run = FailedRun(Rerun((self, key), delay), streak, self._escalation)
            decision = DEFAULT_POLICY.count_and_follow(
                found, fields, lambda: self._origin(error), run
            )
            fields |= decision.fields if decision else {"keep_level": True}
            if decision and decision.downgrade:
                level = logging.DEBUG
            span.conflicted(found[0].conflict.resource)
            span.ended("requeued")
        else:
            delay = requeue_delay(self._failures.add(key).length, first=1, cap=300)
        shown = error if level == logging.ERROR else None
        if shown is not None:
            span.failed(error)
        log(level, "Reconciler error", to=self._logger, exc_info=shown, **fields)
        return delay

    def _origin(self, error: Exception) -> Origin:
        """Return where a report goes: the guard's logger, and the user's line that failed."""
        return Origin(self._logger, _stack.site_below_catcher(error))
