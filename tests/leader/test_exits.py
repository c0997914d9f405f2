"""A leader exits if a signal handler raises in the elector's code. Each test picks the place."""

import signal
from textwrap import dedent

import pytest

from tests.leader.leases import holder
from tests.support.process import python

# `strike(owner, name, when)` has the signal arrive at the start of that function, once.
PROGRAM = """
import asyncio, logging, signal, sys
import anyio, kconflict, lightkube
from anyio._backends._asyncio import CancelScope, SocketStream
from lightkube.resources.coordination_v1 import Lease

def handler(*_):
    print("struck")
    raise {error}

signal.signal(signal.SIGTERM, handler)
logging.basicConfig()

def strike(owner, name, when=lambda *args: True):
    real = getattr(owner, name)
    def struck(*args, **kwargs):
        if when(*args):
            setattr(owner, name, real)
            signal.raise_signal(signal.SIGTERM)
        return real(*args, **kwargs)
    setattr(owner, name, struck)

def is_named(task, name):
    return isinstance(task, asyncio.Task) and task.get_name() == name

def is_campaigns_step(callback):
    task = getattr(callback, "__self__", None)
    is_campaign = is_named(task, "kconflict-leader") and task.get_coro().__name__ == "_campaign"
    return is_campaign and has_begun.is_set()

has_begun = asyncio.Event()

async def work():
    has_begun.set()
    try:
        while True:
            await asyncio.sleep(0.01)
    finally:
        await asyncio.sleep(0.2)  # A second cancellation would cut this short.
        lease = lightkube.Client().get(Lease, {name!r}, namespace={namespace!r})
        print("work stopped under", lease.spec.holderIdentity)

async def announced():
    # From then on only the renewals send anything, so no other request can take the mishap.
    while any(task.get_coro().__name__ == "_announce" for task in asyncio.all_tasks()):
        await asyncio.sleep(0.01)

async def main():
    asyncio.current_task().set_name("main")
    api, started, may_return = lightkube.AsyncClient(), asyncio.Event(), asyncio.Event()

    async def on_started():
        started.set()
        await may_return.wait()

    async with kconflict.AsyncLeaderElector(
        api, {name!r}, {namespace!r}, "a", 601, {renew_deadline}, 0.05, on_started=on_started
    ) as elector:
        await started.wait()
        await announced()
        may_return.set()
        mishap()
        await {body}

def mishap():
    {mishap}

asyncio.run(main())
"""
ERRORS = {"SystemExit(3)": 3, "KeyboardInterrupt": -signal.SIGINT}
LOST_STEPS = {
    "queued": "strike(asyncio.BaseEventLoop, 'call_soon', lambda _, f, *a: is_campaigns_step(f))",
    "taken": "strike(asyncio.Handle, '_run', lambda handle: is_campaigns_step(handle._callback))",
}


@pytest.fixture
def exits(plane, lease):
    """Runs a leader that meets `mishap`, and checks that it exits as the handler wants."""

    def exits(mishap, body="work()", error="SystemExit(3)", renew_deadline=600):
        code = PROGRAM.format(
            mishap=dedent(mishap).strip().replace("\n", "\n    "),
            body=body,
            error=error,
            renew_deadline=renew_deadline,
            name=lease.name,
            namespace=lease.namespace,
        )
        with python(code, KUBECONFIG=plane.kubeconfig) as process:
            assert process.popen.wait(60) == ERRORS[error]
        assert "struck" in process.lines
        return process

    return exits


@pytest.mark.parametrize("step", LOST_STEPS)
def test_deadline_ends_the_block_if_the_campaign_loses_its_next_step(exits, step):
    process = exits(LOST_STEPS[step], renew_deadline=1)
    assert process.saying("work stopped") == ["work stopped under a"]


def test_in_the_callback_of_a_task_that_has_ended(exits, lease):
    mishap = """
        strike(asyncio.Handle, "_run", lambda handle: any(
            is_named(task, "kconflict-leader") and task.get_coro().__name__ == "on_started"
            for task in handle._args or ()
        ))
    """
    exits(mishap, renew_deadline=2)
    assert holder(lease) == ""


@pytest.mark.parametrize("error", ERRORS)
def test_in_a_cancel_scope_that_raises_something_else(exits, lease, error):
    # The scope is never left, so the one that httpcore has around the call raises a RuntimeError.
    mishap = """
        async def send(*args, real=SocketStream.send):
            SocketStream.send = real
            strike(CancelScope, "__exit__")
            with anyio.CancelScope():
                pass
        SocketStream.send = send
    """
    exits(mishap, error=error)
    assert holder(lease) == ""


def test_in_a_task_group_that_wraps_it(exits, lease):
    exits("""
        async def send(*args, real=SocketStream.send):
            SocketStream.send = real
            async with anyio.create_task_group():
                signal.raise_signal(signal.SIGTERM)
        SocketStream.send = send
    """)
    assert holder(lease) == ""


def test_request_that_fails_during_the_exit_does_not_raise_it_again(exits, lease):
    process = exits("""
        async def send(*args, real=SocketStream.send):
            if not isinstance(sys.exception(), SystemExit):
                return await real(*args)
            SocketStream.send = real
            print("refused")
            raise OSError
        SocketStream.send = send
        asyncio.get_running_loop().call_soon(signal.raise_signal, signal.SIGTERM)
    """)
    assert (process.saying("refused"), holder(lease)) == (["refused"], "")


def test_client_that_then_ignores_every_cancellation(exits, lease):
    mishap = """
        async def send(*args, real=SocketStream.send):
            SocketStream.send = real
            asyncio.get_running_loop().call_soon(signal.raise_signal, signal.SIGTERM)
            while True:
                try:
                    await asyncio.sleep(600)
                except asyncio.CancelledError:
                    pass
        SocketStream.send = send
    """
    process = exits(mishap, renew_deadline=1)
    assert (len(process.saying("Could not release the lease")), holder(lease)) == (1, "a")


def test_in_run_once_the_work_is_on_its_way(exits, lease):
    # The clean-up inside the block gives the work time to begin.
    mishap = """
        global run_then_clean_up
        async def run_then_clean_up(elector):
            try:
                await elector.run(work)
            finally:
                await asyncio.sleep(0)
        strike(asyncio, "wait")
    """
    process = exits(mishap, "run_then_clean_up(elector)")
    assert (process.saying("work stopped"), holder(lease)) == (["work stopped under a"], "")


def test_while_the_block_ends(exits, lease):
    mishap = """
        strike(asyncio.Event, "wait", lambda _: is_named(asyncio.current_task(), "main"))
    """
    exits(mishap, "asyncio.sleep(0)")
    assert holder(lease) == ""
