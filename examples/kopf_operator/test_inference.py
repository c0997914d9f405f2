"""The operator on a real API server. Run it with pytest, and copy it for your own."""

from pathlib import Path

import pytest
from kubernetes import client

HERE = Path(__file__).parent
OPERATOR, SERVICE = HERE / "inference.py", HERE / "service.yaml"
NEW_IMAGE = {
    "apiVersion": "serving.example.com/v1",
    "kind": "InferenceService",
    "metadata": {"name": "demo"},
    "spec": {"image": "caddy"},
}


@pytest.fixture(autouse=True)
def crd(api_server):
    api_server.load(HERE / "crd.yaml")


def test_no_conflict_loses_a_write(api_server):
    def scenario():
        with api_server.run_kopf(OPERATOR):
            for manifest in (SERVICE, NEW_IMAGE):
                api_server.load(manifest)
                api_server.wait_until_quiet()

    api_server.check_conflicts(scenario)


def test_a_rivals_edit_survives_and_logs_no_error(api_server, caplog):
    def add_sidecar(deployment):
        pod = deployment["spec"]["template"]["spec"]
        pod["containers"].insert(0, {"name": "proxy", "image": "envoy"})

    api_server.conflict_next(rival=add_sidecar, resource="deployments")
    with api_server.run_kopf(OPERATOR):
        for manifest in (SERVICE, NEW_IMAGE):
            api_server.load(manifest)
            api_server.wait_until_quiet()

    pod = client.AppsV1Api().read_namespaced_deployment("demo", "default").spec.template.spec
    assert {one.name: one.image for one in pod.containers} == {"proxy": "envoy", "model": "caddy"}
    assert "ERROR" not in caplog.text


def test_a_403_is_an_error(api_server, caplog):
    api_server.fail_next(403, resource="deployments")
    with api_server.run_kopf(OPERATOR):
        api_server.load(SERVICE)
        api_server.wait_until_quiet()

    assert "ERROR" in caplog.text
    assert "forbidden" in caplog.text
