"""Queued edits that go out in one patch."""

import asyncio
import contextvars
import gc
import json
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import asynccontextmanager

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kubernetes import client as k8s
from kubernetes.dynamic import DynamicClient
from kubernetes_asyncio import client as k8s_asyncio

from kconflict import AsyncObjectRef, ObjectRef, OutcomeUnknown, RetriesExhausted
from tests.support import private
from tests.support.clients import code_of, dig, put, scale_up
from tests.support.helpers import api_client, eventually
from tests.support.objects import CONFIG_MAP, DEPLOYMENT, WIDGET, increment
from tests.support.private import Call, combine, meaning
from tests.support.relay import busy
from tests.writes.turns import held, queued, until_queued


def append(mark):
    return lambda obj: obj["data"].update(log=obj["data"].get("log", "") + mark)


def rejected(obj):
    append("!")(obj)
    obj["metadata"]["labels"] = {"not a key": ""}


def raising(obj):
    append("!")(obj)
    raise LookupError


def together(ref, *writes, meanwhile=lambda: None):
    """Queue the writes in order behind a holder, let them go, and return their futures."""
    with ThreadPoolExecutor(len(writes)) as pool, held(ref):
        futures = []
        for write in writes:
            futures.append(pool.submit(write))
            eventually(lambda: queued() == len(futures) + 1)
        meanwhile()
    return futures


def combined(ref, *mutates, **options):
    return together(ref, *(lambda m=m: ref.update(m, combine=True, **options) for m in mutates))


def outcomes(futures):
    return [type(f.exception()).__name__ if f.exception() else f.result().outcome for f in futures]


@pytest.fixture(autouse=True)
def _no_hurry(monkeypatch):
    """Or a busy machine would end a batch early."""
    monkeypatch.setattr(combine, "_EDITING_PER_BATCH", 100)
    monkeypatch.setattr(combine, "_LONGEST_EDIT", 100)


@pytest.fixture
def ref(counter, dict_ref):
    return dict_ref(counter)


def test_every_client_sends_one_patch(client, web, relay):
    ref = client.ref(web)
    holder = ObjectRef.of(web.get(), api_client(relay.kubeconfig))
    futures = together(holder, *[lambda: ref.update(scale_up, combine=True)] * 4)
    assert (outcomes(futures), web.replicas, len(relay.writes)) == (["updated"] * 4, 5, 1)
    objects = [future.result().object for future in futures]
    assert [dig(obj, "spec.replicas") for obj in objects] == [5] * 4
    assert len(set(map(id, objects))) == 4


def test_each_edit_runs_in_its_callers_thread_and_context_in_order(ref, counter):
    mark = contextvars.ContextVar("mark")

    def write(own):
        mark.set(own)
        thread = threading.current_thread()
        return ref.update(
            lambda obj: append(mark.get() * (threading.current_thread() is thread))(obj),
            combine=True,
        )

    together(ref, *(lambda own=own: write(own) for own in ("a", "b", "c", "d")))
    assert counter.get()["data"]["log"] == "abcd"


def test_bad_edit_fails_alone_and_leaves_no_trace(ref, counter):
    def needs_no_trace(obj):
        assert "!" not in obj["data"]["log"]

    mutates = [append("a"), raising, append("b"), rejected, needs_no_trace, append("c")]
    futures = combined(ref, *mutates, attempts=1)
    assert code_of(futures.pop(3).exception()) == 422
    assert outcomes(futures) == ["updated", "LookupError", "updated", "unchanged", "updated"]
    assert counter.get()["data"]["log"] == "abc"


def test_outcomes_where_edits_overwrite_undo_or_are_dropped(ref, counter):

    def set_to(value):
        return lambda obj: put(obj, "data.count", value)

    def dropped(obj):
        return put(obj, "typo", 1)

    version = counter.metadata["resourceVersion"]
    assert outcomes(combined(ref, set_to("1"), set_to("0"))) == ["updated"] * 2
    assert counter.metadata["resourceVersion"] != version
    futures = combined(ref, set_to("1"), set_to("1"), dropped, set_to("0"), append("a"))
    assert outcomes(futures) == ["updated", "unchanged", "unchanged", "updated", "updated"]


