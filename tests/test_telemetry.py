import asyncio
import logging

import pytest
import sentry_sdk
import structlog
from kubernetes.client import CoreV1Api
from opentelemetry import metrics, trace
from opentelemetry.sdk._logs import LoggerProvider
from opentelemetry.sdk._logs.export import SimpleLogRecordProcessor
from opentelemetry.sdk.metrics import Counter, Histogram, MeterProvider
from opentelemetry.sdk.metrics.export import AggregationTemporality, InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from sentry_sdk.integrations.logging import LoggingIntegration

import kconflict
from kconflict.kopf import requeue_on_conflict
from tests.support.errors import STALE, api_error, conflict
from tests.support.private import table

try:
    from opentelemetry.instrumentation.logging.handler import LoggingHandler
    from opentelemetry.sdk._logs.export import InMemoryLogRecordExporter
except ImportError:  # Older releases.
    from opentelemetry.sdk._logs import LoggingHandler
    from opentelemetry.sdk._logs.export import InMemoryLogExporter as InMemoryLogRecordExporter


@pytest.fixture(scope="module")
def sdk():
    """Set after kconflict was imported, as it is in most programs."""
    exporter = InMemorySpanExporter()
    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    trace.set_tracer_provider(provider)
    reader = InMemoryMetricReader(dict.fromkeys((Counter, Histogram), AggregationTemporality.DELTA))
    metrics.set_meter_provider(MeterProvider([reader]))
    return exporter, reader


@pytest.fixture
def spans(sdk):
    sdk[0].clear()
    return sdk[0].get_finished_spans


@pytest.fixture
def collect(sdk):
    sdk[1].get_metrics_data()

    def collect():
        [resource] = sdk[1].get_metrics_data().resource_metrics
        [scope] = resource.scope_metrics
        return {metric.name: metric for metric in scope.metrics}

    return collect


def points(metric):
    return [
        (dict(p.attributes), getattr(p, "value", None) or p.count) for p in metric.data.data_points
    ]


def test_recovered_write_is_one_unset_span_and_names_stay_off_the_metrics(fake, spans, collect):
    ref = kconflict.ObjectRef(CoreV1Api(fake.api_client()).read_namespaced_secret, "web", "prod")
    CoreV1Api(fake.api_client()).create_namespaced_secret("prod", {"metadata": {"name": "web"}})
    fake.conflict_next(2)
    ref.update(lambda secret: setattr(secret, "string_data", {"password": "hunter2"}))

    [span] = spans()
    assert (span.name, span.kind) == ("kconflict.update", trace.SpanKind.INTERNAL)
    assert span.status.status_code is trace.StatusCode.UNSET
    labels = {"kconflict.operation": "update", "kconflict.resource": "secrets"}
    assert dict(span.attributes) == {
        **labels,
        "kconflict.outcome": "updated",
        "kconflict.conflict_count": 2,
        "kconflict.name": "web",
        "k8s.namespace.name": "prod",
    }
    found = collect()
    assert points(found["kconflict.conflicts"]) == [(labels, 2)]
    duration = found["kconflict.operation.duration"]
    assert points(duration) == [(labels | {"kconflict.outcome": "updated"}, 1)]
    assert (duration.unit, duration.data.data_points[0].explicit_bounds[0]) == ("s", 0.001)


@pytest.mark.parametrize(
    ("error", "error_type"), [(KeyError("hunter2"), "KeyError"), (conflict(), "RetriesExhausted")]
)
def test_failure_has_a_type_and_no_text(spans, collect, error, error_type):
    @kconflict.retry_on_conflict(attempts=2)
    async def write():
        raise error

    with pytest.raises((KeyError, kconflict.RetriesExhausted)):
        asyncio.run(write())
    [span] = spans()
    assert (span.status.status_code, span.status.description) == (trace.StatusCode.ERROR, None)
    assert (span.attributes["error.type"], span.events) == (error_type, ())
    labels = {"kconflict.operation": "retry", "error.type": error_type}
    assert points(collect()["kconflict.operation.duration"]) == [(labels, 1)]


