"""Crowds of writers in one process, against ground truth. A seed decides who moves when."""

import asyncio
import contextlib
import contextvars
import queue
import random
from concurrent.futures import Future, ThreadPoolExecutor

import pytest
from kubernetes.client import CoreV1Api
from kubernetes_asyncio import client as async_client
from kubernetes_asyncio import config as async_config

import kconflict
from tests.follow_up.conftest import log
from tests.support.helpers import api_client
from tests.support.objects import CONFIG_MAP

CROWDS = 12
WRITER = contextvars.ContextVar("writer")


class Crowd:
    """Writers that move one at a time. They stop before each read, write, arrival and answer."""

    def __init__(self, seed, thing, edit, guard):
        self.random, self.thing, self.edit, self.guard = random.Random(seed), thing, edit, guard
        self.retries = [self.random.random() < 0.7 for _ in range(self.random.randint(2, 4))]
        self.stops = queue.SimpleQueue()
        self.has_lost = False
        self.wrote_after_a_loss = False  # A write that was sent after a lost one has succeeded.

    def stop(self):
        self.stops.put((WRITER.get(), turn := Future()))
        return turn

    def direct(self):
        waiting = dict(self.stops.get(timeout=60) for _ in self.retries)
        while waiting:
            waiting.pop(self.random.choice(sorted(waiting))).set_result(None)
            writer, turn = self.stops.get(timeout=60)
            waiting |= {writer: turn} if turn else {}

    async def write(self, number, core, wait):
        WRITER.set(number)
        try:
            await wait(self.stop())
            with self.guard.reconciling(number) if self.guard else contextlib.nullcontext():
                while not await self.attempt(number, core, wait) and self.retries[number]:
                    await wait(self.stop())
        finally:
            self.stops.put((number, None))

    async def attempt(self, number, core, wait):
        item = self.thing.get()
        await wait(self.stop())
        if self.edit == "count":
            item["data"]["count"] = str(int(item["data"]["count"]) + 1)
        else:
            item["data"][f"key-{number}"] = "here"
        call, is_after_a_loss = core.replace_namespaced_config_map, self.has_lost
        if self.edit == "patch":
            call, version = core.patch_namespaced_config_map, item["metadata"]["resourceVersion"]
            item = {"metadata": {"resourceVersion": version}, "data": {f"key-{number}": "here"}}
        try:
            result = call(self.thing.name, self.thing.namespace, item)
            if asyncio.iscoroutine(result):
                await result
        except Exception:
            log.exception("failed")
            self.has_lost |= not self.retries[number]
            return False
        self.wrote_after_a_loss |= is_after_a_loss
        return True

    def missing_writes(self):
        data = self.thing.get()["data"]
        return len(self.retries) - int(data["count"]) - sum(key.startswith("key-") for key in data)


def in_threads(crowd, kubeconfig):
    api = api_client(kubeconfig)
    send = api.rest_client.pool_manager.request

    def slowly(*args, **kwargs):
        crowd.stop().result()
        response = send(*args, **kwargs)
        crowd.stop().result()
        return response

    async def wait(turn):
        turn.result()

    api.rest_client.pool_manager.request = slowly
    writers = [crowd.write(n, CoreV1Api(api), wait) for n in range(len(crowd.retries))]
    with ThreadPoolExecutor(len(writers)) as pool:
        list(pool.map(asyncio.run, writers))


def in_tasks(crowd, kubeconfig):
    async def main():
        async with await async_config.new_client_from_config(kubeconfig) as api:
            send, wait = api.rest_client.pool_manager._request, asyncio.wrap_future

            async def slowly(*args, **kwargs):
                await wait(crowd.stop())
                response = await send(*args, **kwargs)
                await wait(crowd.stop())
                return response

            api.rest_client.pool_manager._request = slowly
            core = async_client.CoreV1Api(api)
            await asyncio.gather(*(crowd.write(n, core, wait) for n in range(len(crowd.retries))))

    asyncio.run(main())


@pytest.mark.parametrize("run", [in_threads, in_tasks])
@pytest.mark.parametrize(
    ("edit", "has_guard"), [("put", False), ("patch", False), ("count", False), ("count", True)]
)
def test_object_is_reported_if_and_only_if_it_lost_a_write(
    run, edit, has_guard, thing, plane, reports
):
    kconflict.install()
    verdicts = []
    with kconflict.ReconcileGuard() as guard, ThreadPoolExecutor(1) as pool:
        for seed in range(CROWDS):
            shared = thing(CONFIG_MAP, f"crowd-{seed}").create()
            crowd = Crowd(f"{edit} {has_guard} {seed}", shared, edit, has_guard and guard)
            running = pool.submit(run, crowd, plane.kubeconfig)
            crowd.direct()
            running.result()
            is_reported, has_lost = bool(reports()), crowd.missing_writes() > 0
            # A later job on the same lines and keys looks like a retry, unless it has another key.
            if edit != "count" or has_guard or not crowd.wrote_after_a_loss:
                verdicts.append((seed, is_reported, has_lost))
    assert [one for one in verdicts if one[1] != one[2]] == []
    assert {has_lost for _, _, has_lost in verdicts} == {False, True}
