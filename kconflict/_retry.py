"""The retry loop, with its backoff and limits, and the decorator that is built on it."""

import functools
import inspect
import logging
import math
import random
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, ParamSpec, TypeVar, overload

import tenacity

from kconflict import _telemetry, _validate, _wrappers
from kconflict._address import Address
from kconflict._clients.registry import answer_of, refuse_pending
from kconflict._concurrency import run_sync, sleep
from kconflict._errors import OutcomeUnknown, RetriesExhausted
from kconflict._follow_up import callers, refusals
from kconflict._follow_up.table import TABLE
from kconflict._own_log import log
from kconflict._recognise.classify import cause_of, classify, is_conflict
from kconflict._recognise.kinds import ConflictKind

P = ParamSpec("P")
R = TypeVar("R")

_SHORTEST_CEILING = 0.005  # The least upper bound of a random wait, in seconds.

# The limits of the open fast_retries() blocks. This is not a context variable, because the code
# under test starts threads of its own.
_test_limits: list[int] = []


@dataclass(frozen=True, slots=True)
class RetryPolicy:
    """The limits that the user has set for one call. See `retry_on_conflict`."""

    timeout: float | None
    attempts: int | None
    max_wait: float

    def __post_init__(self) -> None:
        if self.timeout is not None:
            _validate.seconds("timeout", self.timeout)
        if self.attempts is not None:
            _validate.count("attempts", self.attempts)
        elif self.timeout is None:
            raise ValueError("Set timeout or attempts: an endless retry would hide a stuck object.")
        _validate.seconds("max_wait", self.max_wait, zero=True)


class Deadline:
    """Tracks how much of one call's timeout is left."""

    def __init__(self, policy: RetryPolicy) -> None:
        self.policy = policy
        self.started = time.monotonic()

    @property
    def remaining(self) -> float:
        return (self.policy.timeout or math.inf) - (time.monotonic() - self.started)

    def allow_wait(self, seconds: float, count: int) -> float | None:
        """Return the sleep for the `count`th wait that the server asks for, or None to give up."""
        if _test_limits:
            return 0 if count < _test_limits[-1] else None
        if self.policy.timeout is None and count >= (self.policy.attempts or 0):
            return None
        return seconds if seconds < self.remaining else None


class RetryNeeded(NamedTuple):
    """The result of an attempt that needs another. Raising a stale conflict has the same effect."""

    conflict: Exception | None  # The cause of `RetriesExhausted`, if this attempt is the last.
    reason: str = ""  # What is being waited for, if it is not a conflict.
    at_once: bool = False  # Whether to skip the wait, as another writer backs off for this one.