def test_reconciles_are_spans_and_parents(spans, collect):
    escalation = kconflict.Escalation(after=2, lasting=0)
    with kconflict.ReconcileGuard(escalation=escalation) as guard:
        with guard.reconciling("default/web"):
            kconflict.retry_on_conflict(dict)()
        for error in (conflict(), conflict(), KeyError()):
            with guard.reconciling("default/web"):
                raise error

    @requeue_on_conflict
    def handler(**_):
        raise conflict()

    with pytest.raises(Exception, match="modified"):
        handler(name="web")
    child, *reconciles = spans()
    assert child.parent.span_id == reconciles[0].context.span_id
    assert [span.attributes.get("error.type") for span in reconciles] == [
        None,
        None,
        "ApiException",
        "KeyError",
        None,
    ]
    found = collect()
    for name in ("kconflict.log.downgrades", "kconflict.log.escalations"):
        assert points(found[name]) == [({"kconflict.resource": "configmaps"}, 1)]


def log_both_kinds():
    """Through the stdlib and through structlog: a harmless conflict, then a real failure."""
    kconflict.install()
    structlog.configure(
        processors=[kconflict.DowngradeConflicts(), structlog.stdlib.render_to_log_kwargs],
        wrapper_class=structlog.stdlib.BoundLogger,
        logger_factory=structlog.stdlib.LoggerFactory(),
    )
    for log in (logging.getLogger("observed"), structlog.get_logger("observed")):
        log.error("harmless", exc_info=conflict())
        log.error("real", exc_info=api_error("forbidden"))


def test_a_downgrade_counts_once_though_processor_and_filter_are_both_there(collect):
    log_both_kinds()
    assert points(collect()["kconflict.log.downgrades"]) == [
        ({"kconflict.resource": "configmaps"}, 2)
    ]


@pytest.mark.parametrize("level", [logging.INFO, logging.DEBUG])
def test_sentry_gets_only_the_real_errors(caplog, level):
    caplog.set_level(level, "observed")
    events = []

    class InMemory(sentry_sdk.transport.Transport):
        def capture_envelope(self, envelope):
            events.extend(filter(None, [envelope.get_event()]))

    sentry_sdk.init(
        dsn="http://key@127.0.0.1/1",
        transport=InMemory,
        default_integrations=False,
        integrations=[LoggingIntegration(event_level=logging.ERROR)],
    )
    log_both_kinds()
    sentry_sdk.get_client().close()
    sentry_sdk.get_global_scope().set_client(None)
    assert [event["logentry"]["message"] for event in events] == ["real", "real"]


def test_opentelemetry_log_handler_gets_only_the_real_errors(caplog, monkeypatch):
    caplog.set_level(logging.INFO, "observed")
    exporter, provider = InMemoryLogRecordExporter(), LoggerProvider()
    provider.add_log_record_processor(SimpleLogRecordProcessor(exporter))
    monkeypatch.setattr(
        logging.getLogger("observed"), "handlers", [LoggingHandler(logger_provider=provider)]
    )
    log_both_kinds()
    records = [item.log_record for item in exporter.get_finished_logs()]
    assert [(record.body, record.severity_text) for record in records] == [("real", "ERROR")] * 2


def test_unretried_conflict_is_counted_by_the_level_of_its_report(collect):
    kconflict.install()
    logging.getLogger("observed").error("failed", exc_info=conflict())
    logging.getLogger("observed").error(STALE.replace("demo", "only-text"))
    table.report_overdue(at_exit=True)
    assert points(collect()["kconflict.log.unretried"]) == [
        ({"kconflict.resource": "configmaps", "kconflict.level": "error"}, 1),
        ({"kconflict.resource": "configmaps", "kconflict.level": "warning"}, 1),
    ]


def test_handlers_span_names_its_module(spans):
    requeue_on_conflict(conflict)()
    assert spans()[0].attributes["code.function.name"] == "tests.support.errors.conflict"
