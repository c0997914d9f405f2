"""A test reaches no cluster but its own. A fake in this process plays the user's cluster."""

import asyncio
import contextlib
import json
import sys

import kr8s
import kubernetes_asyncio
import lightkube
import pytest
from lightkube.resources.core_v1 import ConfigMap

from tests.support.objects import CONFIG_MAP
from tests.support.process import python
from tests.support.rest import Rest
from tests.testing.test_plugin import run_pytest

STYLES = """
import asyncio, contextlib, importlib.util, os
import kconflict, kr8s, kubernetes, lightkube, pykube, pytest
from kubernetes.stream import stream
from lightkube.resources.core_v1 import ConfigMap

PATH = os.environ["KUBECONFIG"]
kubernetes.config.load_config()
core, kube, api = kubernetes.client.CoreV1Api(), lightkube.Client(), kr8s.api()
http = pykube.HTTPClient(pykube.KubeConfig.from_env())

async def official_async(package):
    client, config = (importlib.import_module(f"{package}.{name}") for name in ("client", "config"))
    await config.load_kube_config(PATH)
    async with client.ApiClient() as api:
        await client.CoreV1Api(api).delete_namespaced_config_map("a", "default")

async def lightkube_async():
    await lightkube.AsyncClient(lightkube.KubeConfig.from_file(PATH)).delete(ConfigMap, "a")

async def kopf_by_itself():
    import kopf
    from kopf._cogs.clients import auth
    auth.APIContext(kopf.ConnectionInfo(server=os.environ["DECOY"]))

STYLES = {
    "official": lambda: core.delete_namespaced_config_map("a", "default"),
    "exec": lambda: stream(core.connect_get_namespaced_pod_exec, "a", "default", command=["ls"]),
    "dynamic": lambda: kubernetes.dynamic.DynamicClient(core.api_client),
    "ref": lambda: kconflict.ObjectRef(core.read_namespaced_config_map, "a", "default").delete(),
    "asyncio": lambda: asyncio.run(official_async("kubernetes_asyncio")),
    "aio": lambda: asyncio.run(official_async(
        "kubernetes.aio" if importlib.util.find_spec("kubernetes.aio") else "kubernetes_asyncio"
    )),
    "lightkube": lambda: kube.delete(ConfigMap, "a"),
    "lightkube_async": lambda: asyncio.run(lightkube_async()),
    "kr8s": lambda: kr8s.objects.ConfigMap("a", api=api).delete(),
    "pykube": lambda: pykube.ConfigMap.objects(http).get(name="a").delete(),
    "kopf": lambda: asyncio.run(kopf_by_itself()),
}

@pytest.mark.parametrize("style", STYLES)
def test_swallowed(fake_api_server, style):
    with contextlib.suppress(Exception):
        STYLES[style]()

def test_skipped(request):
    request.getfixturevalue("fake_api_server")
    try:
        STYLES["official"]()
    except Exception:
        pytest.skip("No cluster.")

@pytest.fixture
def sets_up():
    STYLES["official"]()

@pytest.fixture
def tears_down():
    yield
    with contextlib.suppress(Exception):
        STYLES["official"]()

def test_set_up(sets_up, fake_api_server): ...
def test_teardown(tears_down, fake_api_server): ...

def test_without_a_fixture():
    core.read_namespaced_config_map("a", "default")

class TestOwnFixture:
    @pytest.fixture
    def api_server(self): ...

    def test_it(self, api_server):
        core.read_namespaced_config_map("a", "default")
"""


@pytest.fixture
def cluster(fake):
    fake.load(CONFIG_MAP.manifest("a"))
    return fake


def reached(cluster):
    """kr8s asks for the version when its client is made."""
    return [request.method for request in cluster.requests if "version" not in request.path]


def test_each_client_is_refused_and_fails_its_test_but_other_tests_are_left_alone(
    cluster, tmp_path
):
    run = run_pytest(tmp_path, STYLES, KUBECONFIG=cluster.kubeconfig, DECOY=cluster.url)
    assert run.saying("12 failed, 3 passed")
    assert run.saying("2 errors")
    host = cluster.url.removeprefix("http://")
    assert len(run.saying(f"A request to {host} was refused before it was sent")) >= 14
    assert reached(cluster) == ["GET", "GET"]


