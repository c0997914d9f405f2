"""`AsyncLeaderElector.run`: the user's work, as a task that lives no longer than a term."""

import asyncio
import inspect
import logging
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar, cast

from kconflict._leader.campaign import Campaign
from kconflict._leader.drivers import outlast
from kconflict._leader.interrupts import EXITS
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
        if finished := await _WorkInTerm(term, campaign, work).run():
            return _result(finished)
    return None


def _result(task: asyncio.Task[T]) -> T:
    """Return the work's result, or raise its exception or exit."""
    if not task.cancelled() and isinstance(error := task.exception(), _ExitInWork):
        raise error.args[0]
    return task.result()


class _WorkInTerm(Generic[T]):
    """One run of the user's work, in a task, and a second task that cancels it when the term ends.

    An exception from a signal handler can end `run` at any line. So the work enlists with the
    campaign by itself, and does not need `run` to be cancelled or to be counted as stopped.
    """

    def __init__(self, term: Term, campaign: Campaign, work: Callable[[], Awaitable[T]]) -> None:
        self._term = term
        self._campaign = campaign
        self._work = work
        self._task: asyncio.Task[T] | None = None
        self._is_cut_short = False  # The work was cancelled before it had ended.
        # Start the watcher before the work: when kopf stops, it cancels every younger task.
        self._watcher = asyncio.create_task(self._cancel_when_the_term_ends())

    async def run(self) -> asyncio.Task[T] | None:
        """Run the work until it has stopped. Return its task, or None if the term ended first."""
        self._task = task = asyncio.create_task(self._call(), name="kconflict-work")
        task.add_done_callback(lambda _: self._campaign.driver.notify())
        interruption: BaseException | None = None
        try:
            await asyncio.wait([task, self._watcher], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError as error:
            interruption = error
        was_cancelled = task.cancelled()
        self._cancel_once()
        self._watcher.cancel()
        interruption = await self._wait_until_stopped(task, interruption)
        # A failure of the work outranks a cancellation, but not an exit.
        if not (isinstance(interruption, EXITS) or task.cancelled()) and task.exception():
            return task
        if interruption:
            raise interruption
        if (was_cancelled or self._is_cut_short) and not self._campaign.terms.is_live(self._term):
            return None
        return task

    async def _call(self) -> T:
        """Register with the campaign, and await the user's work. Runs in the work's task."""
        campaign = self._campaign
        self._task = task = cast(asyncio.Task[T], asyncio.current_task())
        campaign.work.add(task)
        task.add_done_callback(campaign.work.discard)
        if not campaign.terms.is_live(self._term):  # The loop was blocked just now.
            raise asyncio.CancelledError
        if not inspect.isawaitable(pending := self._work()):
            raise TypeError(NO_ASYNC_FUNCTION)
        try:
            return await pending
        except EXITS as error:
            raise _ExitInWork(error) from None

    async def _cancel_when_the_term_ends(self) -> None:
        await self._campaign.terms.wait_out(self._term)
        self._cancel_once()

    def _cancel_once(self) -> None:
        """Cancel the work unless that was done, as a second cancellation would cut its clean-up."""
        if self._task is None or self._task.done() or self._is_cut_short:
            return
        # If both tasks were cancelled from outside, the work has had its one cancellation.
        if not (self._task.cancelling() and (self._watcher.cancelling() or self._watcher.done())):
            self._task.cancel()
        self._is_cut_short = True

    async def _wait_until_stopped(
        self, task: asyncio.Task[T], interruption: BaseException | None
    ) -> BaseException | None:
        """Wait for `task` in spite of interruptions, and return the one to raise afterwards."""
        campaign, message = self._campaign, "The work still runs after its cancellation"
        warning = task.get_loop().call_later(
            campaign.timings.renew_deadline, campaign.outbox.log, logging.WARNING, message
        )
        try:
            return await outlast(lambda: campaign.driver.until(task.done), interruption)
        finally:
            warning.cancel()
