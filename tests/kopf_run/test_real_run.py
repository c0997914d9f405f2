"""A real `kopf run` on the real server, with Event posting on."""

import json
import re
import sys
from pathlib import Path

import pytest
import yaml

from tests.support import objects
from tests.support.helpers import eventually, free_port, write_kubeconfig
from tests.support.process import ROOT, Process
from tests.support.rest import Rest

HARMLESS = [
    "harmless_sync",
    "harmless_async",
    "harmless_timer",
    "harmless_daemon",
    "parent/harmless_sub",
]
REAL = [
    "real_exists",
    "real_forbidden",
    "real_retries",
    "real_permanent",
    "real_ignored",
    "real_event",
    "real_temporary_in_event",
    "real_index",
    "real-admission",
]
LAST_HANDLED = "kopf.zalando.org/last-handled-configuration"
EXAMPLE = ROOT / "examples" / "kopf_operator"


def kopf_run(path, namespace, *flags, **environment):
    command = [sys.executable, "-m", "kopf", "run", "--standalone", f"--namespace={namespace}"]
    return Process(*command, *flags, path, **environment)


def failure_levels(run, log_format, handler):
    """The level of each line that reports a failure of `handler`. Plain lines show none."""
    lines = run.saying(f"'{handler}' failed")
    if log_format == "json":
        return [re.search(r'"severity": "(\w+)"', line)[1] for line in lines]
    if log_format == "full":
        return [re.search(r"\[([A-Z]+) *\]", line)[1].lower() for line in lines]
    return ["shown"] * len(lines)


@pytest.mark.parametrize("mode", ["decorator", "install"])
@pytest.mark.parametrize(
    ("log_format", "verbose"), [("plain", False), ("json", False), ("json", True), ("full", True)]
)
def test_conflicts_go_quiet_and_failures_stay_loud(
    mode, log_format, verbose, plane, rest, thing, namespace
):
    thing(objects.CONFIG_MAP).create()
    widget, port = thing(objects.WIDGET).create(), free_port()
    real = [*REAL, "real_stuck"] if mode == "decorator" else REAL

    def events(type_):
        items = rest.get(f"/api/v1/namespaces/{namespace}/events")["items"]
        return " ".join(event["message"] for event in items if event["type"] == type_)

    with kopf_run(
        Path(__file__).with_name("handlers.py"),
        namespace,
        f"--log-format={log_format}",
        *(["--verbose"] if verbose else []),
        MODE=mode,
        KUBECONFIG=plane.kubeconfig,
        KUBECONFIG_NOBODY=plane.kubeconfig_nobody,
        WEBHOOK_PORT=str(port),
    ) as run:
        for handler in HARMLESS:
            run.wait_for(f"'{handler}' succeeded")
        request = {
            "uid": "1",
            "resource": {"group": "example.com", "version": "v1", "resource": "widgets"},
            "operation": "CREATE",
            "userInfo": {},
            "object": widget.get(),
        }
        Rest(f"http://127.0.0.1:{port}").send("POST", "/real-admission", {"request": request})
        for handler in real:
            run.wait_for(f"'{handler}' failed")
        run.wait_for("exceed 2 retries")
        if mode == "decorator":
            run.wait_for("'real_stuck' succeeded")
        # Events are posted in order, so an earlier Error would have arrived before these.
        eventually(
            lambda: all(f"'{handler}' succeeded" in events("Normal") for handler in HARMLESS)
        )
        eventually(lambda: all(handler in events("Error") for handler in REAL[:5]))
        widget.delete()
        run.wait_for("'last_write' failed")
        run.kill()

        error = "shown" if log_format == "plain" else "error"
        for handler in HARMLESS:
            assert failure_levels(run, log_format, handler) == ["debug"] * 2 * verbose, handler
            assert f"'{handler}' failed" not in events("Error") + events("Debug")
        requeued = {"real_retries": 1, "real_stuck": 2}
        for handler in [*real, "last_write"]:
            levels = failure_levels(run, log_format, handler)
            quiet = requeued.get(handler, 0) * verbose
            assert levels[:quiet] == ["debug"] * quiet, handler
            assert set(levels[quiet:]) == {error}, handler


