"""Run every benchmark against a throwaway API server, and print the results."""

import argparse
import asyncio
import multiprocessing
import os
import platform
import re
import time
from importlib.metadata import version

from kubernetes import client

from benchmarks import check, contention, one_writer, overhead, peers, pressure, recovery, report
from benchmarks.report import at_least, at_most, versus
from tests.support.helpers import api_client
from tests.support.private import ControlPlane
from tests.support.process import ROOT

PAGE = ROOT / "docs" / "benchmarks.md"
GENERATED = re.compile(r"(?<=<!-- results -->\n).*(?=<!-- end of results -->)", re.DOTALL)


def contention_targets(results):
    ours = {shape: by_peer["kconflict"] for shape, by_peer in results.items()}
    crowd, official = ours["1x32"], results["1x32"]["official helper"]
    every = [by_peer[peer] for by_peer in results.values() for peer in peers.OURS]
    yield at_most("Give-ups, all shapes", sum(t.give_ups for t in every), 0)
    yield at_most("Lost or doubled, all shapes", sum(t.miscounted for t in every), 0)
    for shape, limit in (("1x32", 2.05), ("4x8", 3), ("8x1", results["8x1"]["tenacity"].cost)):
        yield at_most(f"{shape}: requests per commit", ours[shape].cost, limit)
    yield at_least(
        "1x32: commits/s, as a multiple of the official helper's", crowd.rate / official.rate, 2.5
    )
    yield at_most("1x32: p99, as a multiple of p50", crowd.percentile(99) / crowd.percentile(50), 2)

    combined = {shape: by_peer["kconflict, combine"] for shape, by_peer in results.items()}
    yield at_most("`combine`, 1x32: requests per commit", combined["1x32"].cost, 0.15)
    what = "`combine`, 1x32: commits/s, as a multiple of the official helper's"
    yield at_least(what, combined["1x32"].rate / official.rate, 25)
    for shape in ("4x8", "200 coroutines"):
        best = max(t.rate for peer, t in results[shape].items() if peer not in peers.OURS)
        what = f"`combine`, {shape}: commits/s, as a multiple of the best peer's"
        yield at_least(what, combined[shape].rate / best, 3)


def busy_targets(busy):
    ours, where = busy["`update`"], "beside a busy status writer"
    yield at_most(f"`update`, {where}: give-ups", ours.give_ups, 0)
    for peer, whose, limit in (
        ("tenacity", "tenacity's", 0.5),
        ("official helper", "the official helper's", 3),
    ):
        what = f"`update`, {where}: time per commit, as a multiple of {whose}"
        yield at_most(what, busy[peer].rate / ours.rate, limit)
    yield at_most(f"`scope`, {where}: requests per commit", busy['`update(scope="/spec")`'].cost, 2)


def hard_combine_targets(kubeconfig):
    apart, combined = pressure.apart_and_combined(pressure.patient_among_the_impatient, kubeconfig)
    what = "`combine`, behind 50 impatient callers: seconds that a patient one waits"
    yield at_most(what, combined, 1, f"{apart:.2f} without")
    apart, combined = pressure.apart_and_combined(pressure.blocking_edits, kubeconfig)
    yield at_least(
        "`combine`, 100 edits that block for 50 ms: commits", combined, apart, f"{apart} without"
    )
    apart, combined = pressure.apart_and_combined(pressure.large_object, kubeconfig)
    yield at_least(
        "`combine`, 1,000 callers on 900 kB: commits", combined[0], apart[0], f"{apart[0]} without"
    )
    yield at_most("The same: peak MB", combined[1] / 1e6, 100, f"{apart[1] / 1e6:.0f} without")
    what = "`combine`, 400 callers on 900 kB who keep their results: peak MB"
    yield at_most(what, asyncio.run(pressure.kept_results(kubeconfig)) / 1e6, 150)


def one_writer_targets(kubeconfig):
    (ours, seen, plain), _ = one_writer.on_a_config_map(kubeconfig)
    times, cpu = one_writer.on_a_deployment(kubeconfig)
    for what, seconds, limit in (
        ("One writer: time, as a multiple of a plain read and replace", [ours, plain], 1.2),
        ("One writer with `seen`: the same", [seen, plain], 0.85),
        ("One writer on a Deployment with 20 variables: the same", times[::2], 1.1),
        ("The same: the client's CPU", cpu[::2], 1.15),
        ("The same, if `result.object` is used: time", times[1:], 1.1),
        ("The same, if `result.object` is used: CPU", cpu[1:], 1.15),
    ):
        yield at_most(what, seconds[0] / seconds[1], limit, versus(seconds))


