"""Electors in real processes: signals, forks, exits, and the manual's patterns as printed."""

import re
import signal
from textwrap import dedent, indent

import pytest

from tests.leader.leases import holder, renewals, usurp, vacate
from tests.support.helpers import eventually
from tests.support.objects import LEASE, WIDGET, Thing
from tests.support.process import ROOT, python

BLOCKS = re.findall(
    r"^```py\w*\n(.*?)^```", (ROOT / "docs/custom-loops.md").read_text(), re.S | re.M
)
IMPORTS = """
import asyncio, contextlib, itertools, logging, os, signal, sys, threading, time
import kconflict, lightkube
from kubernetes import client, config
"""


def block(text):
    [found] = [code for code in BLOCKS if text in code]
    return found


@pytest.fixture
def start(plane):
    processes = []

    def start(code):
        processes.append(python(code, KUBECONFIG=plane.kubeconfig))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        print(*process.lines, sep="\n")  # pytest shows it after a failure.


@pytest.fixture
def manuals_lease(rest):
    lease = Thing(rest, LEASE, "default", "my-operator")
    rest.send("DELETE", lease.path)
    yield lease
    rest.send("DELETE", lease.path)


@pytest.fixture(params=["threads", "tasks"])
def leading(request, start, lease):
    """Starts a process that runs `body` as the leader. `pause` suits sync and async code."""

    def leading(body, before=""):
        options = f"{lease.name!r}, {lease.namespace!r}, 'a', 601, 600, 0.05"
        code = f"""
async def main():
    with contextlib.ExitStack() as after_the_block:
        async with kconflict.AsyncLeaderElector(
            lightkube.AsyncClient(), {options}, on_stopped=lambda: print("stopped", os.getpid())
        ) as elector:
            await elector.wait_until_leader()
{indent(dedent(body), " " * 12)}
"""
        if request.param == "tasks":
            code += "asyncio.run(main())"
        else:
            code = re.sub(r"async |await |Async", "", code).replace("asyncio.", "time.") + "main()"
        return start(IMPORTS + dedent(before) + code)

    return leading


def test_sigterm_releases_with_the_manuals_pattern(start, manuals_lease):
    endless = "lead(itertools.repeat(lambda: print('working') or time.sleep(0.1)))"
    pattern = re.sub(r"^lead\(.*", endless, block("def lead("), flags=re.M)
    process = start(IMPORTS + pattern)
    process.wait_for("working")
    assert (process.terminate(), holder(manuals_lease)) == (0, "")


def test_sigterm_releases_with_the_manuals_pattern_for_asyncio(start, manuals_lease):
    endless = "print('working'); await asyncio.Event().wait()"
    process = start(IMPORTS + block("async def work(").replace('return "done"', endless))
    process.wait_for("working")
    process.terminate()
    assert holder(manuals_lease) == ""


@pytest.fixture
def widget(rest):
    made = []
    yield lambda name: made.append(Thing(rest, WIDGET, "default", name).create())
    for one in made:
        one.delete()


# Goes before the manual's operator, which it leaves as it is.
KOPF_PROBES = """
import kopf, lightkube, time
from lightkube.resources.coordination_v1 import Lease

@kopf.on.create("widgets", when=lambda name, **_: name == "slow")
def slow(**_):
    print("slow handler began")
    time.sleep(1)
    print("ended under", lightkube.Client().get(Lease, "my-operator").spec.holderIdentity)

async def operator(real=kopf.operator, **options):
    try:
        await real(**options)
    finally:
        print("kopf has stopped")

kopf.operator = operator
"""


def test_kopf_under_the_elector_as_the_manual_has_it(start, manuals_lease, widget):
    operator, lease = KOPF_PROBES + block("kopf.operator("), manuals_lease
    first = start(operator)
    widget("one")
    first.wait_for("A new widget: one")
    identity = holder(lease)

    usurp(lease)
    first.wait_for("kopf has stopped")
    widget("two")
    vacate(lease)
    first.wait_for("A new widget: two")

    second = start(operator)
    widget("slow")
    first.wait_for("slow handler began")
    assert first.terminate() == 0
    assert first.saying("ended under") == [f"ended under {identity}"]
    assert holder(lease) != identity
    widget("three")
    second.wait_for("A new widget: three")
    assert not second.saying("A new widget: two")

    # A demoted replica still hears SIGTERM, although kopf had taken the signal.
    usurp(lease)
    second.wait_for("kopf has stopped")
    assert (second.terminate(), holder(lease)) == (0, "rival")


