"""The alert rules in the manual, run by Prometheus's own tester."""

import json
import re
import shutil
import subprocess

import pytest

from tests.support.process import ROOT

[RULES] = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs" / "telemetry.md").read_text(), re.DOTALL)
DURATIONS = "kconflict_operation_duration_seconds_count"
RESOURCE = {"kconflict_resource": "deployments.apps"}

# The name, the metric, the labels, and the minutes for which it is pending.
ALERTS = [
    ("ObjectKeepsConflicting", "kconflict_log_escalations_total", RESOURCE, 5),
    ("ConflictWasNotRetried", "kconflict_log_unretried_total", RESOURCE, 0),
    ("WritesAreGivenUp", DURATIONS, RESOURCE | {"error_type": "RetriesExhausted"}, 0),
    ("WritesAreGivenUp", DURATIONS, RESOURCE | {"error_type": "OutcomeUnknown"}, 0),
    ("WritesAreGivenUp", DURATIONS, {"error_type": "RetriesExhausted"}, 0),
]
# A sample a minute, with one event at minute 30.
HISTORIES = {
    "first event of a new series": "_x30 1x30",
    "later event": "1x29 2x30",
    "first event after a restart": "5x28 stale 1x30",
    "first event after a restart, which gives the old value": "1x27 stale _ 1x30",
    "the same, with one scrape in between": "1x28 stale 1x30",
    "first event, and then the process ends": "_x30 1 stale",
}


@pytest.fixture
def check(tmp_path, unavailable):
    if not shutil.which("promtool"):
        unavailable("promtool is not on PATH. Debian's prometheus package has it.")

    def check(metric, labels, values, alert, firing):
        """`firing` maps a minute to whether the alert fires then."""
        series = {"job": "a", "kconflict_level": "error"} | labels
        selector = ",".join(f'{key}="{value}"' for key, value in series.items())
        test = {
            "interval": "1m",
            "input_series": [{"series": f"{metric}{{{selector}}}", "values": values}],
            "alert_rule_test": [
                {
                    "alertname": alert,
                    "eval_time": f"{minute}m",
                    "exp_alerts": [{"exp_labels": labels}] if fires else [],
                }
                for minute, fires in firing.items()
            ],
        }
        (tmp_path / "rules.yaml").write_text(RULES)
        (tmp_path / "test.yaml").write_text(
            json.dumps({"rule_files": ["rules.yaml"], "tests": [test]})
        )
        command = ["promtool", "test", "rules", "test.yaml"]
        run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert run.returncode == 0, run.stdout + run.stderr

    return check


@pytest.mark.parametrize("history", HISTORIES)
@pytest.mark.parametrize(("alert", "metric", "labels", "pending"), ALERTS)
def test_one_event_fires_and_then_resolves(check, alert, metric, labels, pending, history):
    firing = {15: False, 29 + pending: False, 30 + pending: True, 38: True, 41: False, 55: False}
    check(metric, labels, HISTORIES[history], alert, firing)


@pytest.mark.parametrize("labels", [{"kconflict_outcome": "updated"}, {"error_type": "KeyError"}])
def test_other_ends_of_a_write_are_not_giving_up(check, labels):
    check(DURATIONS, labels, "_x5 1+1x30", "WritesAreGivenUp", {5: False, 20: False})


@pytest.mark.parametrize("history", HISTORIES)
def test_report_that_is_only_a_warning_pages_nobody(check, history):
    labels, firing = RESOURCE | {"kconflict_level": "warning"}, {30: False, 38: False}
    check(
        "kconflict_log_unretried_total", labels, HISTORIES[history], "ConflictWasNotRetried", firing
    )


def test_every_rule_is_tested():
    assert set(re.findall(r"alert: (\w+)", RULES)) == {alert for alert, *_ in ALERTS}
