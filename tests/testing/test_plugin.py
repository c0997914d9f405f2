"""The pytest plugin, in test runs of their own that find it by its entry point."""

import json
import sys

from tests.support.objects import WIDGET, crd
from tests.support.process import ROOT, Process
from tests.test_docs import BLOCK


def run_pytest(tmp_path, code, **environment):
    (tmp_path / "test_it.py").write_text(code)
    command = [sys.executable, "-m", "pytest", "-rfE", "--rootdir", tmp_path, tmp_path]
    with Process(*command, COLUMNS="300", **environment) as run:
        run.popen.wait()
    print(*run.lines, sep="\n")
    return run


UNUSED = """
import sys, threading

def test_it(pytestconfig):
    assert pytestconfig.pluginmanager.has_plugin("kconflict")
    clients = {"kopf", "kr8s", "kubernetes", "kubernetes_asyncio", "lightkube", "pykube", "rattler"}
    library = {"kconflict", "opentelemetry", "structlog", "tenacity"}
    assert not (clients | library) & sys.modules.keys()
    assert threading.active_count() == 1
"""


def test_it_imports_nothing_and_starts_nothing(tmp_path):
    assert run_pytest(tmp_path, UNUSED, OTEL_PYTHON_METER_PROVIDER="absent").saying("1 passed")


def test_a_client_that_warns_at_import_does_not_fail_a_test_that_never_uses_it(tmp_path):
    (tmp_path / "kr8s.py").write_text("import warnings; warnings.warn('old', DeprecationWarning)")
    run = run_pytest(tmp_path, "def test_it(fake_api_server): ...", PYTEST_ADDOPTS="-W error")
    assert run.saying("1 passed")


FAULTS = """
import os, pytest
from kubernetes import client

MAP = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "a", "finalizers": ["a.io/b"]}}
urls = set()

@pytest.fixture(params=["api_server", "fake_api_server"])
def server(request):
    server = request.getfixturevalue(request.param)
    assert server.requests == []
    assert client.CoreV1Api().list_namespaced_config_map("default").items == []
    server.load(MAP)
    if request.param == "api_server":
        urls.add(server.url)
    return server

def delete():
    client.CoreV1Api().delete_namespaced_config_map("a", "default")

def test_typo(server):
    server.conflict_next(resource="configmap")
    server.fail_next(403, skip=1)
    delete()

def test_own_failure(server):
    server.lose_next_response()
    assert 1 == 2

def test_rival(server):
    server.conflict_next(rival=lambda item: 1 / 0)
    with pytest.raises(client.ApiException):
        delete()

def test_spent(server):
    server.conflict_next(5)
    delete()
    server.conflict_next(0)

def test_afterwards():
    assert (len(urls), os.environ["KUBECONFIG"]) == (1, os.devnull)
"""


def test_each_test_gets_an_empty_server_and_an_unspent_fault_fails(program, tmp_path):
    program("kube-apiserver")
    run = run_pytest(tmp_path, FAULTS)
    assert (bool(run.saying("6 failed, 3 passed")), run.saying("ERROR")) == (True, [])
    failed = "\n".join(run.saying("FAILED"))
    assert failed.count('conflict_next(resource="configmap") and fail_next(403, skip=1)') == 2
    assert (failed.count("assert 1 == 2"), failed.count("ZeroDivisionError")) == (2, 2)


CLIENTS = """
import asyncio, importlib.util, os, pathlib, subprocess, sys
import kr8s, kubernetes, kubernetes_asyncio, lightkube, pykube, pytest
from lightkube.resources.core_v1 import ConfigMap

# As in a test suite that has used its clients before, and in a pod.
kubernetes.config.load_config()
asyncio.run(kubernetes_asyncio.config.load_config())
earlier = kr8s.api()
account = pathlib.Path(__file__).parent
for name in ("token", "namespace", "ca.crt"):
    (account / name).write_text("decoy")
for function in (
    lightkube.KubeConfig.from_service_account,
    lightkube.KubeConfig.from_env,
    pykube.KubeConfig.from_service_account,
):
    function.__func__.__defaults__ = (str(account), *function.__func__.__defaults__[1:])

proxies = ["HTTP_PROXY", "http_proxy", "HTTPS_PROXY", "ALL_PROXY"]
os.environ.update(dict.fromkeys(proxies, os.environ["DECOY"]), NO_PROXY="", no_proxy="")

ASYNC = list(filter(importlib.util.find_spec, ["kubernetes_asyncio", "kubernetes.aio"]))
CHILD = '''
from kubernetes import client, config
config.load_config()
client.CoreV1Api().read_namespaced_config_map("a", "default")
'''

async def read_async(package):
    client, config = (importlib.import_module(f"{package}.{name}") for name in ("client", "config"))
    for _ in range(2):
        async with client.ApiClient() as api:
            await client.CoreV1Api(api).read_namespaced_config_map("a", "default")
        await config.load_kube_config()

@pytest.mark.parametrize("fixture", ["fake_api_server", "api_server"])
def test_defaults(fixture, request):
    server = request.getfixturevalue(fixture)
    server.load({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "a"}})
    for load in (dict, kubernetes.config.load_config, kubernetes.config.load_kube_config):
        load()
        kubernetes.client.CoreV1Api().read_namespaced_config_map("a", "default")
    with pytest.raises(kubernetes.config.ConfigException):
        kubernetes.config.load_incluster_config()
    for package in ASYNC:
        asyncio.run(read_async(package))
    lightkube.Client().get(ConfigMap, "a")
    pykube.ConfigMap.objects(pykube.HTTPClient(pykube.KubeConfig.from_env())).get(name="a")
    kr8s.objects.ConfigMap("a").refresh()
    subprocess.run([sys.executable, "-c", CHILD], check=True)

def test_afterwards():
    assert os.environ["HTTP_PROXY"] == kubernetes.client.Configuration.get_default_copy().host
    assert any(earlier in apis.values() for apis in kr8s.Api._instances.values())
    assert lightkube.KubeConfig.from_env().get().user.token == "decoy"
"""


def test_each_clients_default_reaches_this_server_and_no_decoy(program, fake, tmp_path):
    program("kube-apiserver")
    host, port = fake.url.removeprefix("http://").split(":")
    pod = {"KUBERNETES_SERVICE_HOST": host, "KUBERNETES_SERVICE_PORT": port}
    run = run_pytest(tmp_path, CLIENTS, KUBECONFIG=fake.kubeconfig, DECOY=fake.url, **pod)
    assert run.saying("3 passed")
    # kr8s asked the decoy for its version before the tests began.
    assert [request for request in fake.requests if "version" not in request.path] == []


OPERATOR = """
import billing, kopf

@kopf.on.create("widgets")
def created(patch, **_):
    billing.charge()
    patch.status["ready"] = True
"""


def test_the_tests_in_the_manual_pass(program, tmp_path, monkeypatch):
    program("kube-apiserver")
    (folder := tmp_path / "project").mkdir()
    (folder / "crd.yaml").write_text(json.dumps(crd(WIDGET)))
    (folder / "widget.yaml").write_text(json.dumps(WIDGET.manifest("web")))
    (folder / "billing.py").write_text("def charge(): ...")
    (folder / "handlers.py").write_text(OPERATOR)
    (folder / "test_it.py").write_text(
        "\n".join(BLOCK.findall((ROOT / "docs/testing.md").read_text()))
    )
    monkeypatch.chdir(folder)
    with Process(sys.executable, "-m", "pytest") as run:
        assert run.popen.wait() == 0
    assert run.saying("5 passed")
