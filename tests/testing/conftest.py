import asyncio
import subprocess
import textwrap

import pytest
import rattler

from tests.support.objects import CONFIG_MAP, WIDGET, crd

HEAD = """
import time, kconflict, kopf
from kubernetes import client

def count():
    core = client.CoreV1Api()
    counter = core.read_namespaced_config_map("a", "default")
    counter.data["count"] = str(int(counter.data["count"]) + 1)
    core.replace_namespaced_config_map("a", "default", counter)
"""


@pytest.fixture
def real(program, request):
    program("kube-apiserver")
    return request.getfixturevalue("api_server")


@pytest.fixture(params=["fake_api_server", "real"])
def server(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def kubectl_program(tmp_path_factory, unavailable):
    """The path of kubectl, which is installed from conda-forge like the server."""

    async def install():
        system = rattler.VirtualPackage.detect()
        records = await rattler.solve(
            ["conda-forge"], ["kubernetes-client=1.34"], virtual_packages=system
        )
        await rattler.install(records, prefix, show_progress=False)

    prefix = tmp_path_factory.mktemp("kubectl")
    try:
        asyncio.run(install())
    except Exception as error:
        unavailable(f"Could not install kubectl: {error}")
    return prefix / "bin" / "kubectl"


@pytest.fixture
def kubectl(kubectl_program, real, tmp_path):
    """Runs kubectl on the real server."""

    def run(*args):
        options = [f"--kubeconfig={real.kubeconfig}", f"--cache-dir={tmp_path / 'cache'}"]
        return subprocess.run([kubectl_program, *options, *args], capture_output=True, text=True)

    return run


@pytest.fixture
def operator(real, tmp_path):
    def write(code, name="operator.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(HEAD + textwrap.dedent(code))
        return tmp_path / name

    real.load(crd(WIDGET), CONFIG_MAP.manifest("a"))
    return write
