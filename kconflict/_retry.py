"""Backoff, giving up, and the decorator."""

import asyncio
import functools
import inspect
import logging
import math
import random
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, ParamSpec, TypeVar, cast, overload

import tenacity

from kconflict import _checks, _telemetry
from kconflict._address import Address
from kconflict._clients.registry import refuse_pending
from kconflict._clients.resends import ResendWatch
from kconflict._errors import OutcomeUnknown, RetriesExhausted
from kconflict._follow_up.table import FollowedAttempts
from kconflict._own_log import log
from kconflict._recognise.classify import classify, is_conflict

P = ParamSpec("P")
R = TypeVar("R")

_SHORTEST_CEILING = 0.005  # Of a wait, in seconds.

# The limits of the fast_retries() blocks now open. Not a context variable, because the code
# under test starts threads of its own.
_test_limits: list[int] = []


@dataclass(frozen=True, slots=True)
class RetryPolicy:
    """These are the limits that the user has set for one call. See `retry_on_conflict`."""

    timeout: float | None
    attempts: int | None
    max_wait: float

    def __post_init__(self) -> None:
        if self.timeout is not None:
            _checks.seconds("timeout", self.timeout)
        if self.attempts is not None:
            _checks.count("attempts", self.attempts)
        elif self.timeout is None:
            raise ValueError("Set timeout or attempts: an endless retry would hide a stuck object.")
        _checks.seconds("max_wait", self.max_wait, zero=True)


class Deadline:
    """A deadline starts with a call, and tells how much of its policy's time is left."""

    def __init__(self, policy: RetryPolicy) -> None:
        self.policy = policy
        self.started = time.monotonic()

    @property
    def remaining(self) -> float:
        return (self.policy.timeout or math.inf) - (time.monotonic() - self.started)

    def allow_wait(self, seconds: float, count: int) -> float | None:
        """The sleep for the `count`th wait that the server asks for. None if it is too much."""
        if _test_limits:
            return 0 if count < _test_limits[-1] else None
        if self.policy.timeout is None and count >= (self.policy.attempts or 0):
            return None
        return seconds if seconds < self.remaining else None


class RetryNeeded(NamedTuple):
    """An attempt returns this to ask for another. Raising a stale conflict does the same."""

    conflict: Exception | None  # The cause of `RetriesExhausted`, if this attempt is the last.
    reason: str = ""  # What is being waited for, if it is no conflict.
    at_once: bool = False  # Another writer does the backing off for this one.


class Retries:
    """This counts the attempts of one call, and tells tenacity when to wait and when to stop."""

    def __init__(self, deadline: Deadline, span: _telemetry.Span, subject: Address | str) -> None:
        self.attempts = 0
        self.rivals: set[str] = set()  # The field managers that were seen writing.
        # The attempts that followed a race which was lost to a writer of the status alone.
        self._after_a_status_writer: set[int] = set()
        self._deadline = deadline
        self._span = span
        self._subject = subject
        self._attempt_started = deadline.started
        self._again: RetryNeeded | None = None  # Why the last attempt asked for another, if it did.

    def run(self, attempt: Callable[[], R | RetryNeeded]) -> R:
        """Call `attempt` until it needs no retry. Raises `RetriesExhausted` at the limits.

        Most calls end with their first attempt, so tenacity is set up only after that has failed.
        """
        try:
            first = attempt()
        except Exception as error:
            if not is_conflict(error):
                raise
            first = RetryNeeded(error)
        if not isinstance(first, RetryNeeded):
            return first
        made = [first]
        retrying = tenacity.Retrying(sleep=time.sleep, **self._rules())
        return cast(R, retrying(lambda: made.pop() if made else attempt()))

    async def run_async(self, attempt: Callable[[], Awaitable[R | RetryNeeded]]) -> R:
        try:
            first = await attempt()
        except Exception as error:
            if not is_conflict(error):
                raise
            first = RetryNeeded(error)
        if not isinstance(first, RetryNeeded):
            return first
        made = [first]

        async def next_attempt() -> R | RetryNeeded:
            return made.pop() if made else await attempt()

        retrying = tenacity.AsyncRetrying(sleep=asyncio.sleep, **self._rules())
        return cast(R, await retrying(next_attempt))

    def begin_attempt(self) -> None:
        self.attempts += 1
        self._attempt_started = time.monotonic()

    def note_status_writer(self) -> None:
        """A read has shown that the last attempt lost to a rival who only wrote the status."""
        if self.attempts > 1:
            self._after_a_status_writer.add(self.attempts)

    @property
    def waiting_for(self) -> str:
        return self._again.reason if self._again else ""

    def exhausted(self, reason: str) -> RetriesExhausted:
        spent = time.monotonic() - self._deadline.started
        attempts = "1 attempt" if self.attempts == 1 else f"{self.attempts} attempts"
        return RetriesExhausted(
            f"Gave up on {self._subject} after {attempts} in {spent:.2f} s: {reason}.",
            attempts=self.attempts,
            rivals=tuple(sorted(self.rivals)),
        )

    def _rules(self) -> dict[str, Any]:
        return {
            # Every exception goes on to `stop`, as tenacity retries its own TryAgain unasked.
            "retry": lambda state: (
                state.outcome.failed or type(state.outcome.result()) is RetryNeeded
            ),
            "after": self._note_failure,
            "wait": self._backoff,
            "stop": self._must_stop,
            "before_sleep": self._log_conflict,
            "retry_error_callback": self._give_up,
        }

    def _note_failure(self, state: Any) -> None:
        if not state.outcome.failed:
            self._again = state.outcome.result()
        else:
            error = state.outcome.exception()
            self._again = RetryNeeded(error) if is_conflict(error) else None
        if self._again and not self._again.reason:
            self._span.conflicted(self._conflicting()[0])

    def _backoff(self, state: tenacity.RetryCallState) -> float:
        if _test_limits or self._again is None or self._again.at_once:
            return 0
        to_status_writers = len(self._after_a_status_writer)
        if self.attempts in self._after_a_status_writer:
            # A controller that reports a status never backs off, so waiting for it gains little.
            unit, doublings = _SHORTEST_CEILING, to_status_writers / 10
        else:
            # A rival's attempt takes about as long as ours, so that is the scale to spread out on.
            # The first retry is quick. One that fails too has met a crowd, and keeps away.
            unit = max(_SHORTEST_CEILING, 2 * (time.monotonic() - self._attempt_started))
            doublings = 3 * (state.attempt_number - 1 - to_status_writers)
        ceiling = _doubled(unit, doublings, self._deadline.policy.max_wait)
        return max(0, min(random.uniform(ceiling / 2, ceiling), self._deadline.remaining))

    def _must_stop(self, state: tenacity.RetryCallState) -> bool:
        limit = min([self._deadline.policy.attempts or math.inf, *_test_limits[-1:]])
        return self._again is None or state.attempt_number >= limit or self._deadline.remaining <= 0

    def _log_conflict(self, state: tenacity.RetryCallState) -> None:
        if self._again and not self._again.reason:
            resource, name = self._conflicting()
            log(
                logging.DEBUG,
                "Conflict, will retry",
                conflict_resource=resource,
                conflict_name=name,
                attempt=self.attempts,
            )

    def _give_up(self, state: Any) -> NoReturn:
        if self._again is None:
            raise state.outcome.exception()
        resource, name = self._conflicting()
        named = f'{resource} "{name}"' if name else "the object"
        by = f" (changed by {', '.join(sorted(self.rivals))})" if self.rivals else ""
        reason = self._again.reason or f"{named} kept conflicting{by}"
        raise self.exhausted(reason) from self._again.conflict

    def _conflicting(self) -> tuple[str | None, str | None]:
        conflict = classify(self._again and self._again.conflict)
        # A failed `test` or a webhook's denial names no object.
        named = conflict if conflict and conflict.name else self._subject
        return (None, None) if isinstance(named, str) else (named.resource, named.name)


