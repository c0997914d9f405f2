"""Spans and metrics. Object names go on spans only; contents and error text go on neither."""

import time
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Self

from opentelemetry import metrics, trace

_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)

_tracer = trace.get_tracer("kconflict")
_meter = metrics.get_meter("kconflict")
_conflicts = _meter.create_counter(
    "kconflict.conflicts", "{conflict}", "Conflicts met by a retried call, write or reconcile."
)
_duration = _meter.create_histogram(
    "kconflict.operation.duration",
    "s",
    "Duration of a retried call, write or reconcile, waits included.",
    explicit_bucket_boundaries_advisory=_BUCKETS,
)
_downgrades = _meter.create_counter(
    "kconflict.log.downgrades", "{record}", "Harmless conflicts kept out of the error log."
)
_escalations = _meter.create_counter(
    "kconflict.log.escalations", "{record}", "Errors logged for a conflict that does not end."
)
_unretried = _meter.create_counter(
    "kconflict.log.unretried", "{record}", "Reports of a downgraded conflict with no retry."
)


def _labels(resource: str | None) -> dict[str, str]:
    return {"kconflict.resource": resource} if resource else {}


def count_downgrade(resource: str | None) -> None:
    _downgrades.add(1, _labels(resource))


def count_escalation(resource: str | None) -> None:
    _escalations.add(1, _labels(resource))


def count_unretried(resource: str | None, level: str) -> None:
    _unretried.add(1, {**_labels(resource), "kconflict.level": level})


class Span:
    """Records one span and one duration around a block. `subject` goes on the span alone.

    This is a class because a @contextmanager cannot pass on a frozen dataclass as an exception.
    """

    def __init__(
        self, name: str, subject: Mapping[str, str | None], resource: str | None = None
    ) -> None:
        self._labels = {"kconflict.operation": name, **_labels(resource)}
        self._conflicts = 0
        self._span_name = f"kconflict.{name}"
        self._attributes = self._labels | {key: value for key, value in subject.items() if value}

    def __enter__(self) -> Self:
        self._started = time.monotonic()
        self._span = _tracer.start_span(self._span_name, attributes=self._attributes)
        # Without an SDK there is no real span, so skip the cost of making it the current one.
        self._scope: AbstractContextManager[object] = (
            nullcontext()
            if self._span is trace.INVALID_SPAN
            else trace.use_span(self._span, end_on_exit=True)
        )
        self._scope.__enter__()
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, Exception) and "kconflict.outcome" not in self._labels:
            self.failed(error)
        _duration.record(time.monotonic() - self._started, self._labels)
        if self._span.is_recording():
            self._span.set_attributes({**self._labels, "kconflict.conflict_count": self._conflicts})
            if "error.type" in self._labels:
                self._span.set_status(trace.StatusCode.ERROR)
        # Hide the exception from OpenTelemetry: its text can quote the object.
        self._scope.__exit__(None, None, None)

    def conflicted(self, resource: str | None) -> None:
        self._conflicts += 1
        _conflicts.add(1, self._labels | _labels(resource))

    def ended(self, outcome: str) -> None:
        """Set the outcome. An exception that follows it is control flow, and no failure."""
        self._labels["kconflict.outcome"] = outcome

    def failed(self, error: BaseException) -> None:
        """Mark the span as failed, with the error's class and never its text."""
        self._labels["error.type"] = type(error).__name__