@pytest.mark.parametrize(("fault", "attempts"), [("rival", 2), (busy(), 1)])
def test_all_run_again_after_a_conflict_or_a_429(ref, counter, relay, fault, attempts):
    relay.once(
        "PATCH", (lambda: counter.merge({"data": {"log": "r"}})) if fault == "rival" else fault
    )
    futures = combined(ref, *map(append, "abc"))
    assert [future.result().attempts for future in futures] == [attempts] * 3
    assert (counter.get()["data"]["log"], len(relay.writes)) == ("r" * (attempts - 1) + "abc", 2)


def test_each_keeps_its_own_limit_and_uid(ref, counter, relay):
    relay.once("PATCH", counter.touch)
    options = {"a": {}, "b": {"attempts": 1}, "c": {"uid": "another"}, "d": {}}
    futures = together(
        ref, *(lambda m=m: ref.update(append(m), combine=True, **options[m]) for m in options)
    )
    assert outcomes(futures) == ["updated", "RetriesExhausted", "ObjectReplaced", "updated"]
    assert counter.get()["data"]["log"] == "ad"


@pytest.mark.parametrize("fault", ["drop", "503"])
def test_lost_answer_is_unknown_for_all_and_nothing_is_sent_again(ref, counter, relay, fault):
    relay.once("PATCH", fault)
    futures = combined(ref, append("a"), raising, append("b"))
    assert outcomes(futures) == ["OutcomeUnknown", "LookupError", "OutcomeUnknown"]
    assert futures[0].exception() is not futures[2].exception()
    assert (counter.get()["data"]["log"], len(relay.writes)) == ("ab", 1)


def test_only_one_client_headers_and_subresource_combine(thing, relay, tmp_path):
    widget, api = thing(WIDGET).create(), api_client(relay.kubeconfig)
    where = ("example.com", "v1", widget.namespace, "widgets", widget.name)
    ours = ObjectRef(k8s.CustomObjectsApi(api).get_namespaced_custom_object, *where)
    other = ObjectRef.of(widget.get(), api_client(relay.kubeconfig))
    read = (
        DynamicClient(api, cache_file=str(tmp_path / "c"))
        .resources.get(kind="Widget", group="example.com")
        .get
    )
    nobody = ObjectRef(
        read,
        name=widget.name,
        namespace=widget.namespace,
        header_params={"Impersonate-User": "nobody"},
    )
    futures = together(
        ours,
        lambda: ours.update(scale_up, combine=True),
        lambda: nobody.update(scale_up, combine=True),
        lambda: other.update(scale_up, combine=True),
        lambda: ours.update(scale_up, combine=True),
        lambda: ours.update(scale_up),
        lambda: ours.update(scale_up, combine=True),
        lambda: ObjectRef.of(widget.get(), api).add_finalizer("example.com/a", combine=True),
        lambda: ours.set_condition("A", True, combine=True),
        lambda: ours.set_condition("B", True, combine=True),
    )
    assert code_of(futures.pop(1).exception()) == 403
    assert (outcomes(futures), widget.replicas, len(relay.writes)) == (["updated"] * 8, 6, 6)


def test_scopes_add_up_and_seen_gives_way_to_one_read(thing, dict_ref, relay):
    widget = thing(WIDGET).create()
    ref, stale = dict_ref(widget), widget.get()
    widget.merge({"spec": {"replicas": 5}})
    relay.once("PATCH", widget.touch)
    futures = together(
        ref,
        lambda: ref.update(scale_up, combine=True, scope="/spec", seen=stale),
        lambda: ref.add_finalizer("example.com/a", combine=True, scope="/metadata/finalizers"),
        lambda: ref.update(scale_up, combine=True, scope="/status"),
    )
    assert outcomes(futures) == ["updated", "updated", "BadEdit"]
    assert (widget.replicas, len(relay.writes)) == (6, 1)


def test_edit_after_the_last_finalizer_finds_the_object_gone(ref, counter):
    counter.merge({"metadata": {"finalizers": ["example.com/a"]}})
    counter.delete()
    first, second = together(
        ref,
        lambda: ref.remove_finalizer("example.com/a", combine=True),
        lambda: ref.update(append("a"), combine=True),
    )
    assert (first.result().outcome, code_of(second.exception())) == ("updated", 404)


