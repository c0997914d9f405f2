"""`AsyncLeaderElector.run`, and what only an event loop can do to an elector."""

import asyncio
import contextlib
import contextvars
import functools
import sys
import time

import lightkube
import pytest

from kconflict import AsyncLeaderElector
from tests.leader.conftest import TIMINGS
from tests.leader.leases import holder, renewals, usurp, vacate
from tests.support.helpers import eventually
from tests.support.private import Lease


def in_a_loop(test):
    @functools.wraps(test)
    def run(**fixtures):
        async def checked():
            await test(**fixtures)
            assert asyncio.all_tasks() == {asyncio.current_task()}

        asyncio.run(checked())

    return run


async def soon(check):
    await asyncio.to_thread(eventually, check)


@pytest.fixture
def make(plane, lease, logged):
    def make(kubeconfig=plane.kubeconfig, **options):
        api = lightkube.AsyncClient(lightkube.KubeConfig.from_file(kubeconfig))
        return AsyncLeaderElector(api, lease.name, lease.namespace, "a", **TIMINGS | options)

    return make


class Work:
    """Runs until it is cancelled. Then it drains until it is allowed to stop."""

    def __init__(self, lease):
        self.lease, self.events, self.may_stop = lease, [], asyncio.Event()

    async def __call__(self):
        self.events.append("started")
        try:
            await asyncio.Event().wait()
        finally:
            self.events.append("draining")
            await self.may_stop.wait()
            self.events.append("stopped")

    async def reaches(self, event):
        await soon(lambda: self.events[-1:] == [event])

    async def drains_under_the_lease(self):
        await self.reaches("draining")
        await asyncio.to_thread(renewals, self.lease, 3)
        assert (holder(self.lease), self.events[-1]) == ("a", "draining")
        self.may_stop.set()


@pytest.fixture
def work(lease):
    return Work(lease)


async def lead(elector, work):
    async with elector:
        return await elector.run(work)


@in_a_loop
async def test_waits_for_the_lease_and_returns_or_raises_as_the_work_does(make, lease, relay):
    lease.create({"spec": {"holderIdentity": "b", "leaseDurationSeconds": 600}})
    tenant = contextvars.ContextVar("tenant")

    async def answer():
        return holder(lease), tenant.get()

    async def fail():
        raise KeyError("boom")

    tenant.set("acme")
    running = asyncio.create_task(lead(make(relay.kubeconfig), answer))
    await soon(lambda: len(relay.requests) > 3)
    vacate(lease)
    assert (await running, holder(lease)) == (("a", "acme"), "")
    with pytest.raises(KeyError, match="boom"):
        await lead(make(), fail)
    assert holder(lease) == ""


@in_a_loop
async def test_loss_cancels_the_work_and_the_next_term_waits_for_it(make, lease, work):
    running = asyncio.create_task(lead(elector := make(), work))
    await work.reaches("started")
    usurp(lease)
    await work.reaches("draining")
    vacate(lease)
    assert await elector.wait_until_leader(60)
    await work.drains_under_the_lease()
    await work.reaches("started")
    assert work.events == ["started", "draining", "stopped", "started"]
    running.cancel()
    await asyncio.wait([running])


@pytest.mark.parametrize("times", [1, 3])
@in_a_loop
async def test_cancellation_releases_only_after_the_work_has_stopped(make, lease, work, times):
    running = asyncio.create_task(lead(make(), work))
    await work.reaches("started")
    for _ in range(times):
        running.cancel()
        await work.reaches("draining")
    await work.drains_under_the_lease()
    await asyncio.wait([running])
    assert (running.cancelled(), work.events[-1], holder(lease)) == (True, "stopped", "")


@in_a_loop
async def test_cancelling_every_task_stops_neither_renewal_nor_callback(make, lease, work, terms):
    running = asyncio.create_task(lead(make(on_stopped=lambda: terms.append("stopped")), work))
    await work.reaches("started")
    for task in asyncio.all_tasks() - {asyncio.current_task()}:
        task.cancel()
    await work.drains_under_the_lease()
    await asyncio.wait([running])
    assert (work.events[-1], terms, holder(lease)) == ("stopped", ["stopped"], "")


@in_a_loop
async def test_leaving_stops_a_run_in_another_task_however_often_cancelled(make, lease, work):
    async def leave_early():
        async with make() as elector:
            runs.append(asyncio.create_task(elector.run(work)))
            await work.reaches("started")

    runs, leaving = [], asyncio.create_task(leave_early())
    for _ in range(2):
        await work.reaches("draining")
        leaving.cancel()
    await work.drains_under_the_lease()
    await asyncio.wait([leaving])
    assert (leaving.cancelled(), runs[0].result(), holder(lease)) == (True, None, "")


@in_a_loop
async def test_work_has_more_time_to_stop_than_the_callbacks(make, lease, work, logged):
    async with make(renew_deadline=2) as elector:
        running = asyncio.create_task(elector.run(work))
        await work.reaches("started")
        elector.resign()
        await soon(lambda: logged("WARNING"))
        await work.drains_under_the_lease()
        await soon(lambda: holder(lease) == "")
    assert await running is None
    [warning] = logged("WARNING")
    assert warning.startswith("The work still runs after its cancellation")