def _doubled(start: float, times: float, cap: float) -> float:
    return min(cap, start * math.pow(2, min(times, 64)))


def requeue_delay(count: int, *, first: float, cap: float) -> float:
    """The delay after `count` failures in a row. The jitter is too small to undo the growth."""
    return _doubled(first, count - 1, cap) * random.uniform(0.75, 1)


@contextmanager
def fast_retries(attempts: int = 3) -> Iterator[None]:
    """Within the block, in every thread, retry without waiting and at most `attempts` times.

    Raises:
        TypeError, ValueError: `attempts` is not a positive whole number.
    """
    _checks.count("attempts", attempts)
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


class _NoRetryAfterResend(ResendWatch):
    """Turns a conflict into `OutcomeUnknown` if the write may have conflicted with itself."""

    def __init__(self, name: str, *, is_async: bool) -> None:
        super().__init__(is_async=is_async)
        self._name = name

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        super().__exit__(_type, error, _traceback)
        if error is not None and self.may_have_caused(error) and is_conflict(error):
            raise OutcomeUnknown(
                f"A write of {self._name}() got no usable answer, so the client sent it again, "
                "and that conflicted. The first one may or may not have been applied. Read the "
                "object before you write it again."
            ) from error


def _decorate(policy: RetryPolicy, function: Callable[..., Any]) -> Callable[..., Any]:
    _checks.function("@retry_on_conflict", function)
    # Never repr(): that of a partial shows its arguments, which may be whole objects.
    name = getattr(function, "__qualname__", type(function).__qualname__)
    returned_awaitable = (
        f"{name}() returned an awaitable, whose conflicts @retry_on_conflict cannot see. "
        "Make it an `async def` and await the call inside it."
    )

    module = getattr(function, "__module__", None) or type(function).__module__

    def new_span() -> _telemetry.Span:
        return _telemetry.Span("retry", {"code.function.name": f"{module}.{name}"})

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        def attempt() -> Any:
            retries.begin_attempt()
            with followed, _NoRetryAfterResend(name, is_async=False):
                result = function(*args, **kwargs)
                refuse_pending(result, returned_awaitable)
            return result

        followed = FollowedAttempts(policy.max_wait)
        with new_span() as span:
            retries = Retries(Deadline(policy), span, f"{name}()")
            return retries.run(attempt)

    @functools.wraps(function)
    async def call_async(*args: Any, **kwargs: Any) -> Any:
        async def attempt() -> Any:
            retries.begin_attempt()
            with followed, _NoRetryAfterResend(name, is_async=True):
                return await function(*args, **kwargs)

        followed = FollowedAttempts(policy.max_wait)
        with new_span() as span:
            retries = Retries(Deadline(policy), span, f"{name}()")
            return await retries.run_async(attempt)

    is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
    return call_async if is_async else call