def test_caller_that_times_out_before_the_send_is_left_out(ref, counter, monkeypatch):
    now = [1000]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])

    def slow(obj):
        now[0] = 1010
        append("c")(obj)

    futures = together(
        ref,
        lambda: ref.update(append("a"), combine=True),
        lambda: ref.update(append("b"), combine=True, timeout=5),
        lambda: ref.update(slow, combine=True),
    )
    assert outcomes(futures) == ["updated", "RetriesExhausted", "updated"]
    assert counter.get()["data"]["log"] == "ac"


def test_edit_that_waits_for_an_earlier_caller_does_not_hold_the_batch(ref, counter, monkeypatch):
    monkeypatch.setattr(combine, "_LONGEST_EDIT", 0.05)
    returned = threading.Event()
    futures = together(
        ref,
        lambda: (ref.update(append("a"), combine=True), returned.set())[0],
        lambda: ref.update(lambda obj: returned.wait() and append("b")(obj), combine=True),
        lambda: ref.update(append("c"), combine=True),
    )
    assert (outcomes(futures), counter.get()["data"]["log"]) == (["updated"] * 3, "abc")


@pytest.mark.parametrize(("rival", "runs", "log"), [(None, 1, "ab"), ("r", 2, "arb")])
def test_slow_edit_runs_again_only_if_the_object_is_not_as_it_saw_it(
    ref, counter, monkeypatch, rival, runs, log
):
    now, returned, seen = [1000], threading.Event(), []
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr(combine, "_LONGEST_EDIT", 1)

    def first():
        ref.update(append("a"), combine=True)
        if rival:
            counter.merge({"data": {"log": f"a{rival}"}})
        returned.set()

    def slow(obj):
        seen.append(obj["data"]["log"])
        now[0] += 2
        returned.wait()
        append("b")(obj)

    _, second = together(ref, first, lambda: ref.update(slow, combine=True))
    assert (second.result().outcome, counter.get()["data"]["log"]) == ("updated", log)
    assert len(seen) == runs


def test_host_that_is_interrupted_while_sending_leaves_the_others_unknown(ref, monkeypatch):
    send = ref._client.adapter.send
    monkeypatch.setattr(ref._client.adapter, "send", lambda r: send(r) if r.is_read else sys.exit())
    assert outcomes(combined(ref, append("a"), append("b"))) == ["SystemExit", "OutcomeUnknown"]


def test_many_threads_lose_nothing(counter, relayed, relay):
    ref = relayed(counter)
    with ThreadPoolExecutor(16) as pool:
        done, _ = wait([pool.submit(ref.update, increment, combine=True) for _ in range(400)])
    assert (set(outcomes(done)), counter.get()["data"]["count"]) == ({"updated"}, "400")
    assert queued() == 0


@asynccontextmanager
async def async_ref(relay, item):
    async with k8s_asyncio.ApiClient(k8s_asyncio.Configuration(host=relay.url)) as api:
        ref = AsyncObjectRef.of(item.get(), api)
        await ref.get()
        yield ref


@pytest.mark.parametrize("cancelled", [0, 1])
def test_cancelling_one_during_the_send_does_not_cut_off_the_others(relay, counter, cancelled):
    async def main():
        loop = asyncio.get_running_loop()

        async def cancel():
            tasks[cancelled].cancel()
            await asyncio.wait([tasks[cancelled]])

        relay.once("PATCH", lambda: asyncio.run_coroutine_threadsafe(cancel(), loop).result())
        async with async_ref(relay, counter) as ref:
            tasks = [
                asyncio.create_task(ref.update(append(m), combine=True)) for m in ("a", "b", "c")
            ]
            return (await tasks[2]).object["data"]["log"]

    assert (asyncio.run(main()), len(relay.writes)) == ("abc", 1)


