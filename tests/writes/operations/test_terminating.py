"""An object that is being deleted does not count as existing."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from kconflict import RetriesExhausted
from tests.support.helpers import eventually
from tests.support.objects import CONFIG_MAP, POD
from tests.writes.turns import held

HOLD = "example.com/hold"
CREATES = {
    "create_or_update": lambda ref, body, **kw: ref.create_or_update(
        lambda obj: None, initial=body, **kw
    ),
    "create_if_absent": lambda ref, body, **kw: ref.create_if_absent(body, **kw),
    "apply": lambda ref, body, **kw: ref.apply(body, field_manager="a", **kw),
}
creates = pytest.mark.parametrize("create", CREATES.values(), ids=CREATES)


@creates
def test_waits_without_the_turn_and_then_creates(client, thing, relay, create):
    item = thing(client.kind).create(finalizers=[HOLD])
    old_uid, ref = item.delete()["metadata"]["uid"], client.ref(item)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(create, ref, item.kind.manifest(item.name), max_wait=0.02)
        eventually(lambda: relay.requests.count(("GET", item.path)) > 1)
        assert not relay.writes
        assert ref.remove_finalizer(HOLD).outcome == "updated"
        assert waiting.result().outcome == "created"
    assert item.metadata["uid"] != old_uid


@creates
def test_giving_up_says_what_holds_it(thing, dict_ref, create, logged):
    pod = thing(POD)
    manifest = POD.manifest(pod.name, finalizers=[HOLD])
    manifest["spec"]["nodeName"] = "node"
    pod.create(manifest).delete()
    with pytest.raises(RetriesExhausted, match=f"being deleted.*{HOLD}.*grace period of 30 s"):
        create(dict_ref(pod), manifest, timeout=0.1)
    assert not logged("DEBUG")  # It is no conflict.


@creates
def test_deletion_that_begins_after_the_read_is_seen(thing, dict_ref, relay, create):
    item = thing(CONFIG_MAP)
    relay.once("POST", lambda: item.create(finalizers=[HOLD]).delete())
    relay.once("PATCH", lambda: item.create(finalizers=[HOLD]).delete())
    with pytest.raises(RetriesExhausted, match="being deleted"):
        create(dict_ref(item), CONFIG_MAP.manifest(item.name), attempts=2)


@creates
def test_with_its_uid_it_is_the_object_that_was_meant(thing, dict_ref, create):
    item = thing(CONFIG_MAP).create(finalizers=[HOLD])
    uid = item.delete()["metadata"]["uid"]
    result = create(dict_ref(item), CONFIG_MAP.manifest(item.name), uid=uid)
    assert result.object["metadata"]["uid"] == uid


def test_waiter_that_runs_out_of_time_in_the_queue_says_so_too(counter, relayed, monkeypatch):
    counter.merge({"metadata": {"finalizers": [HOLD]}})
    counter.delete()
    ref = relayed(counter)
    with ExitStack() as stack:
        # Another writer takes the turn during the first wait.
        monkeypatch.setattr(time, "sleep", lambda seconds: stack.enter_context(held(ref)))
        with pytest.raises(RetriesExhausted, match=f"being deleted.*{HOLD}"):
            ref.create_if_absent({}, timeout=1)
