"""Backoff, giving up, and the decorator."""

import asyncio
import functools
import inspect
import logging
import math
import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar, overload

import tenacity

from kconflict import _checks, _telemetry
from kconflict._errors import RetriesExhausted
from kconflict._own_log import log
from kconflict._recognise.classify import classify, is_conflict

P = ParamSpec("P")
R = TypeVar("R")

# The limits of the fast_retries() blocks now open. Not a context variable, because the code
# under test starts threads of its own.
_test_limits: list[int] = []


@dataclass(frozen=True, slots=True)
class Policy:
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


class Retries:
    """The attempts of one call. The caller runs them and sleeps, so sync and async share this."""

    def __init__(self, policy: Policy, operation: _telemetry.Operation, subject: str) -> None:
        self.attempts = 0
        self._policy = policy
        self._operation = operation
        self._subject = subject
        self._started = self._attempt_started = time.monotonic()
        self._schedule: Iterator[tenacity.AttemptManager] | None = None
        self._wait = 0.0

    @property
    def remaining(self) -> float:
        return (self._policy.timeout or math.inf) - (time.monotonic() - self._started)

    def begin_attempt(self) -> None:
        self.attempts += 1
        self._attempt_started = time.monotonic()

    def wait_after(self, error: Exception, rivals: tuple[str, ...] = ()) -> float:
        """The seconds to sleep before the next attempt. Raises `RetriesExhausted` if none is."""
        conflict = classify(error)
        resource, name = (conflict.resource, conflict.name) if conflict else (None, None)
        self._operation.conflicted(resource)
        if self._schedule is None:
            # Built at the first conflict, so that a call which meets none does not pay for it.
            self._schedule = iter(self._retrying())
            self._attempt = next(self._schedule)
        self._attempt.retry_state.set_exception((type(error), error, error.__traceback__))
        try:
            self._attempt = next(self._schedule)
        except tenacity.RetryError:
            named = f'{resource} "{name}"' if name else "the object"
            by = f" (changed by {', '.join(rivals)})" if rivals else ""
            raise self.exhausted(f"{named} kept conflicting{by}", rivals) from error
        log(
            logging.DEBUG,
            "Conflict, will retry",
            conflict_resource=resource,
            conflict_name=name,
            attempt=self.attempts,
        )
        return self._wait

    def exhausted(self, reason: str, rivals: tuple[str, ...] = ()) -> RetriesExhausted:
        spent = time.monotonic() - self._started
        attempts = "1 attempt" if self.attempts == 1 else f"{self.attempts} attempts"
        return RetriesExhausted(
            f"Gave up on {self._subject} after {attempts} in {spent:.2f} s: {reason}.",
            attempts=self.attempts,
            rivals=rivals,
        )

    def _retrying(self) -> tenacity.Retrying:
        limit = min([self._policy.attempts or math.inf, *_test_limits[-1:]])
        return tenacity.Retrying(
            stop=lambda state: state.attempt_number >= limit or self.remaining <= 0,
            wait=self._backoff,
            sleep=self._hand_over,
        )

    def _backoff(self, state: tenacity.RetryCallState) -> float:
        if _test_limits:
            return 0
        # A rival's attempt takes about as long as ours, so that is the scale to spread out on.
        unit = max(0.005, 2 * (time.monotonic() - self._attempt_started))
        ceiling = _doubled(unit, state.attempt_number - 1, self._policy.max_wait)
        return max(0, min(random.uniform(0, ceiling), self.remaining))

    def _hand_over(self, wait: float) -> None:
        self._wait = float(wait)


def _doubled(start: float, times: int, cap: float) -> float:
    return min(cap, math.ldexp(start, min(times, 64)))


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
        TypeError, ValueError: A bad option, a generator, or a `def` that returns an awaitable.
    """
    decorate = functools.partial(_decorate, Policy(timeout, attempts, max_wait))
    return decorate if function is ... else decorate(function)


def _decorate(policy: Policy, function: Callable[..., Any]) -> Callable[..., Any]:
    _checks.function("@retry_on_conflict", function)
    # Never repr(): that of a partial shows its arguments, which may be whole objects.
    name = getattr(function, "__qualname__", type(function).__qualname__)
    returned_awaitable = (
        f"{name}() returned an awaitable, whose conflicts @retry_on_conflict cannot see. "
        "Make it an `async def` and await the call inside it."
    )

    def span() -> _telemetry.Operation:
        return _telemetry.Operation("retry", {"code.function.name": name})

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with span() as operation:
            retries = Retries(policy, operation, f"{name}()")
            while True:
                retries.begin_attempt()
                try:
                    result = function(*args, **kwargs)
                except Exception as error:
                    if not is_conflict(error):
                        raise
                    wait = retries.wait_after(error)
                else:
                    _checks.refuse_pending(result, returned_awaitable)
                    return result
                time.sleep(wait)

    @functools.wraps(function)
    async def call_async(*args: Any, **kwargs: Any) -> Any:
        with span() as operation:
            retries = Retries(policy, operation, f"{name}()")
            while True:
                retries.begin_attempt()
                try:
                    return await function(*args, **kwargs)
                except Exception as error:
                    if not is_conflict(error):
                        raise
                    wait = retries.wait_after(error)
                await asyncio.sleep(wait)

    is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
    return call_async if is_async else call