@pytest.mark.parametrize(
    ("cancelled", "patches"), [(0, ["bc", "bcd"]), (1, ["a", "acd"]), (2, ["ab", "abd"])]
)
def test_batch_that_loses_an_edit_makes_progress(relay, counter, cancelled, patches):
    """The edits before the lost one go out. If it is the sender's, the next batch is smaller."""

    async def main():
        def last(obj):
            tasks[cancelled].cancel()
            append("d")(obj)

        async with async_ref(relay, counter) as ref:
            edits = [*map(append, "abc"), last]
            tasks = [asyncio.create_task(ref.update(edit, combine=True)) for edit in edits]
            await asyncio.wait(tasks)

    asyncio.run(main())
    sent = [json.loads(body)[0]["value"] for _, body in relay.sent]
    assert sent == patches


def test_batch_is_sent_once_its_edits_have_had_their_time(ref, relay, monkeypatch):
    now = [1000]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr(combine, "_EDITING_PER_BATCH", 3)

    def slow(obj):
        now[0] += 1
        append("a")(obj)

    assert outcomes(combined(ref, *[slow] * 7, timeout=1000)) == ["updated"] * 7
    assert [json.loads(body)[0]["value"] for _, body in relay.sent] == ["a" * n for n in (3, 6, 7)]


def test_batch_hands_out_few_copies_of_a_large_object(ref, counter, relay):
    counter.merge({"data": {"padding": "x" * 900_000}})
    assert outcomes(combined(ref, *map(append, "abcdefgh"))) == ["updated"] * 8
    assert (counter.get()["data"]["log"], len(relay.writes)) == ("abcdefgh", 2)


EDITS = st.lists(
    st.sampled_from(["good"] * 3 + ["raising", "rejected", "cancelled", "cancels"]),
    min_size=1,
    max_size=8,
)
FAULTS = st.lists(st.sampled_from([None, None, "rival", "drop", "cut", "busy"]), max_size=4)


def test_object_ends_as_the_successful_edits_in_order(thing, relay):
    """`cancelled` is cancelled in the queue, and `cancels` cancels the edit just before it."""
    names = (f"item-{n}" for n in range(10_000))

    async def run(item, kinds):
        release, tasks = asyncio.Event(), []

        def mutate_of(index, kind):
            def cancels(obj):
                if index:
                    tasks[index - 1].cancel()
                append(str(index))(obj)

            return {"raising": raising, "rejected": rejected, "cancels": cancels}.get(
                kind, append(str(index))
            )

        async with async_ref(relay, item) as ref:
            holder = asyncio.create_task(ref.update(lambda obj: release.wait()))
            for index, kind in enumerate(kinds):
                tasks.append(
                    asyncio.create_task(
                        ref.update(mutate_of(index, kind), combine=True, max_wait=0)
                    )
                )
            await until_queued(len(kinds) + 1)
            for task, kind in zip(tasks, kinds, strict=True):
                if kind == "cancelled":
                    task.cancel()
            release.set()
            await holder
            return await asyncio.gather(*tasks, return_exceptions=True)

    @settings(max_examples=60)
    @given(EDITS, FAULTS)
    def check(kinds, faults):
        item, rivals = thing(CONFIG_MAP, next(names)).create({"data": {"log": ""}}), []

        def rival():
            rivals.append(item.merge({"data": {"log": item.get()["data"]["log"] + "r"}}))

        left = ({"rival": rival, "busy": busy()}.get(fault, fault) for fault in faults)
        relay.choose_fault = lambda method, path: next(left, None) if method == "PATCH" else None
        results = asyncio.run(run(item, kinds))
        log = item.get()["data"]["log"]
        succeeded = {
            str(n) for n, result in enumerate(results) if not isinstance(result, BaseException)
        }
        unknown = {str(n) for n, result in enumerate(results) if isinstance(result, OutcomeUnknown)}
        assert log.replace("r", "") == "".join(sorted(succeeded | (unknown & set(log))))
        assert log.count("r") == len(rivals)
        assert not unknown or {"drop", "cut"} & set(faults)
        for kind, result in zip(kinds, results, strict=True):
            if not isinstance(result, OutcomeUnknown | asyncio.CancelledError):
                assert isinstance(result, Exception) == (kind in ("raising", "rejected"))
                assert not isinstance(result, RetriesExhausted)
        assert queued() == 0

    check()


