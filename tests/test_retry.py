import asyncio
import dataclasses
import functools
import inspect
import pickle
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import tenacity

from kconflict import RetriesExhausted, retry_on_conflict
from kconflict.testing import fast_retries
from tests.support.errors import api_error, conflict


@pytest.fixture(params=["sync", "async"])
def run(request):
    """Calls a function under the decorator, as a def or as an async def."""

    def run(function, **options):
        if request.param == "sync":
            return retry_on_conflict(**options)(function)()

        async def as_async():
            return function()

        return asyncio.run(retry_on_conflict(**options)(as_async)())

    return run


def script(*steps):
    def function():
        step = steps[min(function.calls, len(steps) - 1)]
        function.calls += 1
        if isinstance(step, BaseException):
            raise step
        return step

    function.calls = 0
    return function


def test_retries_until_it_succeeds_and_logs_only_debug(run, logged):
    function = script(conflict(), conflict(), "done")
    assert run(function) == "done"
    assert function.calls == 3
    assert len(logged("DEBUG")) == 2
    assert not logged("ERROR")


@pytest.mark.parametrize(
    "error",
    [
        api_error("already_exists"),
        api_error("ssa_field_manager"),
        api_error("put_after_recreate"),
        api_error("forbidden"),
        KeyError("bug"),
        type("Falsy", (Exception,), {"__len__": lambda self: 0})(),
        tenacity.TryAgain(),
        RetriesExhausted("inner"),
    ],
)
def test_any_other_error_passes_through_untouched(run, error):
    function = script(conflict(), error)
    with pytest.raises(type(error)) as raised:
        run(function)
    assert raised.value is error
    assert error.__context__ is None
    assert function.calls == 2


def test_gives_up_from_the_last_conflict(run):
    last = conflict("web")
    with pytest.raises(
        RetriesExhausted, match=r'3 attempts in \d\.\d\d s: configmaps "web"'
    ) as raised:
        run(script(conflict(), conflict(), last), attempts=3)
    assert raised.value.__cause__ is last
    assert pickle.loads(pickle.dumps(raised.value)).attempts == 3


def test_an_outer_retry_does_not_multiply_an_inner_one():
    function = script(conflict())
    with pytest.raises(RetriesExhausted):
        retry_on_conflict(retry_on_conflict(attempts=2)(function))()
    assert function.calls == 2


@pytest.mark.parametrize(
    ("duration", "waits"),
    [(0, [0.005, 0.04, 0.32, 1]), (0.1, [0.2, 1, 1, 1])],
)
@pytest.mark.parametrize(("draw", "share"), [(max, 1), (min, 0.5)])
def test_wait_scales_with_the_attempt_and_grows_up_to_the_cap(
    clock, monkeypatch, duration, waits, draw, share
):
    monkeypatch.setattr(random, "uniform", draw)

    @retry_on_conflict(attempts=5)
    def write():
        clock.now += duration
        raise conflict()

    with pytest.raises(RetriesExhausted):
        write()
    assert clock.sleeps == pytest.approx([share * wait for wait in waits])


def test_never_sleeps_past_the_timeout(clock):
    started = time.monotonic()
    with pytest.raises(RetriesExhausted):
        retry_on_conflict(timeout=7, max_wait=100)(script(conflict()))()
    assert time.monotonic() - started == pytest.approx(7)


def test_thousands_of_attempts_do_not_overflow_the_backoff(clock):
    with pytest.raises(RetriesExhausted, match="2000 attempts"):
        retry_on_conflict(timeout=None, attempts=2000)(script(conflict()))()


def test_cancellation_ends_the_retry():
    async def main():
        conflicted = asyncio.Event()

        @retry_on_conflict
        async def write():
            conflicted.set()
            raise conflict()

        task = asyncio.create_task(write())
        await conflicted.wait()
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled()

    assert asyncio.run(main())


def test_methods_partials_and_callable_objects_stay_sync_or_async():
    class Writer:
        @retry_on_conflict
        def method(self, value, *, step=1):
            """Doc."""
            return value + step

        async def __call__(self, value):
            return value

    assert Writer().method(1, step=2) == 3
    assert Writer.method.__doc__ == "Doc."
    assert str(inspect.signature(Writer.method)) == "(self, value, *, step=1)"
    assert asyncio.run(retry_on_conflict(Writer())(4)) == 4
    assert asyncio.run(retry_on_conflict(functools.partial(Writer().__call__, 5))()) == 5


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"timeout": 0}, ValueError),
        ({"timeout": float("nan")}, ValueError),
        ({"timeout": "30"}, TypeError),
        ({"timeout": None}, ValueError),
        ({"attempts": 0}, ValueError),
        ({"attempts": 2.5}, TypeError),
        ({"attempts": True}, TypeError),
        ({"max_wait": -1}, ValueError),
    ],
)
def test_bad_option_is_named(options, error):
    with pytest.raises(error, match=next(iter(options))):
        retry_on_conflict(**options)


def test_what_cannot_be_retried_is_refused():
    def generator():
        yield

    async def async_generator():
        yield

    for function in (generator, async_generator):
        with pytest.raises(TypeError, match="generator"):
            retry_on_conflict(function)
    with pytest.raises(TypeError, match="by keyword"):
        retry_on_conflict(5)
    with pytest.raises(TypeError, match="below @staticmethod"):
        retry_on_conflict(staticmethod(print))
    with pytest.raises(TypeError, match="async def"):
        retry_on_conflict(lambda: asyncio.sleep(0))()


def test_fast_retries_holds_in_other_threads_and_ends_with_its_block(clock):
    function = script(conflict())
    with fast_retries(attempts=3), ThreadPoolExecutor() as pool:
        error = pool.submit(retry_on_conflict(function)).exception()
    assert (error.attempts, sum(clock.sleeps)) == (3, 0)
    assert retry_on_conflict(script(*[conflict()] * 5, "done"))() == "done"


def test_stop_iteration_passes_through_a_def():
    with pytest.raises(StopIteration):
        retry_on_conflict(script(conflict(), StopIteration()))()


def test_exception_that_is_a_frozen_dataclass_passes_through():
    @dataclasses.dataclass(frozen=True)
    class Frozen(Exception):
        pass

    @retry_on_conflict
    def fail():
        raise Frozen

    with pytest.raises(Frozen):
        fail()
