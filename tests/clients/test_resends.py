"""A write that may have conflicted with itself is not retried, and its 409 stays an error."""

import asyncio
import importlib
import inspect
import itertools
import logging
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pykube
import pytest
import tenacity
import urllib3
from kubernetes import client as k8s
from kubernetes.dynamic import DynamicClient
from kubernetes.dynamic.exceptions import ConflictError
from kubernetes_asyncio import client as async_k8s

from kconflict import (
    OutcomeUnknown,
    ReconcileGuard,
    classify,
    install,
    is_conflict,
    retry_on_conflict,
)
from tests.kopf_run.test_real_run import kopf_run
from tests.support import clients
from tests.support.helpers import api_client
from tests.support.objects import CONFIG_MAP, WIDGET, increment, write_stale
from tests.support.relay import Canned, busy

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


def test_users_retry_client_around_the_session(counter, relay):
    aiohttp_retry = pytest.importorskip("aiohttp_retry")

    async def main():
        async with async_k8s.ApiClient(async_k8s.Configuration(host=relay.url)) as api:
            api.rest_client.pool_manager = aiohttp_retry.RetryClient(api.rest_client.pool_manager)
            await retry_on_conflict(adder(async_k8s.CoreV1Api(api), counter))()

    relay.once("PUT", "503")
    with pytest.raises(OutcomeUnknown):
        asyncio.run(main())
    assert count(counter) == 1


def test_pykube_that_is_set_to_resend_a_patch(counter, relay, caplog):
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
    install()
    relay.once("PATCH", "drop")
    log_it(add.__wrapped__)
    assert [one.levelname for one in caplog.records if one.name == "app"] == ["ERROR"]


@pytest.mark.parametrize("way", ["thread", "wrapped", "raised anew", "noted", "nested"])
def test_however_the_conflict_reaches_the_decorator(counter, relay, way):
    add = adder(core := k8s.CoreV1Api(api_client(relay.kubeconfig)), counter)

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
        try:
            add()
        except k8s.ApiException:
            if way == "noted":
                write_stale(core, counter.name, counter.namespace)
            raise k8s.ApiException(status=409) from None

    relay.once("PUT", "drop")
    with pytest.raises(OutcomeUnknown):
        write()
    assert count(counter) == 1


@pytest.mark.parametrize("decorate", [retry_on_conflict, lambda add: add])
def test_write_that_handles_an_unknown_outcome_is_retried(counter, relay, decorate):
    add = adder(k8s.CoreV1Api(api_client(relay.kubeconfig)), counter)
    relay.once("PUT", "drop")
    try:
        decorate(add)()
    except (OutcomeUnknown, k8s.ApiException):
        relay.once("PUT", counter.touch)
        retry_on_conflict(add)()
    assert count(counter) == 2


@official
def test_loop_of_the_users_counts_once(client, add, counter, relay):
    if client.is_async:  # The sync client needs nothing.
        install(retry_within=None)
    retrying = tenacity.Retrying(retry=tenacity.retry_if_exception(is_conflict))
    relay.once("PUT", counter.touch)
    relay.once("PUT", "drop")
    with pytest.raises(Exception, match="409") as raised:
        retrying(lambda: clients.wait(add()))
    assert (count(counter), classify(raised.value).kind) == (1, "resent")


@pytest.mark.parametrize(("fault", "kind"), [("drop", "resent"), ("rival", "stale")])
def test_dynamic_client(counter, relay, fault, kind):
    resources = DynamicClient(api_client(relay.kubeconfig)).resources
    resource, item = resources.get(api_version="v1", kind="ConfigMap"), counter.get()
    item["data"]["count"] = "1"
    relay.once("PUT", "drop" if fault == "drop" else counter.touch)
    with pytest.raises(ConflictError) as raised:
        resource.replace(body=item, namespace=counter.namespace)
    assert classify(raised.value).kind == kind


@official
def test_refused_500_and_then_a_rivals_409_is_an_ordinary_conflict(add, counter, relay):
    install()
    relay.once("PUT", Canned(500))
    relay.once("PUT", counter.touch)

    async def twice():
        with pytest.raises(Exception, match="500"):
            await add()
        await add()

    if not inspect.iscoroutinefunction(add):
        with pytest.raises(Exception, match="500"):
            add()
    with pytest.raises(Exception, match="409") as raised:
        clients.wait(twice() if inspect.iscoroutinefunction(add) else add())
    assert is_conflict(raised.value)


def test_another_services_resend_is_not_ours(counter, relay):
    add = adder(k8s.CoreV1Api(api_client(relay.kubeconfig)), counter)
    retries = urllib3.Retry(1, status_forcelist=[503], raise_on_status=False)

    @retry_on_conflict
    def notify_and_add():
        relay.once("DELETE", Canned(503))
        relay.once("DELETE", Canned(409))
        assert urllib3.PoolManager().request("DELETE", relay.url, retries=retries).status == 409
        add()

    relay.once("PUT", counter.touch)
    notify_and_add()
    assert count(counter) == 1


