"""What `check_conflicts` learns from an operator that `run_kopf` runs."""

import pytest

from tests.support.objects import WIDGET
from tests.testing.check.programs import failure


@pytest.fixture
def scenario_of(real, operator):
    def write(code):
        path = operator(code)

        def scenario():
            with real.run_kopf(path):
                real.load(WIDGET.manifest("web"))
                real.wait_until_quiet(0.3)

        return scenario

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


def test_a_rerun_handler_counts_as_a_retry_though_it_repeats_no_request(real, scenario_of):
    scenario = scenario_of("""
        @kopf.on.create("widgets")
        def created(retry, **_):
            if not retry:
                client.CoreV1Api().patch_namespaced_config_map("a", "default", {"data": {"b": ""}})
    """)
    message = failure(real, scenario)
    assert "kopf ran the handler created again" in message
    assert "/data/b is missing" in message


def test_a_patch_of_kopfs_is_blamed_on_its_handler_and_idle_handlers_are_named(
    real, scenario_of, capsys, tmp_path
):
    scenario = scenario_of("""
        @kopf.on.create("widgets")
        def scales(spec, patch, **_):
            patch.spec["replicas"] = spec["replicas"] + 1

        @kopf.timer("widgets", initial_delay=600, interval=600)
        def never(**_): ...
    """)
    message = failure(real, scenario)
    lines = (path := tmp_path / "operator.py").read_text().splitlines()
    assert f"at {path}:{lines.index('def scales(spec, patch, **_):')}\n" in message
    # kopf sends its refused patch again, so a 503 is neither a finding nor a loss.
    notes = [one for one in capsys.readouterr().err.splitlines() if "check_conflicts:" in one]
    assert "with 503" not in message
    assert notes[-1].endswith("these handlers never ran: never")
