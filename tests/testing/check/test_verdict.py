"""What a check says: whom it blames, what it did not cover, and at what length."""

import asyncio
import inspect
import threading
import time

import kr8s
import lightkube
import pykube
import pytest
from kubernetes import client
from kubernetes_asyncio import client as async_client
from lightkube.resources.core_v1 import ConfigMap

from tests.support.objects import CONFIG_MAP
from tests.support.private import run_limit, waiting
from tests.testing.check.programs import MAP, MAPS, add_one, data, failure
from tests.testing.test_plugin import run_pytest


@pytest.fixture
def fake(fake_api_server):
    """The plugin's server, to which each client's default leads."""
    return fake_api_server


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"{__file__}:{first + next(n for n, line in enumerate(lines) if text in line)}"


def bump(values):
    return {"data": {"count": str(int(values["count"]) + 1)}}


def with_lightkube():
    api = lightkube.Client()
    api.patch(ConfigMap, "a", bump(api.get(ConfigMap, "a").data))


def with_pykube():
    item = pykube.ConfigMap.objects(pykube.HTTPClient(pykube.KubeConfig.from_env())).get(name="a")
    item.patch(bump(item.obj["data"]))


def with_kr8s():
    (item := kr8s.objects.ConfigMap("a")).refresh()
    item.patch(bump(item.raw["data"]))


async def with_async_lightkube():
    api = lightkube.AsyncClient()
    await api.patch(ConfigMap, "a", bump((await api.get(ConfigMap, "a")).data))


async def with_kubernetes_asyncio():
    async def other_work():
        await core.read_namespaced_config_map("b", "default")

    async with async_client.ApiClient() as api:
        core = async_client.CoreV1Api(api)
        item = await core.read_namespaced_config_map("a", "default")
        other = asyncio.create_task(other_work())
        try:
            await core.patch_namespaced_config_map("a", "default", bump(item.data))
        finally:
            await other


@pytest.mark.parametrize(
    "program",
    [with_lightkube, with_pykube, with_kr8s, with_async_lightkube, with_kubernetes_asyncio],
)
def test_a_finding_names_the_line_of_its_write(fake, fake_api, program):
    assert f"with 200, at {line_of(program, '.patch')}\n" in failure(fake, program)


def test_a_finding_blames_only_the_write_that_overwrites(fake, fake_api):
    def scenario():
        item = fake_api.get(MAP)
        fake_api.merge(MAP, {"data": {"innocent": "1"}})
        del item["metadata"]["resourceVersion"]
        fake_api.send("PUT", MAP, item)

    message = failure(fake, scenario)
    assert ("1 of the 2 writes" in message, "PATCH" in message) == (True, False)
    assert line_of(scenario, "PUT") in message


def test_a_finding_lists_nothing_that_a_later_load_would_have_caused(fake, fake_api):
    def scenario():
        assert fake_api.try_edit(MAP, data(first="1")) == 200
        fake.load(CONFIG_MAP.manifest("a") | {"data": {"loaded": "1"}}, CONFIG_MAP.manifest("c"))
        fake_api.merge(f"{MAPS}/b", {"data": {"reaction": "1"}})

    fields = [line.strip() for line in failure(fake, scenario).splitlines() if '"default/' in line]
    assert fields == ['configmaps "default/a": /data/first is missing']


def test_writes_that_nothing_retries_are_one_line_though_another_thread_polls(
    fake, fake_api, capsys
):
    def work():
        for name in ("a", "b"):
            fake_api.merge(f"{MAPS}/{name}", {"data": {"new": "1"}})

    def scenario():
        (worker := threading.Thread(target=work)).start()
        worker.join()
        for _ in range(3):
            if core.read_namespaced_config_map("b", "default").data:
                break

    core = client.CoreV1Api()
    assert len(fake.check_conflicts(scenario)) == 2
    assert "would lose 2 of the 2 writes" in capsys.readouterr().err.splitlines()[-1]


def test_a_wait_before_the_program_has_tried_again_is_not_compared(fake, fake_api, monkeypatch):
    def scenario():
        for _ in range(2):
            if fake_api.send("GET", f"{MAPS}/c").code == 404:
                fake_api.send("POST", MAPS, CONFIG_MAP.manifest("c"))
            fake.wait_until_quiet(0.01)

    monkeypatch.setattr(waiting, "_RETRY_WITHIN", 0)
    assert len(fake.check_conflicts(scenario)) == 1


@pytest.mark.parametrize("swallows_errors", [False, True])
def test_a_run_that_polls_for_ever_is_ended(fake, fake_api, monkeypatch, swallows_errors):
    def scenario():
        if fake_api.try_edit(MAP, add_one) == 503:
            return
        while (answer := fake_api.send("GET", MAP)).code != 200 or (
            answer.body["data"]["count"] != "1"
        ):
            assert answer.code == 200 or swallows_errors
            time.sleep(0.005)

    monkeypatch.setattr(run_limit, "_MORE_SECONDS", 0)
    assert "The scenario did not end" in failure(fake, scenario)


def test_a_run_that_only_backs_off_for_long_is_not_ended(fake, fake_api, monkeypatch):
    def scenario():
        while fake_api.try_edit(MAP, add_one) != 200:
            time.sleep(0.3)

    monkeypatch.setattr(run_limit, "_MORE_SECONDS", 0)
    assert len(fake.check_conflicts(scenario)) == 1


NOISY = """
import contextlib, itertools, logging
from kubernetes import client

def test_it(fake_api_server):
    names, runs = [f"m{n}" for n in range(8)], itertools.count()
    for name in names:
        fake_api_server.load({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}})
    print("set up")

    def scenario():
        core, run = client.CoreV1Api(), next(runs)
        for name in names:
            item = core.read_namespaced_config_map(name, "default")
            item.data = {f"{name}-{n}": "1" for n in range(30)}
            for n in range(10):
                print("printed in run", run, name, n)
            try:
                core.replace_namespaced_config_map(name, "default", item)
            except client.ApiException as error:
                logging.exception("got %s for %s", error.status, name)

    fake_api_server.check_conflicts(scenario)
"""


def test_a_failing_check_prints_little_unless_output_is_live(tmp_path):
    run = run_pytest(tmp_path, NOISY, CI="")
    assert len(run.lines) <= 150
    assert all(map(run.saying, ["set up", "got 409 for m0", "8. PUT", "log of finding 1"]))
    assert not run.saying("got 503")
    assert len(run_pytest(tmp_path, NOISY, PYTEST_ADDOPTS="-s").saying("printed in run")) > 1000
