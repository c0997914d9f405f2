"""The table, once; and then every client against each of its rows."""

import pytest
from kubernetes.client import ApiException

from kconflict import OutcomeUnknown, RetriesExhausted
from kconflict.testing import fast_retries
from tests.support.clients import after, dig, put, raises_http, scale_up
from tests.support.errors import STATUSES
from tests.support.objects import WIDGET
from tests.support.private import Address, Meaning, meaning
from tests.support.relay import Canned, busy
from tests.support.webhook import webhook

DEMO = Address("", "", "v1", "configmaps", "default", "demo")
DENIED = {"message": 'admission webhook "a" denied the request: the object has been modified'}
DOWN = {"message": 'Internal error occurred: failed calling webhook "a": connection refused'}
STOPPING = "apiserver is shutting down"


def captured(name):
    return STATUSES[name]["http_status"], STATUSES[name]["body"]


@pytest.mark.parametrize(
    ("method", "answer", "expected"),
    [
        ("GET", (200, {"metadata": {}}), "DONE"),
        ("POST", (201, {"metadata": {}}), "DONE"),
        ("GET", (200, {}), "REFUSED"),
        ("PATCH", (200, {}), "UNKNOWN"),
        ("GET", (302, {}), "REFUSED"),
        *(("DELETE", (code, {}), "UNKNOWN") for code in (301, 302, 303, 307, 308)),
        ("GET", captured("not_found"), "ABSENT"),
        ("PATCH", captured("not_found"), "ABSENT"),
        ("POST", captured("not_found"), "REFUSED"),
        ("GET", (404, {}), "REFUSED"),
        ("PATCH", captured("forbidden"), "REFUSED"),
        ("PUT", captured("stale_put_core"), "READ_AGAIN"),
        ("PUT", captured("put_after_recreate"), "READ_AGAIN"),
        ("POST", captured("already_exists"), "READ_AGAIN"),
        ("PATCH", captured("ssa_field_manager"), "REFUSED"),
        ("PATCH", (422, {"details": {}}), "READ_AND_COMPARE"),
        ("PATCH", (422, {"details": {"causes": [{"field": "spec"}]}}), "REFUSED"),
        *(("PATCH", (code, DENIED), "READ_AND_COMPARE") for code in (400, 403, 409, 429, 500)),
        *(("POST", (code, DENIED), "REFUSED") for code in (400, 403, 409, 429, 500)),
        *((method, (429, {}), "WAIT") for method in ("GET", "POST", "PATCH", "DELETE")),
        ("PATCH", (500, DOWN), "REFUSED"),
        ("PATCH", (500, {"message": "etcdserver: request timed out"}), "UNKNOWN"),
        *(("PATCH", (code, DOWN), "UNKNOWN") for code in (502, 503, 504)),
        ("GET", (503, {}), "REFUSED"),
        *((method, (503, {"message": STOPPING}), "WAIT") for method in ("GET", "POST", "PATCH")),
        ("PATCH", (503, {"message": f"upstream: {STOPPING}"}), "UNKNOWN"),
    ],
)
def test_table(method, answer, expected):
    code, body = answer
    named = (
        {**body, "details": {**body.get("details", {}), "name": "demo"}} if "kind" in body else body
    )
    assert meaning(method, code, named, DEMO) is Meaning[expected]


@pytest.mark.parametrize(
    "answer", [busy(), Canned(503, (("Retry-After", "0"),), STOPPING)], ids=["busy", "stopping"]
)
def test_busy_server_is_waited_out_for_reads_and_writes(client, web, relay, answer):
    ref = client.ref(web)
    ref.get()
    for method in ("GET", "GET", "PATCH", "DELETE", "POST"):
        relay.once(method, answer)
    result = ref.update(scale_up)
    assert (result.outcome, result.attempts, web.replicas) == ("updated", 1, 2)
    assert ref.delete().outcome == "deleted"
    assert ref.create_if_absent(web.kind.manifest(web.name)).outcome == "created"
    assert len(relay.writes) == 6


@pytest.mark.parametrize("method", ["GET", "PATCH"])
def test_wait_that_does_not_fit_in_the_timeout_is_the_clients_error(client, web, relay, method):
    ref = client.ref(web)
    relay.once(method, busy(600))
    with raises_http(429, client):
        ref.update(scale_up)
    assert web.replicas == 1