@in_a_loop
async def test_deadline_of_the_block_begins_when_the_work_has_stopped(make, lease, work):
    async def drain_past_two_deadlines():
        await work.reaches("draining")
        await asyncio.sleep(4.5)
        await work.drains_under_the_lease()

    async with make(renew_deadline=2) as elector:
        running = asyncio.create_task(elector.run(work))
        await work.reaches("started")
        draining = asyncio.create_task(drain_past_two_deadlines())
    assert (work.events[-1], holder(lease)) == ("stopped", "")
    await asyncio.gather(running, draining)


@in_a_loop
async def test_no_cancellation_puts_off_the_deadline(make, lease, logged, monkeypatch):
    async def leave():
        async with make(renew_deadline=1) as elector:
            assert await elector.wait_until_leader(60)
            monkeypatch.setattr(Lease, "release", lambda *_: asyncio.Event().wait())
            leaving.set()

    leaving, task = asyncio.Event(), asyncio.create_task(leave())
    await leaving.wait()
    async with asyncio.timeout(60):
        while task.cancel():
            await asyncio.sleep(0.05)
    assert (task.cancelled(), holder(lease)) == (True, "a")
    assert logged("WARNING")[-1].startswith("Could not release")


@in_a_loop
async def test_task_that_is_busy_after_its_cancellation_is_not_taken_for_lost(make):
    async def clean_up(pause):
        itself, end = asyncio.current_task(), time.monotonic() + 2.5
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        while time.monotonic() < end:
            await pause()
        return asyncio.current_task() is itself

    async def on_a_future():
        loop = asyncio.get_running_loop()
        loop.call_soon((future := loop.create_future()).set_result, None)
        await future

    async def cancelled_again():
        asyncio.current_task().cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(0)

    async with make():
        pauses = (lambda: asyncio.sleep(0), on_a_future, cancelled_again)
        tasks = [asyncio.create_task(clean_up(pause)) for pause in pauses]
        await asyncio.sleep(0)
        for task in tasks:
            task.cancel()
        assert await asyncio.gather(*tasks) == [True] * 3


@in_a_loop
async def test_callback_that_is_slow_to_cancel_is_left_to_finish(make):
    async def on_started():
        tasks.append(asyncio.current_task())
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            await may_finish.wait()

    tasks, may_finish = [], asyncio.Event()
    async with make(renew_deadline=1, on_started=on_started):
        await soon(lambda: tasks)
    may_finish.set()
    assert await tasks[0] is None


@in_a_loop
async def test_work_that_resigns_and_swallows_its_cancellation_starts_anew(make, lease):
    async def work():
        starts.append(holder(lease))
        if len(starts) == 1:
            elector.resign()
            with pytest.raises(asyncio.CancelledError):
                await asyncio.Event().wait()
        return len(starts)

    starts, elector = [], make(lease_duration=1.5, renew_deadline=1.4)
    assert (await lead(elector, work), starts) == (2, ["a", "a"])


@pytest.mark.parametrize("error", [None, KeyError])
@in_a_loop
async def test_work_cannot_hide_a_cancellation_nor_that_hide_a_failure(make, error):
    async def work():
        try:
            running.cancel()
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            if error:
                raise error from None

    running = asyncio.create_task(lead(make(), work))
    with pytest.raises(error or asyncio.CancelledError):
        await running


@in_a_loop
async def test_blocked_loop_ends_the_term_by_the_clock(make, logged, terms):
    async def work():
        if terms:
            return
        time.sleep(1)
        terms.append(elector.is_leader)
        await asyncio.Event().wait()

    elector = make(renew_deadline=1, on_stopped=lambda: terms.append("stopped"))
    await lead(elector, work)
    assert terms == [False, "stopped", "stopped"]
    assert logged("ERROR")[0].startswith("Lost leadership")


@in_a_loop
async def test_callback_that_never_ends_is_cancelled_after_the_release(make, lease, terms):
    async def on_started():
        try:
            await asyncio.Event().wait()
        finally:
            terms.append(holder(lease))

    async with make(renew_deadline=1, on_started=on_started) as elector:
        assert await elector.wait_until_leader(60)
        await asyncio.to_thread(renewals, lease, 1)
    assert terms == [""]


@in_a_loop
async def test_bad_use_of_run(make, work):
    elector = make()
    with pytest.raises(RuntimeError, match="async with AsyncLeaderElector"):
        await elector.run(work)
    async with elector:
        for bad in (work(), None, lambda: 1):
            with pytest.raises(TypeError, match="async function, uncalled"):
                await elector.run(bad)
    with pytest.raises(RuntimeError, match="inside the `async with`"):
        await elector.run(work)


@pytest.mark.parametrize("where", ["work", "another task"])
def test_exit_in_a_task_still_releases(make, lease, where):
    async def leave():
        sys.exit(3)

    async def work():
        await (leave() if where == "work" else asyncio.create_task(leave()))
        await asyncio.Event().wait()

    with pytest.raises(SystemExit, match="3"):
        asyncio.run(lead(make(), work))
    assert holder(lease) == ""