class Retries:
    """Runs the attempts of one call, waits between them, and gives up at the call's limits."""

    def __init__(self, deadline: Deadline, span: _telemetry.Span, subject: Address | str) -> None:
        self.attempts = 0
        self.rivals: set[str] = set()  # The field managers that were seen writing.
        # The numbers of the attempts that followed a race lost to a writer of the status alone.
        self._after_a_status_writer: set[int] = set()
        self._deadline = deadline
        self._span = span
        self._subject = subject
        self._attempt_started = deadline.started
        self._again = RetryNeeded(None)  # Why the last attempt asked for another.

    async def run(self, attempt: Callable[[], Awaitable[R | RetryNeeded]], *, is_async: bool) -> R:
        """Call `attempt` until it needs no retry. Raise `RetriesExhausted` at the limits.

        Unless `is_async`, this never suspends, so that `run_sync` can run it.
        """
        # Most calls need no retry, and tenacity's set-up would be a tenth of a combined write.
        if not isinstance(result := await self._try(attempt), RetryNeeded):
            return result
        async for step in tenacity.AsyncRetrying(
            retry=tenacity.retry_always,  # Only an attempt that needs a retry is reported to it.
            stop=self._is_at_limit,
            wait=self._backoff,
            before_sleep=self._log_conflict,
            sleep=functools.partial(sleep, is_async=is_async),
            retry_error_callback=lambda _: None,  # End the loop, in place of a RetryError.
        ):
            if step.retry_state.attempt_number > 1:
                result = await self._try(attempt)
            if not isinstance(result, RetryNeeded):
                return result
            self._again = result
            if not result.reason:
                self._span.conflicted(self._conflicting()[0])
            step.retry_state.set_result(None)
        reason = self._again.reason or self._kept_conflicting()
        raise self.exhausted(reason) from self._again.conflict

    async def _try(self, attempt: Callable[[], Awaitable[R | RetryNeeded]]) -> R | RetryNeeded:
        try:
            return await attempt()
        except Exception as error:
            if not is_conflict(error):
                raise
            return RetryNeeded(error)

    def begin_attempt(self) -> None:
        self.attempts += 1
        self._attempt_started = time.monotonic()

    def note_status_writer(self) -> None:
        """Record that the last attempt lost to a rival who wrote only the status."""
        if self.attempts > 1:
            self._after_a_status_writer.add(self.attempts)

    @property
    def waiting_for(self) -> str:
        return self._again.reason

    def exhausted(self, reason: str) -> RetriesExhausted:
        spent = time.monotonic() - self._deadline.started
        attempts = "1 attempt" if self.attempts == 1 else f"{self.attempts} attempts"
        return RetriesExhausted(
            f"Gave up on {self._subject} after {attempts} in {spent:.2f} s: {reason}.",
            attempts=self.attempts,
            rivals=tuple(sorted(self.rivals)),
        )

    def _is_at_limit(self, state: tenacity.RetryCallState) -> bool:
        limit = min([self._deadline.policy.attempts or math.inf, *_test_limits[-1:]])
        return state.attempt_number >= limit or self._deadline.remaining <= 0

    def _backoff(self, state: tenacity.RetryCallState) -> float:
        """Return the seconds to wait before the next attempt."""
        if _test_limits or self._again.at_once:
            return 0
        to_status_writers = len(self._after_a_status_writer)
        if self.attempts in self._after_a_status_writer:
            # A controller that reports a status never backs off, so waiting for it gains little.
            unit, doublings = _SHORTEST_CEILING, to_status_writers / 10
        else:
            # A rival's attempt takes about as long as ours, so scale the wait by that. Retry
            # quickly at first. A second loss suggests a crowd of writers, so then grow steeply.
            unit = max(_SHORTEST_CEILING, 2 * (time.monotonic() - self._attempt_started))
            doublings = 3 * (state.attempt_number - 1 - to_status_writers)
        ceiling = _doubled(unit, doublings, self._deadline.policy.max_wait)
        return max(0, min(random.uniform(ceiling / 2, ceiling), self._deadline.remaining))

    def _log_conflict(self, state: tenacity.RetryCallState) -> None:
        if not self._again.reason:
            resource, name = self._conflicting()
            log(
                logging.DEBUG,
                "Conflict, will retry",
                conflict_resource=resource,
                conflict_name=name,
                attempt=self.attempts,
            )

    def _kept_conflicting(self) -> str:
        resource, name = self._conflicting()
        named = f'{resource} "{name}"' if name else "the object"
        by = f" (changed by {', '.join(sorted(self.rivals))})" if self.rivals else ""
        return f"{named} kept conflicting{by}"

    def _conflicting(self) -> tuple[str | None, str | None]:
        """Return the resource and the name of the object in the last conflict, where known."""
        conflict = classify(self._again.conflict)
        # A failed `test` or a webhook's denial names no object.
        named = conflict if conflict and conflict.name else self._subject
        return (None, None) if isinstance(named, str) else (named.resource, named.name)


def _doubled(start: float, times: float, cap: float) -> float:
    return min(cap, start * math.pow(2, min(times, 64)))


def requeue_delay(count: int, *, first: float, cap: float) -> float:
    """Return the delay after `count` failures in a row. Its jitter is less than its growth."""
    return _doubled(first, count - 1, cap) * random.uniform(0.75, 1)


