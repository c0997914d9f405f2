"""Spans and metrics. Object names go on spans only; contents and error text go on neither."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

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


def _labels(resource: str | None) -> dict[str, str]:
    return {"kconflict.resource": resource} if resource else {}


def count_downgrade(resource: str | None) -> None:
    _downgrades.add(1, _labels(resource))


def count_escalation(resource: str | None) -> None:
    _escalations.add(1, _labels(resource))


class Operation:
    """What one retried call, write or reconcile has to report."""

    def __init__(self, name: str, resource: str | None) -> None:
        self.labels = {"kconflict.operation": name, **_labels(resource)}
        self.conflicts = 0

    def conflicted(self, resource: str | None) -> None:
        self.conflicts += 1
        _conflicts.add(1, self.labels | _labels(resource))

    def ended(self, outcome: str) -> None:
        """Name the outcome. An exception that follows it is control flow, not a failure."""
        self.labels["kconflict.outcome"] = outcome

    def failed(self, error: BaseException) -> None:
        self.labels["error.type"] = type(error).__name__


@contextmanager
def operation(
    name: str, subject: Mapping[str, str | None], resource: str | None = None
) -> Iterator[Operation]:
    """One span and one duration around the block. `subject` goes on the span alone."""
    current = Operation(name, resource)
    attributes = current.labels | {key: value for key, value in subject.items() if value}
    started = time.monotonic()
    with _tracer.start_as_current_span(
        f"kconflict.{name}",
        attributes=attributes,
        # Both would copy the exception's text, which can quote the object.
        record_exception=False,
        set_status_on_exception=False,
    ) as span:
        try:
            yield current
        except Exception as error:
            if "kconflict.outcome" not in current.labels:
                current.failed(error)
            raise
        finally:
            _duration.record(time.monotonic() - started, current.labels)
            if span.is_recording():
                span.set_attributes(current.labels)
                span.set_attribute("kconflict.conflict_count", current.conflicts)
                if "error.type" in current.labels:
                    span.set_status(trace.StatusCode.ERROR)
