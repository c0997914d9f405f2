"""The decorator does not retry a write that may have conflicted with itself."""

import asyncio
import importlib
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pykube
import pytest
import urllib3
from kubernetes import client as k8s

from kconflict import OutcomeUnknown, retry_on_conflict
from tests.support import clients
from tests.support.helpers import api_client
from tests.support.objects import increment
from tests.support.relay import busy

official = pytest.mark.parametrize(
    "client", [name for name in clients.NAMES if "typed" in name], indirect=True
)


def adder(core, counter):
    """Return a function that raises the counter with a read and a replace."""

    def add():
        item = core.read_namespaced_config_map(counter.name, counter.namespace)
        increment(item)
        core.replace_namespaced_config_map(counter.name, counter.namespace, item)

    async def add_async():
        item = await core.read_namespaced_config_map(counter.name, counter.namespace)
        increment(item)
        await core.replace_namespaced_config_map(counter.name, counter.namespace, item)

    return add if type(core).__module__.startswith("kubernetes.client") else add_async


def count(counter):
    return int(counter.get()["data"]["count"])


@pytest.fixture
def add(client, counter):
    core = importlib.import_module(f"{client.package}.client").CoreV1Api(client.api)
    return adder(core, counter)


@official
def test_lost_answer_is_not_retried(add, counter, relay):
    relay.once("PUT", "drop")
    with pytest.raises(OutcomeUnknown, match="sent it again") as raised:
        clients.wait(retry_on_conflict(add)())
    assert (count(counter), raised.value.__cause__.status) == (1, 409)


@official
def test_write_that_never_arrived_is_still_resent(add, counter, relay):
    relay.once("PUT", "cut")
    clients.wait(retry_on_conflict(add)())
    assert (count(counter), len(relay.writes)) == (1, 2)


@official
def test_rivals_conflict_is_retried_after_a_lost_read_and_an_earlier_resend(add, counter, relay):
    relay.once("PUT", "drop")
    with pytest.raises(OutcomeUnknown):
        clients.wait(retry_on_conflict(add)())
    relay.once("GET", "drop")
    relay.once("PUT", counter.touch)
    clients.wait(retry_on_conflict(add)())
    assert count(counter) == 2


@official
def test_request_outside_the_decorator_is_as_before(add, counter, relay):
    clients.wait(retry_on_conflict(add)())
    relay.once("PUT", "drop")
    with pytest.raises(Exception, match="409") as raised:
        clients.wait(add())
    assert (raised.value.status, len(relay.writes)) == (409, 3)


@pytest.mark.parametrize("faults", [["503"], ["drop", busy()]])
def test_users_retry_settings_for_urllib3(counter, relay, faults):
    retries = urllib3.Retry(5, status_forcelist=[429, 503])
    add = adder(k8s.CoreV1Api(api_client(relay.kubeconfig, retries=retries)), counter)
    for fault in faults:
        relay.once("PUT", fault)
    with pytest.raises(OutcomeUnknown):
        retry_on_conflict(add)()
    relay.once("PUT", busy())  # A 429 has stored nothing, so the conflict is the rival's.
    relay.once("PUT", counter.touch)
    retry_on_conflict(add)()
    assert count(counter) == 2


def test_users_retry_settings_for_aiohttp(counter, relay):
    aio = pytest.importorskip("kubernetes.aio.client")

    async def main():
        async with aio.ApiClient(aio.Configuration(host=relay.url, retries=3)) as api:
            await retry_on_conflict(adder(aio.CoreV1Api(api), counter))()

    relay.once("PUT", "503")
    with pytest.raises(OutcomeUnknown):
        asyncio.run(main())
    assert count(counter) == 1


def test_pykube_that_is_set_to_resend_a_patch(counter, relay):
    config = pykube.KubeConfig.from_file(relay.kubeconfig)
    retries = urllib3.Retry(3, allowed_methods=None)
    adapter = pykube.http.KubernetesHTTPAdapter(config, max_retries=retries)
    api = pykube.HTTPClient(config, http_adapter=adapter)

    @retry_on_conflict
    def add():
        item = pykube.ConfigMap(api, counter.get())
        item.obj["data"]["count"] = str(count(counter) + 1)
        item.update()

    relay.once("PATCH", "drop")
    with pytest.raises(OutcomeUnknown):
        add()
    assert count(counter) == 1


@pytest.mark.parametrize("way", ["thread", "wrapped", "raised anew", "nested"])
def test_however_the_conflict_reaches_the_decorator(counter, relay, way):
    add = adder(k8s.CoreV1Api(api_client(relay.kubeconfig)), counter)

    def in_a_thread():
        with ThreadPoolExecutor() as pool:
            return pool.submit(add).exception()

    @retry_on_conflict
    def write():
        if way == "thread":
            raise in_a_thread()
        if way == "wrapped":
            raise RuntimeError("The update failed.") from in_a_thread()
        if way == "nested":
            return retry_on_conflict(add)()
        with pytest.raises(k8s.ApiException):
            add()
        raise k8s.ApiException(status=409)

    relay.once("PUT", "drop")
    with pytest.raises(OutcomeUnknown):
        write()
    assert count(counter) == 1


def test_write_that_handles_an_unknown_outcome_is_retried(counter, relay):
    add = retry_on_conflict(adder(k8s.CoreV1Api(api_client(relay.kubeconfig)), counter))
    relay.once("PUT", "drop")
    try:
        add()
    except OutcomeUnknown:
        relay.once("PUT", counter.touch)
        add()
    assert count(counter) == 2


def test_mocked_connection_pool_is_left_alone():
    for autospec in (True, None):
        with mock.patch("urllib3.HTTPConnectionPool.urlopen", autospec=autospec) as urlopen:
            assert retry_on_conflict(lambda: urllib3.HTTPConnectionPool.urlopen)() is urlopen


LATE_IMPORT = """
import asyncio, sys, kconflict

@kconflict.retry_on_conflict
async def add(url, namespace, name):
    from kubernetes_asyncio import client
    async with client.ApiClient(client.Configuration(host=url)) as api:
        item = await client.CoreV1Api(api).read_namespaced_config_map(name, namespace)
        item.data["count"] = str(int(item.data["count"]) + 1)
        await client.CoreV1Api(api).replace_namespaced_config_map(name, namespace, item)

asyncio.run(add(*sys.argv[1:]))
"""


def test_client_that_the_function_imports_as_it_runs(counter, relay):
    relay.once("PUT", "drop")
    command = [sys.executable, "-c", LATE_IMPORT, relay.url, counter.namespace, counter.name]
    assert "OutcomeUnknown" in subprocess.run(command, capture_output=True, text=True).stderr
    assert count(counter) == 1