def test_edit_that_the_server_drops_is_unchanged_in_any_company(thing, dict_ref):
    ref = dict_ref(thing(DEPLOYMENT).create())
    typos = [lambda obj, n=n: first_container(obj).update(typo=n) for n in range(2)]
    assert outcomes(combined(ref, *typos)) == ["unchanged"] * 2
    real = EDITS_OF_A_DEPLOYMENT["image"]
    assert outcomes(combined(ref, *typos, real)) == ["unchanged", "unchanged", "updated"]


def first_container(obj):
    return obj["spec"]["template"]["spec"]["containers"][0]


EDITS_OF_A_DEPLOYMENT = {
    "zero value": lambda obj: obj["spec"].update(paused=False),
    "zero for absent": lambda obj: obj["spec"].update(minReadySeconds=0),
    "respelt": lambda obj: first_container(obj)["resources"]["limits"].update(cpu="1000m"),
    "default": lambda obj: obj["spec"].pop("revisionHistoryLimit"),
    "image": lambda obj: first_container(obj).update(image="new"),
    "one of two alike": lambda obj: first_container(obj)["args"].pop(),
    "add": lambda obj: obj["metadata"].update(finalizers=["example.com/a"]),
    "remove": lambda obj: obj["metadata"].update(finalizers=[]),
}


@pytest.mark.parametrize(
    "names",
    [
        ("zero value", "image"),
        ("zero value", "zero value"),
        ("respelt", "image", "zero for absent", "default", "one of two alike"),
        ("add", "remove"),
        ("add", "remove", "image"),
    ],
)
def test_outcomes_are_those_of_separate_writes(thing, dict_ref, names):
    def prepare(obj):
        obj["spec"]["paused"] = True
        first_container(obj).update(args=["a", "a"], resources={"limits": {"cpu": "1"}})

    apart, as_one = (dict_ref(thing(DEPLOYMENT, name).create()) for name in ("a", "b"))
    apart.update(prepare)
    as_one.update(prepare)
    edits = [EDITS_OF_A_DEPLOYMENT[name] for name in names]
    assert outcomes(combined(as_one, *edits)) == [apart.update(edit).outcome for edit in edits]
    assert as_one.get()["spec"] == apart.get()["spec"]


def test_value_that_only_the_server_can_convert_fails_no_later_edit(thing, api):
    web = thing(DEPLOYMENT).create()
    ref = ObjectRef(k8s.AppsV1Api(api).read_namespaced_deployment, web.name, web.namespace)
    ref.update(lambda obj: put(obj, "metadata.labels", {"order": "0"}))

    def set_cpu(obj):
        resources = obj.spec.template.spec.containers[0].resources
        resources.limits = {"cpu": "1"}
        resources.limits["cpu"] = 2

    def mark(letter):
        return lambda obj: obj.metadata.labels.update(order=obj.metadata.labels["order"] + letter)

    assert outcomes(combined(ref, mark("a"), set_cpu, mark("b"), mark("c"))) == ["updated"] * 4
    assert web.metadata["labels"] == {"order": "0abc"}
    assert first_container(web.get())["resources"] == {"limits": {"cpu": "2"}}


def test_finished_batch_holds_no_object_until_a_collection(ref):
    def alive():
        return sum(type(one) in (Call, combine.Batch) for one in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        before = alive()
        assert outcomes(combined(ref, *map(append, "abc"))) == ["updated"] * 3
        assert alive() <= before
    finally:
        gc.enable()


def test_alarm_after_the_answer_sends_nothing_again(ref, counter, monkeypatch):
    def alarm(method, *args):
        assert method == "GET", "as a signal handler would raise"
        return meaning(method, *args)

    monkeypatch.setattr(private.requester, "meaning", alarm)
    assert outcomes(combined(ref, append("a"), append("b"))) == ["AssertionError", "OutcomeUnknown"]
    assert counter.get()["data"]["log"] == "ab"


def test_no_write_goes_out_under_a_shorter_timeout_than_its_own(ref, relay):
    together(
        ref, *(lambda t=t: ref.update(append("a"), combine=True, timeout=t) for t in (20, 30, 25))
    )
    assert len(relay.writes) == 2
