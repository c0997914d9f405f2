"""Writes under pressure: beside a busy status writer, and where `combine` has it hardest."""

import asyncio
import contextlib
import itertools
import multiprocessing
import time
import tracemalloc
import uuid

from kubernetes import client
from kubernetes_asyncio import client as async_client
from kubernetes_asyncio import config as async_config

import kconflict
from benchmarks import contention, peers
from tests.support.helpers import api_client
from tests.support.objects import DEPLOYMENT, increment

STATUS_EVERY = 0.004


def write_statuses(kubeconfig, where, started):
    apps = client.AppsV1Api(api_client(kubeconfig))
    for count in itertools.count():
        apps.patch_namespaced_deployment_status(*where, {"status": {"replicas": count}})
        started.set()
        time.sleep(STATUS_EVERY)


def scale(deployment):
    deployment.spec.replicas += 1


def beside_a_status_writer(kubeconfig, writes=150):
    """Totals by way of raising `spec.replicas`. The ways take turns."""
    api = api_client(kubeconfig)
    apps, where = client.AppsV1Api(api), (f"busy-{uuid.uuid4().hex[:8]}", "default")
    apps.create_namespaced_deployment("default", DEPLOYMENT.manifest(where[0]))
    ref = kconflict.ObjectRef(apps.read_namespaced_deployment, *where)

    def read_and_replace():
        scale(deployment := apps.read_namespaced_deployment(*where))
        apps.replace_namespaced_deployment(*where, deployment)

    ways = {
        "`update`": lambda: ref.update(scale),
        '`update(scope="/spec")`': lambda: ref.update(scale, scope="/spec"),
        **{peer: peers.retried(peer, read_and_replace) for peer in ("official helper", "tenacity")},
    }
    results = {way: contention.Totals() for way in ways}
    read_and_replace()  # The client builds its validators at first use.
    sent, send = [], api.rest_client.pool_manager.request
    api.rest_client.pool_manager.request = lambda *a, **k: sent.append(None) or send(*a, **k)
    fork = multiprocessing.get_context("fork")
    rival = fork.Process(target=write_statuses, args=(kubeconfig, where, started := fork.Event()))
    rival.start()
    try:
        started.wait()
        for _, (way, write) in itertools.product(range(writes), ways.items()):
            began, totals = time.monotonic(), results[way]
            sent.clear()
            try:
                write()
                totals.latencies.append(time.monotonic() - began)
            except Exception as error:
                contention.gave_up(error)
                totals.give_ups += 1
            totals.seconds += time.monotonic() - began
            totals.requests += len(sent)
    finally:
        rival.kill()
    commits = sum(len(totals.latencies) for totals in results.values())
    assert ref.get().spec.replicas == 2 + commits, "Lost or doubled."
    return results


@contextlib.asynccontextmanager
async def counter(kubeconfig, padding=0):
    core = client.CoreV1Api(api_client(kubeconfig))
    name = contention.create_counter(core)
    core.patch_namespaced_config_map(name, "default", {"data": {"padding": "x" * padding}})
    async with await async_config.new_client_from_config(kubeconfig) as api:
        read = async_client.CoreV1Api(api).read_namespaced_config_map
        yield kconflict.AsyncObjectRef(read, name, "default")


async def commits_of(callers, ref, edit, **options):
    async def call():
        with contextlib.suppress(kconflict.RetriesExhausted):
            await ref.update(edit, **options)

    await asyncio.gather(*(call() for _ in range(callers)))
    return int((await ref.get()).data["count"])


async def patient_among_the_impatient(kubeconfig, combine):
    """The seconds that one caller waits, behind 50 who each give up after 0.5 s and call again."""

    async def slowly(config_map):
        await asyncio.sleep(0.02)
        increment(config_map)

    async def impatient():
        while not done.is_set():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(ref.update(slowly, combine=combine), 0.5)

    async with counter(kubeconfig) as ref, asyncio.TaskGroup() as tasks:
        done = asyncio.Event()
        for _ in range(50):
            tasks.create_task(impatient())
        await asyncio.sleep(1.1)
        began = time.monotonic()
        await ref.update(slowly, combine=combine)
        done.set()
        return time.monotonic() - began


async def blocking_edits(kubeconfig, combine):
    """The commits of 100 callers with `timeout=3`, whose edits block the loop for 50 ms."""

    def slowly(config_map):
        time.sleep(0.05)
        increment(config_map)

    async with counter(kubeconfig) as ref:
        return await commits_of(100, ref, slowly, combine=combine, timeout=3)


async def large_object(kubeconfig, combine):
    """The commits of 1,000 callers with `timeout=10` on 900 kB, and the peak of memory in bytes."""
    async with counter(kubeconfig, padding=900_000) as ref:
        tracemalloc.start()
        commits = await commits_of(1000, ref, increment, combine=combine, timeout=10)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return commits, peak


async def kept_results(kubeconfig):
    """The peak of memory in bytes, for 400 callers on 900 kB who all commit and keep the result."""
    async with counter(kubeconfig, padding=900_000) as ref:
        tracemalloc.start()
        await asyncio.gather(
            *(ref.update(increment, combine=True, timeout=600) for _ in range(400))
        )
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak


def apart_and_combined(case, kubeconfig):
    return [asyncio.run(case(kubeconfig, combine)) for combine in (False, True)]