def overhead_targets(kubeconfig):
    for what, seconds, limit in (
        (
            "A watched request: time, as a multiple of an unwatched one's",
            overhead.watched_request(kubeconfig),
            1.02,
        ),
        ("A watched list: the same", overhead.watched_list(kubeconfig), 1.02),
        ("An info event: time with the processor, as a multiple", overhead.info_event(), 1.05),
        ("An info record: time after `install()`, as a multiple", overhead.stdlib_record(), 1.1),
    ):
        yield at_most(what, seconds[0] / seconds[1], limit, versus(seconds))
    first, again, logged = overhead.conflict_event(kubeconfig)
    what = "How many times cheaper a downgraded conflict is than one logged with its traceback"
    yield at_least(f"{what}: one 409, again and again", logged / again, 12, versus([logged, again]))
    yield at_least("The same, for a new 409 each time", logged / first, 8, versus([logged, first]))
    labels = {
        "object": "Diff of an object: growth in time from 100 kB to 1 MB",
        "list": "Diff of a list: growth in time from 500 to 5,000 elements",
        "text": "Worst text match: growth in time from a tenth of the size limit to all of it",
    }
    for name, (small, large) in overhead.growth().items():
        yield at_most(labels[name], large / small, 15, versus([large, small]))


def memory_targets():
    counts = (10_000, 100_000)
    with multiprocessing.get_context("fork").Pool(2) as pool:  # They are slow, and not timed.
        written = pool.apply_async(overhead.memory, counts)
        unretried = pool.apply(overhead.follow_up_memory, [100_000])
        for objects, held in zip(counts, written.get(), strict=True):
            yield at_most(
                f"MB held after {objects:,} objects are written and logged", held / 1e6, 25
            )
    what = "MB held after conflicts of 100,000 kopf objects, none retried"
    yield at_most(what, unretried / 1e6, 25)


def recovery_targets(plane):
    what = f"Seconds that a frozen server holds a write with `timeout={recovery.TIMEOUT}`"
    yield at_most(what, recovery.frozen_write(plane), recovery.TIMEOUT + 0.5)
    period, duration = recovery.RETRY_PERIOD, recovery.LEASE_DURATION
    what = f"Seconds to hand over after SIGTERM, `retry_period={period}`"
    yield at_most(what, recovery.handover(plane, "terminate"), period + 0.5)
    what = f"Seconds to hand over after SIGKILL, `lease_duration={duration}`"
    yield at_most(what, recovery.handover(plane, "kill"), duration + period)


def shown(targets):
    """Print each target as it is measured, so that a failure later on does not lose it."""
    for target in targets:
        print(time.strftime("%X"), *target, sep=" | ", flush=True)
        yield target


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=4, help="for each peer in each round")
    parser.add_argument("--write", action="store_true", help="update the page and its chart")
    args = parser.parse_args()

    with ControlPlane() as plane:
        server = client.VersionApi(api_client(plane.kubeconfig)).get_code().git_version
        results = contention.measure(plane.kubeconfig, args.rounds, args.seconds)
        busy = pressure.beside_a_status_writer(plane.kubeconfig)
        targets = [*contention_targets(results), *busy_targets(busy)]
        for part in (hard_combine_targets, one_writer_targets, overhead_targets):
            targets += shown(part(plane.kubeconfig))
        targets += shown(recovery_targets(plane))
    targets += [*shown(memory_targets()), *shown(check.targets())]
    libraries = ", ".join(
        f"{name} {version(name)}" for name in ("kubernetes", "tenacity", "stamina", "structlog")
    )
    setting = (
        f"{platform.system()} on {os.cpu_count()} {platform.machine()} cores, shared by the "
        f"writers and kube-apiserver {server}. Python {platform.python_version()}, "
        f"{libraries}. {args.rounds} rounds of {args.seconds:g} s."
    )
    parts = [setting, report.contention_table(results), report.busy_table(busy)]
    print(*parts, report.targets_table(targets), sep="\n\n")
    if args.write:
        text = "\n" + "\n\n".join([*parts, report.figures_table(targets), ""])
        PAGE.write_text(GENERATED.sub(lambda _: text, PAGE.read_text()))
        report.chart(results, PAGE.with_suffix(".svg"))


if __name__ == "__main__":
    main()
