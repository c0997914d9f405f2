"""The fields of the released log lines, which users' queries and alerts depend on."""

import logging

import pytest
from kubernetes.client import CoordinationV1Api, CustomObjectsApi
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import kconflict
from kconflict.kopf import requeue_on_conflict
from tests.support import private
from tests.support.errors import conflict
from tests.support.helpers import eventually
from tests.support.objects import WIDGET
from tests.support.rest import Rest

STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime"}
CONFLICT = {"conflict_resource": "configmaps", "conflict_name": "demo"}


@pytest.fixture
def fields(caplog):
    """The fields of the first record that starts with a text, once there is one."""
    caplog.set_level(logging.DEBUG)
    caplog.set_level(logging.DEBUG, "kconflict")

    def find(text):
        record, *_ = eventually(
            lambda: [r for r in caplog.records if r.getMessage().startswith(text)], what=text
        )
        return {key: value for key, value in vars(record).items() if key not in STANDARD}

    return find


def has(found, expected):
    return found.items() >= expected.items()


def test_downgrade_escalation_and_opting_out(fields):
    kconflict.install(escalation=kconflict.Escalation(after=2, lasting=0))
    log = logging.getLogger("operator")
    log.error("first", exc_info=conflict())
    log.error("second", exc_info=conflict())
    log.error("kept", exc_info=conflict(), extra={"keep_level": True})
    assert has(fields("first"), CONFLICT)
    assert has(fields("second"), CONFLICT | {"conflict_count": 2})
    assert fields("kept") == {"keep_level": True}


def test_retry(fields):
    @kconflict.retry_on_conflict
    def write():
        raise conflict()

    with kconflict.testing.fast_retries(2), pytest.raises(kconflict.RetriesExhausted):
        write()
    assert has(fields("Conflict, will retry"), CONFLICT | {"attempt": 1})


def test_dropped_field(fields, api, thing, namespace):
    thing(WIDGET, "web").create()
    read = CustomObjectsApi(api).get_namespaced_custom_object
    ref = kconflict.ObjectRef(read, WIDGET.group, "v1", namespace, "widgets", "web")
    ref.update(lambda widget: widget.update(misspelt=1))
    found = fields("The server dropped an unknown field")
    assert "web" in found["target"]
    assert "misspelt" in found["fields"]


def test_guard(fields):
    with kconflict.ReconcileGuard(stall_after=0.01) as guard:
        with guard.reconciling("default/web"):
            raise conflict()
        stalled = fields("Reconcile loop stalled")
    assert has(fields("Reconciler error"), CONFLICT | {"key": "default/web"})
    assert "reconcile" in stalled["reason"]
    assert "Thread MainThread" in stalled["stacks"]


def test_elector(fields, fake):
    lease = {"lease": "default/lock", "identity": "me"}
    path = "/apis/coordination.k8s.io/v1/namespaces/default/leases/lock"
    api = CoordinationV1Api(fake.api_client())
    with kconflict.LeaderElector(api, "lock", "default", "me", 15, 10, 0.05):
        assert has(fields("Became leader"), lease)
        Rest(fake.url).merge(path, {"spec": {"holderIdentity": "rival"}})
        assert has(fields("Lost leadership"), lease | {"reason": "rival holds the lease"})
    with kconflict.LeaderElector(api, "other", "default", on_started=lambda: 1 / 0):
        failed = fields("Leader election callback failed")
    assert has(failed, {"callback": "on_started", "keep_level": True})


def test_kopf_handler(fields):
    @requeue_on_conflict
    def fills_the_patch(patch, **_):
        patch["status"] = {}
        raise conflict()

    with pytest.raises(Exception, match="modified"):
        fills_the_patch(patch={})
    assert fields("Handler filled `patch`")["handler"].endswith("fills_the_patch")


def test_span_attributes_that_name_the_work(monkeypatch):
    """test_telemetry.py has the others, and it alone may set the process's provider."""
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(private.telemetry, "_tracer", provider.get_tracer("kconflict"))
    with kconflict.ReconcileGuard() as guard, guard.reconciling("default/web"):
        kconflict.retry_on_conflict(has)({}, {})
    call, reconcile = exporter.get_finished_spans()
    assert call.attributes["code.function.name"].endswith("has")
    assert reconcile.attributes["kconflict.key"] == "default/web"
