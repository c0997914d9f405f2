import logging
import time
import types

import pytest
from kubernetes.client import ApiException, CoreV1Api

from tests.support.objects import CONFIG_MAP, write_stale
from tests.support.private import refusals, streaks, table, table_module

log = logging.getLogger("operator")
OTHER_CODE = [("WARNING", "the object was written since, but by other code")]


@pytest.fixture(autouse=True)
def wait(monkeypatch):
    """Moves the table's and the streaks' clock on. The thread's clock stays, so it sleeps."""
    table.forget()
    refusals.RECENT.clear()
    stopped = types.SimpleNamespace(now=time.monotonic(), monotonic=lambda: stopped.now)
    for module in (table_module, streaks):
        monkeypatch.setattr(module, "time", stopped)

    def wait(seconds=121):
        stopped.now += seconds
        table.report_overdue()

    yield wait
    table.forget()


@pytest.fixture
def loud(caplog):
    """The level of each record above INFO."""
    return lambda: [r.levelname for r in caplog.records if r.levelno > logging.INFO]


@pytest.fixture
def reports(wait, caplog):
    """The level and the start of the reason of each report since the last call."""

    def reports():
        wait(130)
        records = [record for record in caplog.records if record.name != "asyncio"]
        caplog.clear()
        return [(record.levelname, record.reason.partition(", so")[0]) for record in records]

    return reports


@pytest.fixture
def core(api):
    return CoreV1Api(api)


@pytest.fixture
def web(thing, core):
    return Writes(core, thing(CONFIG_MAP, "web").create())


class Writes:
    """Plain calls of the official client on one ConfigMap."""

    def __init__(self, core, thing):
        self.core, self.thing, self.where = core, thing, (thing.name, thing.namespace)

    def conflict(self):
        write_stale(self.core, *self.where)

    def error(self):
        error = self._replace(version="1")
        assert error.status == 409
        return error

    def retry(self):
        """A write from the same code as the one that `error` makes."""
        assert self._replace(version=None) is None

    def _replace(self, version):
        body = {"metadata": {"name": self.thing.name, "resourceVersion": version}}
        try:
            self.core.replace_namespaced_config_map(*self.where, body)
        except ApiException as error:
            return error
        return None

    def log_conflict(self):
        log.error("failed", exc_info=self.error())

    def log_and_raise(self):
        try:
            self.conflict()
        except ApiException:
            log.exception("failed")
            raise

    def write(self, **options):
        self.core.patch_namespaced_config_map(*self.where, {"data": {"a": "b"}}, **options)

    def read(self):
        self.core.read_namespaced_config_map(*self.where)
