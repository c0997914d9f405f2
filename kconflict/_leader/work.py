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
    """Carries a `SystemExit` to `run`. One that leaves a task stops the event loop on the spot."""


async def run(campaign: Campaign, work: Callable[[], Awaitable[T]]) -> T | None:
    terms = campaign.terms

    def may_work() -> bool:
        term = terms.current
        return term is not None and terms.is_live(term) and term.has_begun

    while not terms.is_closed:
        if (term := terms.current) is None or not may_work():
            await campaign.driver.until(lambda: may_work() or terms.is_closed)
            continue
        campaign.working += 1
        try:
            finished = await _work_in(term, campaign, work)
        finally:
            campaign.working -= 1
            campaign.driver.notify()
        if finished:
            return _result(finished)
    return None


def _result(task: asyncio.Task[T]) -> T:
    if not task.cancelled() and isinstance(error := task.exception(), _ExitInWork):
        raise error.args[0]
    return task.result()


async def _work_in(
    term: Term, campaign: Campaign, work: Callable[[], Awaitable[T]]
) -> asyncio.Task[T] | None:
    """The task if it has ended by itself; None if the term did. Either way the work has stopped."""

    async def call() -> T:
        if not campaign.terms.is_live(term):  # The loop was blocked just now.
            raise asyncio.CancelledError
        if not inspect.isawaitable(pending := work()):
            raise TypeError(NO_ASYNC_FUNCTION)
        try:
            return await pending
        except (SystemExit, KeyboardInterrupt) as error:
            raise _ExitInWork(error) from None

    # In this order: kopf, when it stops, cancels every task that is younger than itself.
    end = asyncio.create_task(campaign.terms.wait_out(term))
    task = asyncio.create_task(call(), name="kconflict-work")
    cancellation = None
    try:
        await asyncio.wait([task, end], return_when=asyncio.FIRST_COMPLETED)
    except asyncio.CancelledError as error:
        cancellation = error
    is_cut_short = not task.done() or task.cancelled()
    # Once only, or its clean-up would be cut short. Whoever cancelled both has done it for us.
    if not (end.cancelling() and task.cancelling()):
        task.cancel()
    end.cancel()
    cancellation = await _stopped(task, campaign) or cancellation
    if not task.cancelled() and task.exception():
        return task
    if cancellation:
        raise cancellation
    return None if is_cut_short and not campaign.terms.is_live(term) else task


async def _stopped(task: asyncio.Task[T], campaign: Campaign) -> asyncio.CancelledError | None:
    message = "The work still runs after its cancellation"
    warning = task.get_loop().call_later(
        campaign.timings.renew_deadline, campaign.outbox.log, logging.WARNING, message
    )
    try:
        return await outlast(task)
    finally:
        warning.cancel()
