"""Many writers, one object."""

import asyncio
import itertools
import multiprocessing
import statistics
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from kubernetes import client
from kubernetes.aio import client as aio_client
from kubernetes.aio import config as aio_config

import kconflict
from benchmarks import peers
from tests.support.helpers import api_client

# Processes, and threads in each. None stands for coroutines.
SHAPES = {
    "1x8": (1, 8),
    "1x32": (1, 32),
    "8x1": (8, 1),
    "4x8": (4, 8),
    "200 coroutines": (None, 200),
}


@dataclass
class Totals:
    latencies: list = field(default_factory=list)  # Of the writes that committed.
    give_ups: int = 0
    requests: int = 0
    seconds: float = 0
    miscounted: int = 0  # Lost or doubled.
    rounds: list = field(default_factory=list)  # The percentiles of each.

    def add(self, other):
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)

    @property
    def rate(self):
        return len(self.latencies) / self.seconds

    @property
    def cost(self):
        return self.requests / len(self.latencies)

    def percentile(self, rank):
        # Not pooled: the machine's speed drifts between rounds, which would pass for a long tail.
        return statistics.median(percentiles[rank - 1] for percentiles in self.rounds)


def create_counter(core):
    name = f"counter-{uuid.uuid4().hex[:8]}"
    core.create_namespaced_config_map(
        "default", {"metadata": {"name": name}, "data": {"count": "0"}}
    )
    return name


def read_counter(core, name):
    return int(core.read_namespaced_config_map(name, "default").data["count"])


def count_calls(owner):
    """Wraps `owner.request`. The next value of the result is the number of calls so far."""
    calls, send = itertools.count(), owner.request
    owner.request = lambda *args, **kwargs: (next(calls), send(*args, **kwargs))[1]
    return calls


def gave_up(error):
    if not (peers.is_409(error) or isinstance(error, kconflict.RetriesExhausted)):
        raise error
    return


def summarise(results, requests, started):
    results = list(itertools.chain(*results))
    latencies = [latency for latency in results if latency is not None]
    return Totals(latencies, results.count(None), requests, time.monotonic() - started)


def run_threads(kubeconfig, peer, name, threads, seconds, ready):
    api = api_client(kubeconfig)
    core = client.CoreV1Api(api)
    write = peers.writer(peer, core, name)

    def work(_):
        results = []
        while (began := time.monotonic()) < started + seconds:
            try:
                write()
                results.append(time.monotonic() - began)
            except Exception as error:
                results.append(gave_up(error))
        return results

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(lambda _: read_counter(core, name), range(threads)))  # Opens connections.
        requests = count_calls(api.rest_client.pool_manager)
        ready.wait()
        started = time.monotonic()
        return summarise(list(pool.map(work, range(threads))), next(requests), started)


async def run_coroutines(kubeconfig, peer, name, coroutines, seconds):
    configuration = aio_client.Configuration()
    await aio_config.load_kube_config(kubeconfig, client_configuration=configuration)
    async with aio_client.ApiClient(configuration) as api:
        core = aio_client.CoreV1Api(api)
        write = peers.writer(peer, core, name, is_async=True)
        await peers.writer(
            peer, core, create_counter(client.CoreV1Api(api_client(kubeconfig))), True
        )()

        async def work():
            results = []
            while (began := time.monotonic()) < started + seconds:
                try:
                    await write()
                    results.append(time.monotonic() - began)
                except Exception as error:
                    results.append(gave_up(error))
            return results

        requests, started = count_calls(api.rest_client.pool_manager), time.monotonic()
        results = await asyncio.gather(*(work() for _ in range(coroutines)))
        return summarise(results, next(requests), started)


def run_once(kubeconfig, peer, shape, seconds):
    core = client.CoreV1Api(api_client(kubeconfig))
    # The client builds its validators at first use. The forked workers inherit them.
    peers.writer(peer, core, create_counter(core))()
    name = create_counter(core)
    processes, writers = shape
    if processes is None:
        parts = [asyncio.run(run_coroutines(kubeconfig, peer, name, writers, seconds))]
    else:
        fork = multiprocessing.get_context("fork")
        with fork.Manager() as manager, fork.Pool(processes) as pool:
            job = (kubeconfig, peer, name, writers, seconds, manager.Barrier(processes))
            parts = pool.starmap(run_threads, [job] * processes, chunksize=1)
    totals = Totals()
    for part in parts:
        totals.add(part)
    totals.seconds = max(part.seconds for part in parts)
    totals.rounds = [statistics.quantiles(totals.latencies, n=100)]
    totals.miscounted = abs(read_counter(core, name) - len(totals.latencies))
    return totals


def measure(kubeconfig, rounds, seconds):
    """Totals by shape and peer. The peers take turns, so that a slow minute hits them alike."""
    results = {shape: {peer: Totals() for peer in peers.NAMES} for shape in SHAPES}
    for round_, shape, peer in itertools.product(range(rounds), SHAPES, peers.NAMES):
        print(f"round {round_ + 1} of {rounds}: {shape}, {peer}", flush=True)
        results[shape][peer].add(run_once(kubeconfig, peer, SHAPES[shape], seconds))
    return results
