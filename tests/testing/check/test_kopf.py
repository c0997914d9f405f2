"""What `check_conflicts` learns from an operator that `run_kopf` runs."""

import textwrap

import pytest

from tests.support.objects import WIDGET, crd
from tests.testing.check.programs import failure

HEAD = """\
import kopf
from kubernetes import client
core = client.CoreV1Api()
"""


@pytest.fixture
def scenario_of(real, tmp_path):
    def write(code):
        (path := tmp_path / "handlers.py").write_text(HEAD + textwrap.dedent(code))

        def scenario():
            with real.run_kopf(path):
                real.load(WIDGET.manifest("web"))
                real.wait_until_quiet(0.3)

        return scenario

    real.load(crd(WIDGET))
    return write


def test_what_the_operators_own_storages_write_is_not_its_work(real, scenario_of):
    scenario = scenario_of("""
        @kopf.on.startup()
        def configure(settings, **_):
            settings.persistence.diffbase_storage = kopf.MultiDiffBaseStorage([
                kopf.StatusDiffBaseStorage(field="status.seen"),
                kopf.AnnotationsDiffBaseStorage(prefix="a.io", key="seen"),
                kopf.AnnotationsDiffBaseStorage(prefix="long" * 12 + ".io"),
            ])
            settings.persistence.progress_storage = kopf.MultiProgressStorage([
                kopf.StatusProgressStorage(field="status.steps", touch_field="status.poked"),
                kopf.AnnotationsProgressStorage(prefix="a.io", touch_key="poked"),
            ])

        @kopf.on.create("widgets")
        def idles(retry, **_):
            if not retry:
                raise kopf.TemporaryError("Later.")
    """)
    assert "the program wrote no object" in failure(real, scenario)