@contextmanager
def fast_retries(attempts: int = 3) -> Iterator[None]:
    """Within the block, in every thread, retry without waiting and at most `attempts` times.

    Raises:
        TypeError, ValueError: `attempts` is not a positive whole number.
    """
    _validate.count("attempts", attempts)
    _test_limits.append(attempts)
    try:
        yield
    finally:
        _test_limits.pop()


@overload
def retry_on_conflict(function: Callable[P, R], /) -> Callable[P, R]: ...
@overload
def retry_on_conflict(
    *, timeout: float | None = 30, attempts: int | None = None, max_wait: float = 1
) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def retry_on_conflict(
    function: Any = ...,
    /,
    *,
    timeout: float | None = 30,
    attempts: int | None = None,
    max_wait: float = 1,
) -> Any:
    """Run a `def` or `async def` again when it raises a stale conflict.

    The function must do its own read. Every other exception passes through untouched.

    Args:
        timeout: Seconds after which no further attempt is scheduled. It interrupts none.
        attempts: The most attempts to make, the first included.
        max_wait: The longest wait between two attempts, in seconds.

    Raises:
        RetriesExhausted: The conflicts outlasted `timeout` or `attempts`.
        OutcomeUnknown: The client lost the answer to a write, sent it again, and got a conflict.
        TypeError, ValueError: A bad option, a generator, or a `def` that returns an awaitable.
    """
    decorate = functools.partial(_decorate, RetryPolicy(timeout, attempts, max_wait))
    return decorate if function is ... else decorate(function)


def _decorate(policy: RetryPolicy, function: Callable[..., Any]) -> Callable[..., Any]:
    _validate.function("@retry_on_conflict", function)
    # Avoid repr(): for a partial it shows the arguments, which may be whole objects.
    name = getattr(function, "__qualname__", type(function).__qualname__)
    module = getattr(function, "__module__", None) or type(function).__module__
    is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
    returned_awaitable = (
        f"{name}() returned an awaitable, whose conflicts @retry_on_conflict cannot see. "
        "Make it an `async def` and await the call inside it."
    )

    async def call_with_retries(*args: Any, **kwargs: Any) -> Any:
        async def attempt() -> Any:
            retries.begin_attempt()
            with callers.Run():
                try:
                    result = function(*args, **kwargs)
                    result = await result if is_async else result
                except Exception as error:
                    _note_failure(error, name, rerun)
                    raise
                if not is_async:
                    refuse_pending(result, returned_awaitable)
                TABLE.succeeded(rerun.key)
                return result

        rerun = refusals.Rerun(object(), policy.max_wait, is_announced=False)
        with _telemetry.Span("retry", {"code.function.name": f"{module}.{name}"}) as span:
            retries = Retries(Deadline(policy), span, f"{name}()")
            if not is_async and not _wrappers.has_async_client():
                return await retries.run(attempt, is_async=False)
            release = _wrappers.hold(retries, _wrappers.Need.RESENDS)
            try:
                return await retries.run(attempt, is_async=is_async)
            finally:
                release()

    def call_sync(*args: Any, **kwargs: Any) -> Any:
        return run_sync(call_with_retries(*args, **kwargs))

    return functools.wraps(function)(call_with_retries if is_async else call_sync)


def _note_failure(error: BaseException, name: str, rerun: refusals.Rerun) -> None:
    """Tell the follow-up of an attempt's conflict, or raise `OutcomeUnknown` for a resent write."""
    if (conflict := classify(error)) and conflict.kind is ConflictKind.RESENT:
        raise OutcomeUnknown(
            f"A write of {name}() got no usable answer, so the client sent it again, and that "
            "conflicted. The first one may or may not have been applied. Read the object before "
            "you write it again."
        ) from error
    while conflict and not answer_of(error) and (cause := cause_of(error)) is not None:
        error = cause
    if conflict and (refusal := refusals.behind(error)):
        TABLE.failed(refusal, rerun)
