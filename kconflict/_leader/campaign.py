"""Decide when to take, renew and release the Lease. One copy serves threads and tasks."""

import asyncio
import logging
import math
import random
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import NamedTuple

from kconflict._leader.drivers import Callback, Driver
from kconflict._leader.lease import Lease, LeaseRequestFailed, NextTimeout
from kconflict._leader.outbox import Outbox
from kconflict._leader.terms import TermKeeper

_REPEAT_LOG_AFTER = 300
_SHORTEST_REQUEST = 0.1
_ATTEMPTS = 3
_TIME_FOR_LAST_LINE = 1  # Seconds past the deadline, to log that the release was given up.


class Timings(NamedTuple):
    """The three durations of an election, in seconds. `LeaderElector` explains them."""

    lease_duration: float
    renew_deadline: float
    retry_period: float


class Campaign:
    """One elector's part in the election, from the start of its block to the end.

    A background job plays one round after another, each a try to take or renew the Lease. When
    the block ends or the leader resigns, that job hands over: it renews until the callbacks and
    the work have stopped, and then releases. All times are by the monotonic clock.
    """

    def __init__(
        self,
        driver: Driver,
        lease: Lease,
        timings: Timings,
        callbacks: Mapping[str, Callback | None],
        log_fields: Mapping[str, str],
    ) -> None:
        self.driver = driver
        self.timings = timings
        self.outbox = Outbox(driver, timings.renew_deadline, **log_fields)
        self.terms = TermKeeper(driver, self.outbox, callbacks)
        self.work: set[asyncio.Task[object]] = set()  # The tasks that run the user's work.
        self._lease = lease
        self._log = self.outbox.log
        self._next_round = -math.inf  # When to try next to take or renew the Lease.
        # Until when we can count on the Lease. It is still extended while the work is stopping.
        self._held_until = -math.inf
        # The block has ended, and the release is done or given up. Nothing more is sent.
        self._is_finished = False
        self._release_by = math.inf  # The deadline for the end of the block.
        self._failing_since = math.inf  # When the current row of failed rounds began.
        # When each HTTP status was last logged above DEBUG. 0 stands for an outage.
        self._logged_at: dict[int, float] = {}

    @property
    def is_leader(self) -> bool:
        return self.terms.is_live(self.terms.current)

    def open(self) -> None:
        try:
            self.driver.start(self._campaign, restart=True)
        except BaseException:  # After a KeyboardInterrupt the thread may run, with no block to end.
            self.step_down()
            raise

    def step_down(self) -> None:
        """Stop leading for good. The campaign releases the Lease once everything has stopped."""
        self.terms.closed_at = min(self.terms.closed_at, time.monotonic())
        self.driver.notify()

    async def wait_until_leader(self, timeout: float | None) -> bool:
        def is_decided() -> bool:
            return self.is_leader or self.terms.is_closed

        if not is_decided():
            await self.driver.until(is_decided, math.inf if timeout is None else timeout)
        return self.is_leader

    async def wait_until_released(self) -> None:
        """Wait at the end of the block until the Lease is released, or the deadline has passed.

        Once the work has stopped, the callbacks have one `renew_deadline` and the release another.
        A second call, after a cancellation, keeps the same deadline.
        """
        await self.driver.until(self._work_has_stopped)
        self._release_by = min(self._release_by, time.monotonic() + 2 * self.timings.renew_deadline)
        time_left = self._release_by - time.monotonic()
        if not await self.driver.until(lambda: self._is_finished, time_left):
            self._is_finished = True
            self._could_not_release("the request did not return")
        await self.outbox.close(self._release_by + _TIME_FOR_LAST_LINE)

    async def _campaign(self) -> None:
        """The background job: play rounds until the block ends, and hand over when asked."""

        def has_given_up() -> bool:
            return self.terms.given_up_at < math.inf

        self.outbox.open()
        while self._goes_on:
            if await self.driver.until(has_given_up, self._next_round - time.monotonic()):
                await self._hand_over()
            else:
                await self._round()

    @property
    def _goes_on(self) -> bool:
        return not self._is_finished and not self.driver.is_forked

    @property
    def _time_left(self) -> float:
        """Seconds for which we can still count on the Lease. 0 for a standby."""
        return max(self._held_until - time.monotonic(), 0)

    async def _round(self) -> None:
        """Try once to take or renew the Lease, and schedule the next round."""
        began, period = time.monotonic(), self.timings.retry_period
        if not self._goes_on:
            return
        try:
            sent = await self._lease.claim(self._request_timeout)
        except Exception as error:
            failure = _as_failure(error)
            self._report(failure)
            # A leader has a deadline to meet, so it tries again sooner.
            soonest = began + (period / 10 if self._time_left else period)
            after_pause = time.monotonic() + self._affordable(failure.retry_after)
            self._next_round = max(soonest, after_pause)
            return
        self._failing_since = math.inf
        if sent is None:
            self._held_until = -math.inf
            self.terms.lose(f"{self._lease.holder} holds the lease")
            # The jitter keeps standbys apart. None of them sleeps past the lease's expiry.
            expiry = time.monotonic() + self._lease.free_in
            self._next_round = min(began + period * random.uniform(0.9, 1), expiry)
        else:
            self._held_until, self._next_round = sent + self.timings.renew_deadline, began + period
            if term := self.terms.renew(self._held_until, self._late("the request did not return")):
                post = self._lease.announcement()
                self.terms.start(term, lambda: self._announce(post))

    def _request_timeout(self) -> float:
        """Return half of the time left, so that a request which hangs leaves room for another."""
        return max((self._time_left or self.timings.renew_deadline) / 2, _SHORTEST_REQUEST)

    def _affordable(self, retry_after: float) -> float:
        """Shorten the pause that a busy server asks for, so that the Lease is not lost to it."""
        if left := self._time_left:
            return retry_after if retry_after < 0.8 * left else left / 2
        return min(retry_after, self.timings.lease_duration)

    async def _hand_over(self) -> None:
        """Renew until the work and the callbacks have stopped, and then release the Lease."""
        holds = self._time_left > 0
        while self._goes_on and not await self._stops_by(self._next_round):
            await self._round()
            if holds and not (holds := self._time_left > 0):
                self._log(logging.ERROR, "Lost leadership", reason="before the work had stopped")
        if self.terms.is_calling_back and self._lease.may_hold:
            self._log(logging.WARNING, "Releasing the lease while a callback still runs")
        self._held_until = -math.inf
        if self._lease.may_hold and (failure := await self._persist(self._lease.release)):
            self._could_not_release(failure.reason)
        # Long enough for any standby to take over, even if the release has failed.
        self._next_round = time.monotonic() + self.timings.lease_duration
        self.terms.current = None
        if self.terms.is_closed:
            self._is_finished = True
            self.driver.notify()

    async def _stops_by(self, deadline: float) -> bool:
        """Wait until `deadline` for the work and the callbacks. Return whether the wait is over.

        The work is never given up on. The callbacks are, after `renew_deadline`.
        """
        until, terms = self.driver.until, self.terms
        limit = terms.given_up_at + self.timings.renew_deadline
        await until(lambda: not terms.is_calling_back, min(limit, deadline) - time.monotonic())
        if terms.is_calling_back and time.monotonic() < limit:
            return False
        return await until(self._work_has_stopped, deadline - time.monotonic())

    def _work_has_stopped(self) -> bool:
        return all(task.done() for task in self.work)

    async def _announce(self, post: Callable[[NextTimeout], Awaitable[object]]) -> None:
        """Post the Event for a new leader. A failure is only a DEBUG line."""
        if failure := await self._persist(post):
            self._log(logging.DEBUG, "Could not post the Event", reason=failure.reason)

    async def _persist(
        self, send: Callable[[NextTimeout], Awaitable[object]]
    ) -> LeaseRequestFailed | None:
        """Try `send` a few times within `renew_deadline`. Return the last failure, or None.

        A try that meets a 429 does not count.
        """
        deadline, tries = time.monotonic() + self.timings.renew_deadline, 0
        while self._goes_on:
            try:
                await send(lambda: max((deadline - time.monotonic()) / 2, _SHORTEST_REQUEST))
                break
            except Exception as error:
                failure = _as_failure(error)
            tries += not failure.is_busy
            pause = max(failure.retry_after, _SHORTEST_REQUEST) if failure.is_busy else 0
            if tries == _ATTEMPTS or failure.is_lasting or time.monotonic() + pause >= deadline:
                return failure
            await self.driver.until(lambda: self._is_finished, pause)
        return None

    def _could_not_release(self, reason: str) -> None:
        if self._lease.may_hold:
            message = "Could not release the lease, which will expire"
            self._log(logging.WARNING, message, reason=reason)

    def _late(self, cause: str) -> str:
        """Return the reason to log if the term ends for lack of a renewal."""
        return f"not renewed within {self.timings.renew_deadline} s: {cause}"

    def _report(self, failure: LeaseRequestFailed) -> None:
        """Log a failed round, at a level that depends on whether the failure will pass."""
        if (term := self.terms.current) and self.is_leader:
            cause = "the renewal kept conflicting" if failure.is_lost_race else failure.reason
            term.reason_if_lost = self._late(cause)
        if failure.is_lost_race:
            self._log(logging.DEBUG, "Lost a race for the lease")
            return
        now = time.monotonic()
        self._failing_since = min(self._failing_since, now)
        if failure.is_lasting:
            level = self._sparingly(logging.ERROR, failure.status)
            message = "The server refuses the lease"
        elif now - self._failing_since >= self.timings.renew_deadline:
            level, message = self._sparingly(logging.WARNING, 0), "Cannot reach the lease"
        else:
            level, message = logging.DEBUG, "Lease request failed"
        self._log(level, message, reason=failure.reason)

    def _sparingly(self, level: int, status: int) -> int:
        """Return `level`, or DEBUG if this status was logged in the last five minutes."""
        now = time.monotonic()
        if now - self._logged_at.get(status, -math.inf) < _REPEAT_LOG_AFTER:
            return logging.DEBUG
        self._logged_at[status] = now
        return level


def _as_failure(error: Exception) -> LeaseRequestFailed:
    """Turn any error into a failed request, so that a malformed answer cannot end the campaign."""
    if isinstance(error, LeaseRequestFailed):
        return error
    return LeaseRequestFailed(type(error).__name__)
