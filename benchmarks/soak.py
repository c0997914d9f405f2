"""Processes increment shared counters through a faulty relay, and across an API server restart."""

import argparse
import collections
import logging
import multiprocessing
import random
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import urllib3
from kubernetes import client

import kconflict
from benchmarks.contention import create_counter, read_counter
from tests.support.helpers import api_client
from tests.support.objects import increment
from tests.support.private import ControlPlane
from tests.support.relay import Relay, busy

PROCESSES, THREADS, COUNTERS = 4, 4, 3
FAULTS = {
    None: 875,
    **dict.fromkeys(["drop", "cut", "503"], 25),
    "hang": 2,
    (lambda: time.sleep(0.2)): 23,
    busy(0): 20,
    busy(1): 5,
}


def write_for(kubeconfig, names, seconds):
    read = client.CoreV1Api(api_client(kubeconfig)).read_namespaced_config_map
    deadline = time.monotonic() + seconds

    def work(_):
        tally, last = collections.Counter(), {}
        while time.monotonic() < deadline:
            name = random.choice(names)
            options = {"scope": "/data", "seen": last.get(name), "combine": True}
            chosen = {key: value for key, value in options.items() if random.random() < 0.5}
            try:
                ref = kconflict.ObjectRef(read, name, "default", _request_timeout=3)
                last[name] = ref.update(increment, **chosen)
                tally[name, "successes"] += 1
            except kconflict.OutcomeUnknown:
                tally[name, "unknown"] += 1
            except kconflict.RetriesExhausted:
                tally[name, "give_ups"] += 1
            except (client.ApiException, urllib3.exceptions.HTTPError):
                tally[name, "failed"] += 1
                time.sleep(0.1)
        return tally

    with ThreadPoolExecutor(THREADS) as pool:
        return sum(pool.map(work, range(THREADS)), collections.Counter())


def quiet():
    """urllib3 warns of each read that it retries."""
    logging.getLogger("urllib3").setLevel(logging.ERROR)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    seconds = parser.parse_args().seconds
    spawn = multiprocessing.get_context("spawn")  # The relay's threads must not be forked.
    with (
        ControlPlane() as plane,
        Relay(plane) as relay,
        ProcessPoolExecutor(PROCESSES, spawn, quiet) as pool,
    ):
        quiet()
        core = client.CoreV1Api(api_client(plane.kubeconfig))
        names = [create_counter(core) for _ in range(COUNTERS)]
        relay.choose_fault = lambda *_: random.choices(list(FAULTS), list(FAULTS.values()))[0]
        jobs = [pool.submit(write_for, relay.kubeconfig, names, seconds) for _ in range(PROCESSES)]
        time.sleep(seconds / 2)
        plane.restart_api_server()
        tally = sum((job.result() for job in jobs), collections.Counter())
        counts = {name: read_counter(core, name) for name in names}

    holds = True
    for name, count in counts.items():
        successes, unknown, failed, give_ups = (
            tally[name, what] for what in ("successes", "unknown", "failed", "give_ups")
        )
        holds &= 0 < successes <= count <= successes + unknown and not give_ups
        print(f"{name}: {count=} {successes=} {unknown=} {failed=} {give_ups=}")
    print(
        "Every counter is within its bounds." if holds else "A write was lost, doubled or given up."
    )
    sys.exit(not holds)


if __name__ == "__main__":
    main()