def test_writes_that_overlap_on_one_session_are_told_apart(thing, relay):
    counters = [thing(CONFIG_MAP, f"counter-{n}").create() for n in range(4)]
    faults = {"counter-0": "drop", "counter-1": counters[1].touch}
    arrived = threading.Barrier(len(counters))
    waiting = {one.name for one in counters}

    def choose_fault(method, path):
        if method == "PUT" and (name := path.rpartition("/")[2]) in waiting:
            waiting.remove(name)
            return faults.get(name) if name == "counter-0" else lambda: meet(faults.get(name))
        return arrived.wait if method == "PUT" else None

    def meet(rival):
        arrived.wait()
        return rival and rival()

    async def main():
        async with async_k8s.ApiClient(async_k8s.Configuration(host=relay.url)) as api:
            adds = (adder(async_k8s.CoreV1Api(api), one)() for one in counters)
            errors = await asyncio.gather(*adds, return_exceptions=True)
            assert api.rest_client.pool_manager.trace_configs == []
            return [error and classify(error).kind for error in errors]

    install()
    relay.choose_fault = choose_fault
    assert asyncio.run(main()) == ["resent", "stale", None, None]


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


LATE_IMPORT_AND_LOG = """
import asyncio, logging, sys, kconflict
kconflict.install({options})
from {package} import client

async def main(url, namespace, name):
    core = client.CoreV1Api(api := client.ApiClient(client.Configuration(host=url)))
    done = lambda result: result if asyncio.iscoroutine(result) else asyncio.sleep(0, result)
    item = await done(core.read_namespaced_config_map(name, namespace))
    item.data["count"] = "1"
    try:
        await done(core.replace_namespaced_config_map(name, namespace, item))
    except Exception:
        logging.exception("The update failed")
    await done(api.close())

asyncio.run(main(*sys.argv[1:]))
"""


@pytest.mark.parametrize(
    ("package", "options"),
    [("kubernetes", ""), ("kubernetes.aio", "retry_within=None"), ("kubernetes_asyncio", "")],
)
def test_install_before_the_clients_import(counter, relay, package, options):
    pytest.importorskip(package)
    relay.once("PUT", "drop")
    code = LATE_IMPORT_AND_LOG.format(package=package, options=options)
    command = [sys.executable, "-c", code, relay.url, counter.namespace, counter.name]
    said = subprocess.run(command, capture_output=True, text=True).stderr
    assert said.startswith("ERROR:root:The update failed")


def log_its_text_later(add):
    with pytest.raises(Exception, match="409") as raised:
        clients.wait(add())
    logging.getLogger("app").error(f"The update failed: {raised.value}")


def log_before_sleep(add):
    def stop_here(_seconds):
        raise InterruptedError

    log = tenacity.before_sleep_log(logging.getLogger("app"), logging.ERROR)
    with pytest.raises(InterruptedError):
        tenacity.Retrying(before_sleep=log, sleep=stop_here)(lambda: clients.wait(add()))


def log_it(add):
    try:
        clients.wait(add())
    except Exception:
        logging.getLogger("app").exception("The update failed")


def log_its_text(add):
    try:
        clients.wait(add())
    except Exception as error:
        logging.getLogger("app").error(f"The update failed: {error}")


def guard_it(add):
    with ReconcileGuard() as guard, guard.reconciling("default/counter"):
        clients.wait(add())


def guard_it_wrapped(add):
    with ReconcileGuard() as guard, guard.reconciling("default/counter"):
        try:
            clients.wait(add())
        except Exception as error:
            raise RuntimeError("The update failed.") from error


@official
@pytest.mark.parametrize(
    ("run", "retry_within"),
    [
        *itertools.product([log_it, log_its_text, log_before_sleep, guard_it], [120, None]),
        (guard_it_wrapped, 120),
        (log_its_text_later, 120),
    ],
)
def test_its_conflict_stays_an_error_and_a_rivals_does_not(
    add, counter, relay, caplog, run, retry_within
):
    for logger in ("app", "kconflict"):
        caplog.set_level(logging.DEBUG, logger)
    install(retry_within=retry_within)
    for fault in ("drop", counter.touch):
        relay.once("PUT", fault)
        run(add)
    levels = [one.levelname for one in caplog.records if one.name in ("app", "kconflict")]
    assert (levels, count(counter)) == (["ERROR", "DEBUG"], 1)


OPERATOR = """
import kopf, kconflict.kopf
{install}()
from kubernetes import client, config

@kopf.on.create("widgets")
def add(namespace, **_):
    core = client.CoreV1Api(config.new_client_from_config({kubeconfig!r}))
    item = core.read_namespaced_config_map({name!r}, namespace)
    item.data["count"] = str(int(item.data["count"]) + 1)
    core.replace_namespaced_config_map({name!r}, namespace, item)
"""


@pytest.mark.parametrize("install", ["kconflict.install", "kconflict.kopf.install"])
def test_under_kopf_it_is_an_error_and_gets_no_quick_retry(
    counter, thing, plane, relay, tmp_path, install
):
    code = OPERATOR.format(install=install, kubeconfig=str(relay.kubeconfig), name=counter.name)
    (path := tmp_path / "adds.py").write_text(code)
    thing(WIDGET).create()
    relay.once("PUT", "drop")
    with kopf_run(path, counter.namespace, "--verbose", KUBECONFIG=plane.kubeconfig) as run:
        run.wait_for("Handler 'add' failed")
    [line] = run.saying("Handler 'add' failed")
    assert ("[ERROR " in line, "temporarily" in line, count(counter)) == (True, False, 1)