CHECK = """
import contextlib, kconflict

def scenario():
    from kubernetes import client, config  # It is first imported behind the fence.
    config.load_config()
    with contextlib.suppress(Exception):
        client.CoreV1Api().delete_namespaced_config_map("a", "default")

with kconflict.testing.FakeApiServer() as server:
    server.check_conflicts(scenario)
"""


def test_a_check_is_fenced_without_pytest(cluster):
    with python(CHECK, KUBECONFIG=cluster.kubeconfig) as run:
        assert run.popen.wait() == 1
    assert "RuntimeError: A request to 127.0.0.1:" in run.lines[-1]
    assert reached(cluster) == []


OPERATOR = """
import contextlib, kopf, os
from kubernetes import client, config

@kopf.on.startup()
def start(**_):
    config.load_kube_config(os.environ["DECOY"])
    with contextlib.suppress(Exception):
        client.CoreV1Api().delete_namespaced_config_map("a", "default")
"""
RUN_KOPF = """
import kconflict, os
with kconflict.testing.RealApiServer() as server, server.run_kopf(os.environ["OPERATOR"]):
    pass
"""


def test_run_kopf_is_fenced_without_pytest(program, cluster, tmp_path):
    program("kube-apiserver")
    (path := tmp_path / "handlers.py").write_text(OPERATOR)
    with python(RUN_KOPF, DECOY=cluster.kubeconfig, OPERATOR=str(path)) as run:
        assert run.popen.wait() == 1
    assert "RuntimeError: A request to 127.0.0.1:" in run.lines[-1]
    assert reached(cluster) == []


def test_kr8s_is_let_through_while_it_logs_in_again(fake_api_server):
    fake_api_server.load(CONFIG_MAP.manifest("a"))
    api = kr8s.api(kubeconfig=fake_api_server.kubeconfig)
    config_map = kr8s.objects.ConfigMap("a", namespace="default", api=api)
    config_map.refresh()
    api.auth.server = ""  # As another task's login leaves it for a moment.
    config_map.refresh()
    assert config_map.data == {"count": "0"}


def test_kubectl_has_only_the_rights_of_its_token(kubectl):
    kubectl("create", "serviceaccount", "operator")
    token = kubectl("create", "token", "operator").stdout.strip()
    assert "admin" in kubectl("auth", "whoami").stdout
    assert "default:operator" in kubectl("auth", "whoami", f"--token={token}").stdout
    assert "Forbidden" in kubectl("get", "secrets", f"--token={token}").stderr


def test_no_token_has_no_rights_at_the_kubeconfigs_address(real):
    with open(real.kubeconfig) as file:
        cluster = json.load(file)["clusters"][0]["cluster"]
    stranger = Rest(cluster["server"], ca=cluster["certificate-authority"])
    assert stranger.send("GET", "/api/v1/secrets").code == 401


def test_no_token_has_no_rights_where_the_system_cannot_tell_its_user(real, monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    code, status = Rest(real.url).send("GET", "/api/v1/secrets")
    assert (code, "server.kubeconfig" in status["message"]) == (401, True)


@pytest.mark.parametrize("client", ["aiohttp", "httpx", "kr8s"])
def test_an_async_client_from_outside_the_scenario_is_named(fake_api_server, client):
    async def make_write():
        patch = {"data": {"count": "1"}}
        if client == "aiohttp":
            api = cleanup.enter_async_context(kubernetes_asyncio.client.ApiClient())
            core = kubernetes_asyncio.client.CoreV1Api(await api)
            return lambda: core.patch_namespaced_config_map("a", "default", patch)
        if client == "httpx":
            kube = lightkube.AsyncClient()
            return lambda: kube.patch(ConfigMap, "a", patch, namespace="default")
        item = await kr8s.asyncio.objects.ConfigMap("a", "default", api=await kr8s.asyncio.api())
        return lambda: item.patch(patch)

    async def test():
        async with cleanup:
            write = await make_write()

            async def scenario():
                # The cause is named even if the program swallows the error.
                await asyncio.gather(write(), return_exceptions=client != "kr8s")

            fake_api_server.check_conflicts(scenario)

    cleanup = contextlib.AsyncExitStack()
    fake_api_server.load(CONFIG_MAP.manifest("a"))
    with pytest.raises(RuntimeError, match="Make the client inside the scenario"):
        asyncio.run(test())
