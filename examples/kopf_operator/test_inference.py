"""The operator on a real API server. Run it with pytest, and copy it for your own."""

import time
from pathlib import Path

import kopf
import pytest
import yaml
from kopf.testing import KopfRunner
from kubernetes import client

from kconflict.testing import RealApiServer

HERE = Path(__file__).parent
SERVICES = ("serving.example.com", "v1", "default", "inferenceservices")


def load(name):
    return yaml.safe_load((HERE / name).read_text())


def eventually(check):
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        try:
            if check():
                return
        except client.ApiException as error:
            if error.status != 404:
                raise
        time.sleep(0.05)
    pytest.fail("Timed out.")


@pytest.fixture
def server():
    with RealApiServer() as server:
        api = server.api_client()
        client.ApiextensionsV1Api(api).create_custom_resource_definition(load("crd.yaml"))
        eventually(lambda: client.CustomObjectsApi(api).list_namespaced_custom_object(*SERVICES))
        yield server


@pytest.fixture(autouse=True)
def operator(server, monkeypatch):
    # The client read KUBECONFIG when it was imported, and would go on using your own cluster.
    monkeypatch.setenv("KUBECONFIG", server.kubeconfig)
    for module in ("kubernetes.config", "kubernetes.config.kube_config"):
        monkeypatch.setattr(f"{module}.KUBE_CONFIG_DEFAULT_LOCATION", server.kubeconfig)
    registry = kopf.OperatorRegistry()  # Without the last test's handlers, or other ways to log in.
    kopf.on.login(registry=registry)(kopf.login_with_kubeconfig)
    command = ["run", "--standalone", "--namespace=default", str(HERE / "inference.py")]
    with KopfRunner(command, registry=registry):
        yield


@pytest.fixture
def services(server):
    return client.CustomObjectsApi(server.api_client())


@pytest.fixture
def errors(caplog):
    return lambda: [r for r in caplog.records if r.levelname in ("ERROR", "CRITICAL")]


def test_a_rivals_edit_survives_and_logs_no_error(server, services, errors):
    def images():
        apps = client.AppsV1Api(server.api_client())
        pod = apps.read_namespaced_deployment("demo", "default").spec.template.spec
        return {container.name: container.image for container in pod.containers}

    def add_sidecar(deployment):
        pod = deployment["spec"]["template"]["spec"]
        pod["containers"].insert(0, {"name": "proxy", "image": "envoy"})

    services.create_namespaced_custom_object(*SERVICES, load("service.yaml"))
    eventually(lambda: images() == {"model": "nginx"})

    # Without `resource`, the next write would be this test's, or one of kopf's own.
    server.conflict_next(rival=add_sidecar, resource="deployments")
    services.patch_namespaced_custom_object(*SERVICES, "demo", {"spec": {"image": "caddy"}})

    eventually(lambda: images() == {"proxy": "envoy", "model": "caddy"})
    assert errors() == []


def test_a_403_is_an_error(server, services, errors, caplog):
    server.fail_next(403, resource="deployments")
    services.create_namespaced_custom_object(*SERVICES, load("service.yaml"))

    eventually(errors)
    assert "forbidden" in caplog.text