@pytest.fixture(scope="module")
def service_account(plane, rest):
    """The example's CRD, and a kubeconfig with no more than the example's RBAC."""
    objects.install_crd(rest, yaml.safe_load((EXAMPLE / "crd.yaml").read_text()))
    account, role, binding = yaml.safe_load_all((EXAMPLE / "rbac.yaml").read_text())
    accounts = "/api/v1/namespaces/default/serviceaccounts"
    rest.create(accounts, account)
    rest.create("/apis/rbac.authorization.k8s.io/v1/clusterroles", role)
    rest.create("/apis/rbac.authorization.k8s.io/v1/clusterrolebindings", binding)
    return rest.create(f"{accounts}/inference-operator/token", {"spec": {}})["status"]["token"]


@pytest.mark.parametrize("log_format", ["full", "json"])
def test_example_reaches_each_phase_against_a_rival(
    log_format, service_account, relay, rest, thing, namespace, tmp_path
):
    service = thing(
        objects.Kind("serving.example.com", "InferenceService", "inferenceservices"), "demo"
    )
    deployment = thing(objects.DEPLOYMENT, "demo")
    ours = {deployment.path: deployment, f"{service.path}/status": service}
    forced = []

    def rival(method, path):
        """Gets in before two out of every three of the operator's own patches."""
        path = path.partition("?")[0]
        if method == "PATCH" and path in ours and ours[path].exists():
            forced.append(path)
            return ours[path].touch if forced.count(path) % 3 else None
        return None

    def reaches(phase):
        eventually(lambda: service.get().get("status", {}).get("phase") == phase, what=phase)

    def report(ready):
        status = {
            "observedGeneration": deployment.metadata["generation"],
            "replicas": 2,
            "readyReplicas": ready,
        }
        rest.merge(f"{deployment.path}/status", {"status": status})

    relay.choose_fault = rival
    kubeconfig = write_kubeconfig(tmp_path / "kubeconfig", relay.url, service_account)
    flags = [f"--log-format={log_format}", "--verbose"]
    with kopf_run(EXAMPLE / "inference.py", namespace, *flags, KUBECONFIG=kubeconfig) as run:
        service.create(yaml.safe_load((EXAMPLE / "service.yaml").read_text()))
        reaches("Creating")
        assert deployment.metadata["ownerReferences"][0]["uid"] == service.metadata["uid"]
        for ready, phase in ((1, "Progressing"), (2, "Ready")):
            report(ready)
            reaches(phase)
        service.merge({"spec": {"replicas": 0}})
        reaches("Progressing")
        report(0)
        reaches("Stopped")

        def handled_a_deployment_event():
            seen = len(run.saying("'deployment_changed' succeeded"))
            deployment.touch()
            run.wait_for("'deployment_changed' succeeded", seen + 1)

        def versions():
            return deployment.metadata["generation"], service.metadata["resourceVersion"]

        def kopf_has_caught_up():
            """It records what it has handled in a write of its own, after the handler's."""
            item = service.get()
            last = json.loads(item["metadata"]["annotations"][LAST_HANDLED])
            handled = last["spec"], last.get("metadata", {}).get("labels")
            return handled == (item["spec"], item["metadata"].get("labels"))

        relay.choose_fault = lambda method, path: None
        handled_a_deployment_event()
        eventually(kopf_has_caught_up)
        settled, reports = versions(), len(run.saying("event=Reconciled"))
        for _ in range(3):
            handled_a_deployment_event()
        assert (versions(), len(run.saying("event=Reconciled"))) == (settled, reports)
        assert (deployment.replicas, set(forced)) == (0, set(ours))

        assert service.metadata["finalizers"] == ["serving.example.com/cleanup"]
        service.delete()
        eventually(lambda: not service.exists())
        assert not deployment.exists()
        assert run.saying("Conflict, will retry")
        assert not [
            line
            for line in run.lines
            if re.search(r'\[(WARN|ERROR)|"severity": "(warn|error)', line)
        ]
