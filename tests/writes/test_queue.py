"""Writers to one object take turns."""

import asyncio
import contextvars
import gc
import itertools
import multiprocessing
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

import pytest
from kubernetes import client as k8s
from kubernetes_asyncio import client as k8s_asyncio

from kconflict import AsyncObjectRef, KConflictError, ObjectRef, RetriesExhausted
from tests.support.helpers import eventually
from tests.support.objects import CONFIG_MAP, Thing
from tests.support.private import queue
from tests.support.rest import Rest
from tests.writes.turns import held, queued, until_queued


@pytest.fixture
def ref(fake):
    """Makes a new ref, on a new client, each time."""
    for name in ("a", "b"):
        Thing(Rest(fake.url), CONFIG_MAP, "default", name).create({"data": {"log": ""}})
    yield lambda name="a": ObjectRef(
        k8s.CoreV1Api(fake.api_client()).read_namespaced_config_map, name, "default"
    )
    assert queue._queues == {}


@asynccontextmanager
async def async_ref(fake):
    async with k8s_asyncio.ApiClient(k8s_asyncio.Configuration(host=fake.url)) as api:
        yield AsyncObjectRef(k8s_asyncio.CoreV1Api(api).read_namespaced_config_map, "a", "default")


def append(mark):
    return lambda obj: obj.data.update(log=obj.data["log"] + mark)


def test_threads_and_event_loops_go_in_order_of_arrival_and_never_conflict(ref, fake):
    async def write_async(mark):
        async with async_ref(fake) as a:
            return await a.update(append(mark))

    with ThreadPoolExecutor(6) as pool:
        with held(ref()):
            writes = []
            for n in range(6):
                call = (
                    (ref().update, append(str(n))) if n % 2 else (asyncio.run, write_async(str(n)))
                )
                writes.append(pool.submit(*call))
                eventually(lambda n=n: queued() == n + 2)
        assert [write.result().attempts for write in writes] == [1] * 6
    assert writes[-1].result().object.data["log"] == "012345"


def test_another_object_does_not_wait_but_the_same_one_times_out(ref):
    with held(ref("a")):
        assert ref("b").update(append("x")).outcome == "updated"
        with pytest.raises(RetriesExhausted, match="ahead of it") as raised:
            ref("a").update(append("x"), timeout=0.05)
    assert raised.value.attempts == 0


def test_reentry_is_an_error_but_another_object_is_fine(ref):
    with pytest.raises(KConflictError, match="one mutate"):
        ref().update(lambda obj: ref().add_finalizer("example.com/x"))
    assert ref("a").update(lambda obj: ref("b").update(append("x"))).outcome == "unchanged"
    assert ref("b").get().data["log"] == "x"


def test_nested_writes_in_opposite_order_do_not_deadlock(ref):
    both_inside = threading.Barrier(2)

    def nested(outer, inner):
        def mutate(obj):
            both_inside.wait()
            ref(inner).update(append(outer))
            both_inside.wait()  # Neither gives up its turn before the other's write is done.

        return ref(outer).update(mutate)

    with ThreadPoolExecutor() as pool:
        results = pool.map(nested, ["a", "b"], ["b", "a"])
        assert [result.outcome for result in results] == ["unchanged"] * 2
    assert [ref(name).get().data["log"] for name in ("a", "b")] == ["b", "a"]


@pytest.mark.parametrize("cancelled", [0, 1])
@pytest.mark.usefixtures("ref")
def test_cancelling_the_holder_or_a_waiter_leaves_the_queue_usable(fake, cancelled):
    async def main():
        release = asyncio.Event()

        async def slow(obj):
            await release.wait()
            append("0")(obj)

        async with async_ref(fake) as a:
            tasks = [asyncio.create_task(a.update(m)) for m in (slow, append("1"), append("2"))]
            await until_queued(3)
            tasks[cancelled].cancel()
            await asyncio.wait([tasks[cancelled]])
            release.set()
            return (await tasks[2]).object.data["log"]

    assert asyncio.run(main()) == "012".replace(str(cancelled), "")