@pytest.mark.parametrize(
    ("options", "sleeps"), [({"timeout": 10}, [3] * 3), ({"timeout": None, "attempts": 2}, [3])]
)
def test_each_wait_is_what_the_server_asks_for(relayed, counter, relay, clock, options, sleeps):
    relay.begin_outage(busy(3))
    with pytest.raises(Exception, match="429"):
        relayed(counter).update(print, **options)
    assert clock.sleeps == sleeps
    with fast_retries(), pytest.raises(Exception, match="429"):
        relayed(counter).get()
    assert clock.sleeps == [*sleeps, 0, 0]


def test_redirected_write_is_not_followed(client, web, relay):
    ref = client.ref(web)
    for code in (301, 302, 307):
        for method, write in (("PATCH", lambda: ref.update(scale_up)), ("DELETE", ref.delete)):
            relay.once(method, Canned(code, (("Location", web.path),)))
            with pytest.raises(OutcomeUnknown, match=f"HTTP {code}"):
                write()
            assert relay.requests[-1][0] == method
    assert (len(relay.writes), web.replicas) == (6, 1)


@pytest.mark.parametrize("size", [1_700_000, 2_500_000])
def test_object_that_is_too_large_is_the_clients_error(thing, dict_ref, size):
    spec, widget = {"free": {"text": "x" * size}}, thing(WIDGET)
    with pytest.raises(ApiException, match="large"):
        dict_ref(widget).create_if_absent({"spec": spec})
    with pytest.raises(ApiException, match="large"):
        dict_ref(widget.create()).update(lambda obj: obj["spec"].update(spec))
    assert "free" not in widget.get()["spec"]


def test_webhook_that_is_down_is_the_clients_error(client, web, plane, rest):
    with webhook(plane, rest, web.namespace), raises_http(500, client):
        client.ref(web).update(scale_up)


def test_denial_is_retried_only_if_the_patch_was_stale(client, web, plane, rest, relay):
    def denial(item):
        return {"code": 403} if item["spec"]["replicas"] > 1 and "stale" in str(item) else None

    def rival():
        web.merge({"metadata": {"labels": {"stale": "yes"}}})

    def mutate(obj):
        if "stale" not in (dig(obj, "metadata.labels") or ()):
            scale_up(obj)

    with webhook(plane, rest, web.namespace, denial):
        result = client.ref(web).update(after(rival, mutate))
        assert (result.outcome, result.attempts) == ("unchanged", 2)
        with raises_http(403, client):
            client.ref(web).update(scale_up)
    assert len(relay.writes) == 2


def test_denial_that_our_index_on_a_rivals_list_caused(thing, plane, rest, dict_ref):
    items = [{"name": "ours"}]
    widget = thing(WIDGET).create({"spec": {"free": {"items": items}}})

    def denial(item):
        marked = [one["name"] for one in item["spec"]["free"]["items"] if one.get("mark")]
        return {"code": 400} if "theirs" in marked else None

    def mark_ours(obj):
        next(one for one in obj["spec"]["free"]["items"] if one["name"] == "ours")["mark"] = True

    with webhook(plane, rest, widget.namespace, denial):

        def insert():
            return widget.merge({"spec": {"free": {"items": [{"name": "theirs"}, *items]}}})

        assert dict_ref(widget).update(after(insert, mark_ours)).attempts == 2
    assert widget.get()["spec"]["free"]["items"] == [
        {"name": "theirs"},
        {"name": "ours", "mark": True},
    ]


def test_real_denial_on_a_busy_object_is_not_retried_until_the_timeout(
    thing, plane, rest, dict_ref
):
    widget = thing(WIDGET).create()

    def too_many(item):
        return {"code": 403} if item["spec"]["replicas"] > 1 else None

    with (
        webhook(plane, rest, widget.namespace, too_many),
        pytest.raises(Exception, match="denied") as raised,
    ):
        dict_ref(widget).update(
            after(widget.touch, lambda obj: put(obj, "spec.replicas", 2), 99), max_wait=0
        )
    assert not isinstance(raised.value, RetriesExhausted)
