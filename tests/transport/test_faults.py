"""Lost answers and a frozen server, over every client."""

import random
import traceback

import pytest

from kconflict import OutcomeUnknown, is_conflict
from tests.support.clients import code_of, put, scale_up
from tests.support.objects import SECRET, WIDGET

PASSWORD = "aHVudGVyMi1odW50ZXIy"


@pytest.mark.parametrize("fault", ["drop", "hang", "503"])
def test_spoilt_answer_leaves_the_write_applied_once(client, web, relay, fault):
    ref = client.ref(web)
    relay.once("PATCH", fault)
    with pytest.raises(OutcomeUnknown, match=web.name) as raised:
        ref.update(scale_up, timeout=1)
    assert web.replicas == 2
    assert len(relay.writes) == 1
    assert raised.value.__cause__ is not None
    assert not is_conflict(raised.value)


def test_lost_answer_to_a_create_is_not_followed_by_an_update(client, thing, relay):
    item = thing(client.kind)
    ref = client.ref(item)
    relay.once("POST", "drop")
    with pytest.raises(OutcomeUnknown):
        ref.create_or_update(scale_up, initial=item.kind.manifest(item.name))
    assert item.replicas == 2


def test_frozen_server_gets_one_timeout_not_one_per_transport_retry(client, web, relay):
    """The call returns at all, and has sent one request: no clock is needed to see the bound."""
    ref = client.ref(web)
    relay.requests.clear()
    relay.begin_outage("freeze")
    with pytest.raises(check=lambda error: "timeout" in repr(error).lower()) as raised:
        ref.update(scale_up, timeout=0.5)
    assert not isinstance(raised.value, OutcomeUnknown)
    assert len(relay.requests) == 1


def test_422_does_not_echo_the_secret(client, thing):
    if client.is_custom:
        pytest.skip("This client does not reach Secrets.")
    secret = thing(SECRET).create({"data": {"password": PASSWORD}})
    with pytest.raises(check=lambda error: code_of(error) == 422) as raised:
        client.ref(secret).update(lambda obj: put(obj, "data.token", "not base64!"))
    error = raised.value
    response = getattr(error, "response", None)
    shown = [*traceback.format_exception(error), repr(vars(error)), getattr(response, "text", "")]
    assert PASSWORD not in "".join(shown)
    assert "illegal base64 data" in str(error)
    assert error.__context__ is None


def test_lost_answer_to_a_delete_is_not_resent(client, web, relay):
    ref = client.ref(web)
    relay.once("DELETE", "drop")
    with pytest.raises(OutcomeUnknown):
        ref.delete()
    assert (web.exists(), len(relay.writes)) == (False, 1)


def bump_status(obj):
    obj.setdefault("status", {})["ours"] = obj.get("status", {}).get("ours", 0) + 1


@pytest.mark.parametrize(
    ("write", "path", "field", "is_gentle"),
    [
        (lambda ref: ref.update(scale_up), "/status", ("status", "theirs"), True),
        (lambda ref: ref.create_or_update(scale_up, initial={}), "/status", ("status", "a"), True),
        (lambda ref: ref.delete(), "/status", ("status", "theirs"), True),
        (lambda ref: ref.update_status(bump_status), "/status", ("status", "theirs"), True),
        (lambda ref: ref.update_status(bump_status), "/status", ("status", "ours"), False),
        (lambda ref: ref.update(scale_up), "", ("spec", "replicas"), False),
    ],
)
def test_wait_grows_gently_beside_a_status_writer_and_steeply_beside_a_writer_like_us(
    thing, rest, dict_ref, relay, clock, monkeypatch, write, path, field, is_gentle
):
    widget, values = thing(WIDGET).create(), [14, 13, 12, 11, 10]
    rest.merge(f"{widget.path}/status", {"status": {"ours": 0}})

    def rival():
        rest.merge(widget.path + path, {field[0]: {field[1]: values.pop()}})

    relay.choose_fault = lambda method, _: rival if values and method != "GET" else None
    monkeypatch.setattr(random, "uniform", max)
    assert write(dict_ref(widget)).attempts == 6
    gentle = [0.005 * 2 ** (n / 10) for n in range(5)]
    assert clock.sleeps == pytest.approx(gentle if is_gentle else [0.005, 0.04, 0.32, 1, 1])