@pytest.mark.usefixtures("ref")
def test_async_reentry_and_a_task_that_outlives_the_mutate(fake):
    async def main():
        async with async_ref(fake) as a:
            with pytest.raises(KConflictError, match="one mutate"):
                await a.update(lambda obj: asyncio.gather(a.update(append("x"))))
            later = []
            await a.update(lambda obj: later.append(asyncio.create_task(a.update(append("y")))))
            return (await later[0]).object.data["log"]

    assert asyncio.run(main()) == "y"


def test_sync_write_on_the_loop_of_an_async_holder_does_not_deadlock(ref, fake):
    async def main():
        release = asyncio.Event()
        async with async_ref(fake) as a:
            holder = asyncio.create_task(a.update(lambda obj: release.wait()))
            await until_queued(1)
            result = ref().update(append("sync"))
            release.set()
            await holder
            return result.outcome

    assert asyncio.run(main()) == "updated"


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_child_does_not_wait_for_its_parents_writers(ref):
    with held(ref()):
        child = multiprocessing.get_context("fork").Process(
            target=ref().update, args=(append("x"),)
        )
        child.start()
        child.join()
    assert child.exitcode == 0


@pytest.mark.filterwarnings(
    "ignore::pytest.PytestUnraisableExceptionWarning", "ignore::ResourceWarning"
)
@pytest.mark.parametrize("end", ["close", "stop"])
def test_writers_of_an_event_loop_that_has_ended_are_passed_over(ref, fake, end):
    loop = asyncio.new_event_loop()

    async def main():
        async with async_ref(fake) as a:
            inside = asyncio.Event()

            async def hang(obj):
                inside.set()
                await asyncio.Event().wait()

            tasks = [asyncio.create_task(a.update(mutate)) for mutate in (hang, append("lost"))]
            await inside.wait()
            return tasks

    tasks = loop.run_until_complete(main())
    assert queued() == 2
    getattr(loop, end)()
    assert ref().update(append("x")).object.data["log"] == "x"
    del tasks
    loop.close()
    gc.collect()


def test_writer_that_waits_behind_a_loop_goes_on_when_that_loop_ends(ref, fake):
    async def main(pool):
        async with async_ref(fake) as a:
            holder = asyncio.create_task(a.update(lambda obj: asyncio.Event().wait()))
            await until_queued(1)
            waiter = pool.submit(ref().update, append("x"))
            await until_queued(2)
            return holder, waiter

    with ThreadPoolExecutor() as pool, asyncio.Runner() as runner:
        _holder, waiter = runner.run(main(pool))
        assert waiter.result().outcome == "updated"


class Interrupt(BaseException):
    pass


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_an_interrupt_at_any_line_of_ours_leaves_the_queue_usable(ref):
    """As a signal handler raises: on the writer's own thread, between any two lines."""
    ours = ("queue.py", "call.py", "editor.py", "mutate.py", "_concurrency.py")
    a, kept = ref(), []

    def interrupted_at(number):
        lines = itertools.count()

        def trace(frame, event, _):
            if (
                not frame.f_code.co_filename.endswith(ours)
                or "kconflict" not in frame.f_globals["__name__"]
            ):
                return None
            if event == "line" and next(lines) == number:
                raise Interrupt
            return trace

        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            a.update(lambda obj: None)
        except Interrupt as error:
            kept.append(error)  # As a logger would. Nothing may depend on it being collected.
            return True
        finally:
            sys.settrace(previous)
        return False

    def check():
        with ThreadPoolExecutor(1) as other:
            for number in itertools.takewhile(interrupted_at, itertools.count()):
                assert other.submit(a.update, lambda obj: None, timeout=5).result().attempts == 1
                assert a.update(append("x"), timeout=5).attempts == 1, number

    contextvars.copy_context().run(check)  # OpenTelemetry's own context may be left behind.
    assert len(kept) > 50


def test_turn_of_a_writer_that_has_far_outlasted_its_timeout_expires(ref, clock):
    with held(ref()):
        clock.now += 100
        assert ref().update(append("x")).outcome == "updated"
