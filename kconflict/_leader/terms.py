"""Terms of leadership, and the user's callbacks for each.

A term is timed by a job of its own, which sends no request and calls no callback before the term
is over. So nothing can hold up the step-down.
"""

import logging
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from kconflict._leader.drivers import Callback, Driver, Job
from kconflict._leader.outbox import Outbox

# How long on_stopped lets a brief on_started finish. It cannot wait for one that is the main loop.
_HEAD_START = 0.1


@dataclass(eq=False)
class Term:
    """One unbroken stretch of leadership, from taking the Lease to losing it or giving it up."""

    ends_at: float  # The term is lost at this time, unless it is renewed before.
    reason_if_lost: str  # What to log if the term is lost.
    given_up_at: float = math.inf  # When the leader resigned. Infinite if it has not.
    has_begun: bool = False  # The previous on_stopped has returned, so work may start.
    is_over: bool = False  # Its end was noticed, and a late renewal cannot revive it.
    owes_on_stopped: bool = False  # on_started was called, and on_stopped has not been yet.


class TermKeeper:
    """Begins, extends and ends an elector's terms, and calls their callbacks in order."""

    def __init__(
        self, driver: Driver, outbox: Outbox, callbacks: Mapping[str, Callback | None]
    ) -> None:
        self.current: Term | None = None  # The latest term may have ended: ask `is_live`.
        self.closed_at = math.inf  # When the block ended. Infinite if it has not.
        self._driver = driver
        self._log = outbox.log
        self._callbacks = callbacks
        # A term is here until its on_stopped has returned. Only the first, the oldest, may begin.
        self._unfinished: list[Term] = []
        self._in_on_started: set[Term] = set()  # The terms whose on_started still runs.

    @property
    def is_closed(self) -> bool:
        return self.closed_at < math.inf or self._driver.is_forked

    @property
    def given_up_at(self) -> float:
        """When the block ended or the leader resigned. Infinite if neither has happened."""
        term = self.current
        return min(self.closed_at, term.given_up_at if term else math.inf)

    @property
    def is_calling_back(self) -> bool:
        """Whether any term still has a callback to run, or one that is running."""
        return bool(self._unfinished or self._in_on_started)

    def is_live(self, term: Term | None) -> bool:
        """Return whether this process leads under `term` at this moment, by the clock."""
        if term is None or term.is_over or term.given_up_at < math.inf or self.is_closed:
            return False
        return time.monotonic() < term.ends_at

    def renew(self, ends_at: float, reason_if_lost: str) -> Term | None:
        """Extend the current term. If that has ended, begin another and return it."""
        term = self.current
        if term and self.is_live(term):
            term.ends_at, term.reason_if_lost = ends_at, reason_if_lost
            return None
        if self.given_up_at < math.inf or ends_at <= time.monotonic():
            return None
        self._log(logging.INFO, "Became leader")
        self.current = new = Term(ends_at, reason_if_lost)
        self._unfinished.append(new)
        self.start(
            new, lambda: self._serve(new), lambda: self._unfinished.remove(new), restart=True
        )
        self._driver.notify()
        return new

    def lose(self, reason: str) -> None:
        """End the current term now, because another candidate holds the Lease."""
        if (term := self.current) and self.is_live(term):
            term.reason_if_lost, term.ends_at = reason, time.monotonic()
            self._driver.notify()

    def give_up(self, term: Term | None) -> None:
        if term and self.is_live(term):
            term.given_up_at = time.monotonic()
            self._driver.notify()

    def start(
        self, term: Term, job: Job, then: Callback = lambda: None, *, restart: bool = False
    ) -> bool:
        """Start a job for `term`, and return whether that worked. If not, resign."""
        try:
            self._driver.start(job, then, restart=restart)
        except Exception as error:
            self.give_up(term)
            self._log(logging.ERROR, "Could not start a thread", reason=str(error))
            then()
            return False
        return True

    async def wait_out(self, term: Term, unless: Callable[[], bool] = lambda: False) -> None:
        """Wait until the term has ended, however often it is renewed."""

        def is_done() -> bool:
            return not self.is_live(term) or unless()

        while not await self._driver.until(is_done, term.ends_at - time.monotonic()):
            pass  # It was renewed.

    async def _serve(self, term: Term) -> None:
        """Begin a term, wait for its end, and call `on_stopped`. This is the term's job.

        If the job is restarted, the term's flags say where to go on.
        """
        if not (term.has_begun or term.is_over) and await self._gets_its_turn(term):
            self._begin(term)
        await self.wait_out(term)
        if not term.is_over:
            self._end(term)
        if term.owes_on_stopped and not self._driver.is_forked:
            await self._driver.until(lambda: term not in self._in_on_started, _HEAD_START)
            term.owes_on_stopped = False
            await self._call("on_stopped")

    async def _gets_its_turn(self, term: Term) -> bool:
        """Wait for the previous term's `on_stopped`, and return whether `term` may still begin."""
        if self._unfinished[0] is term:
            # Begin even after a resignation: whoever has seen is_leader expects the callbacks.
            return time.monotonic() < term.ends_at and not self._driver.is_forked
        # Without this wait, the previous term's slow on_stopped would stop this term's work.
        await self.wait_out(term, unless=lambda: self._unfinished[0] is term)
        return self.is_live(term)

    def _begin(self, term: Term) -> None:
        """Start `on_started` in a job of its own, and let the work start."""

        async def on_started() -> None:
            succeeded = False
            try:
                succeeded = await self._call("on_started")
            finally:
                if not succeeded:  # Otherwise it would lead for ever, doing nothing.
                    self.give_up(term)

        self._in_on_started.add(term)
        term.owes_on_stopped = self.start(
            term, on_started, lambda: self._in_on_started.remove(term)
        )
        term.has_begun = True
        self._driver.notify()

    def _end(self, term: Term) -> None:
        """Mark the term as over, and log why."""
        term.is_over = True
        self._driver.notify()
        if term.given_up_at < math.inf:
            self._log(logging.INFO, "Resigned leadership")
        elif term.ends_at <= self.closed_at:
            self._log(logging.ERROR, "Lost leadership", reason=term.reason_if_lost)

    async def _call(self, name: str) -> bool:
        """Run a callback, and return whether it succeeded. Its failure is logged."""
        try:
            if (callback := self._callbacks[name]) is not None:
                await self._driver.call(name, callback)
        except BaseException as error:
            if self._driver.is_interruption(error):
                raise
            if isinstance(error, SystemExit):
                error.add_note("This ends only the callback. Signal the process, or use os._exit.")
            # keep_level: nothing retries the call, so here even a conflict is a failure.
            message = "Leader election callback failed"
            self._log(logging.ERROR, message, exc_info=error, callback=name, keep_level=True)
            return False
        return True
