"""`AsyncLeaderElector.run`: the user's work, as a task that lives no longer than a term."""

import asyncio
import inspect
import logging
from collections.abc import Awaitable, Callable
from typing import TypeVar

from kconflict._leader.campaign import Campaign
from kconflict._leader.drivers import outlast
from kconflict._leader.terms import Term

T = TypeVar("T")

NO_ASYNC_FUNCTION = "work must be an async function, uncalled: `await elector.run(work)`."


class _ExitInWork(Exception):
    """Carries an exit from the work's task to `run`, as a bare one would stop the event loop."""


async def run(campaign: Campaign, work: Callable[[], Awaitable[T]]) -> T | None:
    """Run `work` in each term until it ends by itself. Return None if the block ends first."""
    terms = campaign.terms

    def may_work() -> bool:
        term = terms.current
        return term is not None and terms.is_live(term) and term.has_begun

    while not terms.is_closed:
        if (term := terms.current) is None or not may_work():
            await campaign.driver.until(lambda: may_work() or terms.is_closed)
            continue
        if finished := await _work_in(term, campaign, work):
            try:
                return finished.result()
            except _ExitInWork as carrier:
                raise carrier.args[0] from None
    return None


async def _work_in(
    term: Term, campaign: Campaign, work: Callable[[], Awaitable[T]]
) -> asyncio.Task[T] | None:
    """Run `work` in a task until it has stopped. Return that, or None if the term ended first."""
    terms = campaign.terms
    # Start the watcher before the work: when kopf stops, it cancels every younger task.
    watcher = asyncio.create_task(terms.wait_out(term))
    task = asyncio.create_task(_call(term, campaign, work), name="kconflict-work")
    campaign.work.add(task)
    task.add_done_callback(campaign.work.discard)
    task.add_done_callback(lambda _: campaign.driver.notify())
    cancellation: BaseException | None = None
    try:
        await asyncio.wait([task, watcher], return_when=asyncio.FIRST_COMPLETED)
    except asyncio.CancelledError as error:
        cancellation = error
    is_cut_short = task.cancelled() or not task.done()
    # If both tasks were cancelled from outside, a second cancellation would cut the clean-up short.
    if not (task.cancelling() and watcher.cancelling()):
        task.cancel()
    watcher.cancel()
    message = "The work still runs after its cancellation"
    warning = task.get_loop().call_later(
        campaign.timings.renew_deadline, campaign.outbox.log, logging.WARNING, message
    )
    cancellation = await outlast(lambda: campaign.driver.until(task.done), cancellation)
    warning.cancel()
    if not task.cancelled() and task.exception():  # A failure outranks a cancellation.
        return task
    if cancellation:
        raise cancellation
    return None if is_cut_short and not terms.is_live(term) else task


async def _call(term: Term, campaign: Campaign, work: Callable[[], Awaitable[T]]) -> T:
    if not campaign.terms.is_live(term):  # The loop was blocked just now.
        raise asyncio.CancelledError
    if not inspect.isawaitable(pending := work()):
        raise TypeError(NO_ASYNC_FUNCTION)
    try:
        return await pending
    except (KeyboardInterrupt, SystemExit) as error:
        raise _ExitInWork(error) from None