def test_kopf_kills_a_demoted_process_unless_told_not_to(start, manuals_lease):
    process = start(block("kopf.operator(").replace("timeout = None", "timeout = 0.1"))
    process.wait_for("authentication has finished")
    usurp(manuals_lease)
    assert process.popen.wait() == -signal.SIGKILL


def test_forked_child_is_not_the_leader_and_releases_nothing(leading, lease):
    process = leading("""
        if not os.fork():
            elector.resign()
            print("child:", elector.is_leader, await elector.wait_until_leader())
            if sys.version_info >= (3, 14):  # No task can end in a forked child there.
                after_the_block.callback(os._exit, 0)
            sys.exit()
        print("parent:", os.wait()[1], elector.is_leader)
        await asyncio.sleep(600)
    """)
    process.wait_for("parent: 0 True")
    assert process.saying("child: False False")
    renewals(lease, 3)
    spec = lease.get()["spec"]
    assert (spec["holderIdentity"], spec["leaseTransitions"]) == ("a", 0)
    assert not process.saying("stopped")


def test_children_that_enter_their_parents_elector_get_an_identity_each(start, lease):
    code = f"""
        elector = kconflict.LeaderElector(lightkube.Client(), {lease.name!r}, {lease.namespace!r})
        child = os.fork()
        with elector:
            os.write(1, f"identity {{elector.identity}}\\n".encode())
        child and os.wait()
    """
    process = start(IMPORTS + dedent(code))
    process.wait_for("identity", 2)
    assert (process.popen.wait(), len(set(process.saying("identity")))) == (0, 2)


def test_resign_in_a_signal_handler(leading, lease):
    process = leading("""
        signal.signal(signal.SIGUSR1, lambda *_: elector.resign())
        print("ready")
        while True:
            await elector.wait_until_leader()
            await asyncio.sleep(0)
    """)
    process.wait_for("ready")
    process.popen.send_signal(signal.SIGUSR1)
    process.wait_for("stopped")
    eventually(lambda: holder(lease) == "")


# Lets the signal in only where the program sleeps, as nearly every real one finds it. Anywhere else
# chance would pick the outcome, as Python itself drops an exit that lands in a finalizer.
# test_exits.py forces the other places. The threads that start later inherit the mask.
ONLY_WHILE_ASLEEP = """
    import selectors
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    def open_to_the_signal(sleep):
        def sleep_openly(*args):
            try:
                signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
                return sleep(*args)
            finally:
                signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        return sleep_openly

    time.sleep = open_to_the_signal(time.sleep)
    selectors.DefaultSelector.select = open_to_the_signal(selectors.DefaultSelector.select)
"""


def test_exit_from_a_signal_handler_releases(leading, lease):
    # The sleeps are short, as Python handles a signal that comes just before a sleep only after it.
    body = """
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        print("ready")
        while True:
            await asyncio.sleep(0.05)
    """
    process = leading(body, before=ONLY_WHILE_ASLEEP)
    process.wait_for("ready")
    assert (process.terminate(), holder(lease), len(process.saying("stopped"))) == (0, "", 1)


def test_lines_for_a_slow_log_are_written_before_the_process_exits(leading):
    slow_log = """
        logging.basicConfig(level=logging.INFO)
        logging.getLogger("kconflict").addFilter(lambda record: time.sleep(0.3) or True)
    """
    process = leading("elector.resign()", before=slow_log)
    assert process.popen.wait() == 0
    process.wait_for("Resigned leadership")


def test_lines_are_written_even_if_the_block_never_ends(start, lease):
    code = f"""
        logging.basicConfig(level=logging.INFO)
        logging.getLogger("kconflict").addFilter(lambda record: time.sleep(0.5) or True)
        elector = kconflict.LeaderElector(lightkube.Client(), {lease.name!r}, {lease.namespace!r})
        elector.__enter__().wait_until_leader()
    """
    process = start(IMPORTS + dedent(code))
    assert process.popen.wait() == 0
    process.wait_for("Became leader")
