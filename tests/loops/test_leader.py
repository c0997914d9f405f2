"""LeaderElector on the real server. The assertions are about order, not about speed."""

import asyncio
import sys
import threading
import time
from contextlib import ExitStack

import pytest
from kubernetes.client import CoordinationV1Api

from kconflict import LeaderElector
from tests.support.helpers import api_client, eventually
from tests.support.objects import LEASE
from tests.support.process import Process

TIMINGS = {"lease_duration": 4, "renew_deadline": 3, "retry_period": 0.2}
OUTAGES = ["refuse", "cut", "drop", "freeze", "hang", "503"]


@pytest.fixture
def lease(thing):
    return thing(LEASE)


@pytest.fixture
def terms():
    """Each callback, in the order of the calls."""
    return []


@pytest.fixture
def campaign(plane, lease, terms):
    with ExitStack() as stack:

        def campaign(identity, kubeconfig=plane.kubeconfig, **options):
            callbacks = {
                "on_started": lambda: terms.append(f"{identity} started"),
                "on_stopped": lambda: terms.append(f"{identity} stopped"),
            }
            api = CoordinationV1Api(api_client(kubeconfig))
            options = TIMINGS | callbacks | options
            return stack.enter_context(
                LeaderElector(api, lease.name, lease.namespace, identity, **options)
            )

        yield campaign


def leave(elector):
    elector.__exit__(None, None, None)


def holder(lease):
    return lease.get()["spec"].get("holderIdentity") if lease.exists() else None


def renewals(lease, count):
    """Wait until the lease was renewed that many more times."""
    seen = set()
    eventually(lambda: seen.add(lease.get()["spec"]["renewTime"]) or len(seen) > count)


def test_acquires_announces_and_hands_over_on_leaving(campaign, lease, terms, rest, logged):
    first = campaign("a", lease_duration=600)
    assert first.wait_until_leader(60)
    second = campaign("b")
    renewals(lease, 3)
    assert not second.wait_until_leader(0)
    [event] = eventually(lambda: rest.get(f"/api/v1/namespaces/{lease.namespace}/events")["items"])
    assert (event["reason"], event["message"]) == ("LeaderElection", "a became leader")
    assert event["involvedObject"]["uid"] == lease.metadata["uid"]

    leave(first)
    assert not first.wait_until_leader()
    assert second.wait_until_leader(60)  # Long before 600 s, so the lease was released.
    eventually(lambda: terms == ["a started", "a stopped", "b started"])
    assert lease.get()["spec"]["leaseTransitions"] == 1
    assert not logged("ERROR")


@pytest.mark.parametrize("fault", OUTAGES)
def test_short_outage_changes_nothing(relay, campaign, lease, terms, logged, fault):
    leader = campaign("a", relay.kubeconfig, lease_duration=5, renew_deadline=4)
    assert leader.wait_until_leader(60)
    campaign("b")
    relay.begin_outage(fault)
    time.sleep(1.5)
    relay.end_outage()
    renewals(lease, 3)
    assert logged("DEBUG")
    assert (leader.is_leader, terms, logged("ERROR"), logged("WARNING")) == (
        True,
        ["a started"],
        [],
        [],
    )


@pytest.mark.parametrize("fault", ["refuse", "cut", "freeze"])
def test_long_outage_never_has_two_leaders_and_needs_no_restart(
    relay, campaign, terms, logged, fault
):
    first = campaign("a", relay.kubeconfig)
    assert first.wait_until_leader(60)
    second = campaign("b")
    relay.begin_outage(fault)
    assert second.wait_until_leader(60)
    assert not first.is_leader
    relay.end_outage()
    leave(second)
    assert first.wait_until_leader(60)
    eventually(lambda: len(terms) == 5)
    assert terms == ["a started", "a stopped", "b started", "b stopped", "a started"]
    [error] = logged("ERROR")
    assert error.startswith("Lost leadership")


def test_steps_down_while_a_request_ignores_its_timeout(campaign, terms, monkeypatch):
    leader, release = campaign("a", renew_deadline=1), threading.Event()
    assert leader.wait_until_leader(60)
    monkeypatch.setattr(leader._lease, "claim", lambda budget: release.wait() and None)
    eventually(lambda: "a stopped" in terms)
    assert not leader.is_leader
    release.set()


def test_lost_race_is_debug(relay, campaign, lease, logged):
    rivals = {"holderIdentity": "rival", "leaseDurationSeconds": 600}
    relay.once("POST", lambda: lease.create({"spec": rivals}))
    elector = campaign("a", relay.kubeconfig)
    eventually(lambda: len(relay.requests) > 3)
    assert (elector.is_leader, holder(lease), logged("ERROR")) == (False, "rival", [])
    assert "Lost a race" in logged("DEBUG")[0]


def test_conflict_keeps_the_lease_but_a_new_holder_ends_it_at_once(campaign, lease, terms, logged):
    leader = campaign("a", lease_duration=601, renew_deadline=600)
    assert leader.wait_until_leader(60)
    lease.touch()
    renewals(lease, 2)
    assert terms == ["a started"]
    assert "rival" in lease.metadata["labels"]
    lease.merge({"spec": {"holderIdentity": "usurper"}})
    eventually(lambda: logged("ERROR"))
    assert not leader.is_leader
    leave(leader)
    assert holder(lease) == "usurper"


@pytest.mark.parametrize(("year", "duration", "taken"), [(2000, 600, False), (2999, 1, True)])
def test_the_holders_clock_is_not_believed(relay, campaign, lease, year, duration, taken):
    renewed = f"{year}-01-01T00:00:00.000000Z"
    lease.create(
        {"spec": {"holderIdentity": "b", "leaseDurationSeconds": duration, "renewTime": renewed}}
    )
    elector = campaign("a", relay.kubeconfig)
    eventually(lambda: len(relay.requests) > 10)
    assert elector.is_leader == taken


def test_deleting_a_live_lease_does_not_make_two_leaders(relay, campaign, lease):
    lease.create({"spec": {"holderIdentity": "b", "leaseDurationSeconds": 600}})
    campaign("a", relay.kubeconfig)
    eventually(lambda: len(relay.requests) > 1)
    lease.delete()
    relay.requests.clear()
    eventually(lambda: len(relay.requests) > 3)
    assert not relay.writes


def test_403_is_one_error(campaign, plane, logged):
    campaign("a", plane.kubeconfig_nobody)
    eventually(lambda: len(logged("DEBUG")) > 3)
    [error] = logged("ERROR")
    assert "403" in error


def test_blocking_or_failing_callback_does_not_stop_renewal(campaign, lease, logged):
    release = threading.Event()
    leader = campaign("a", on_started=release.wait, on_stopped=sys.exit)
    assert leader.wait_until_leader(60)
    renewals(lease, 3)
    leave(leader)
    release.set()
    assert not holder(lease)
    assert "callback=on_stopped" in logged("ERROR")[0]


def test_term_that_ends_behind_a_slow_on_stopped_never_starts(campaign, lease, terms):
    release = threading.Event()
    leader = campaign("a", on_stopped=release.wait)
    for _ in "ab":
        assert leader.wait_until_leader(60)
        lease.merge({"spec": {"holderIdentity": "rival", "leaseDurationSeconds": 600}})
        eventually(lambda: not leader.is_leader)
        lease.merge({"spec": {"holderIdentity": ""}})
    assert leader.wait_until_leader(60)
    release.set()
    eventually(lambda: len(terms) > 1)
    leave(leader)
    assert terms == ["a started"] * 2


@pytest.mark.parametrize("callback", ["on_started", "on_stopped"])
def test_lease_is_held_until_the_callbacks_return(campaign, lease, callback):
    seen = []
    leader = campaign("a", **{callback: lambda: time.sleep(0.5) or seen.append(holder(lease))})
    assert leader.wait_until_leader(60)
    leave(leader)
    assert seen == ["a"]


def test_against_client_go(campaign, lease, plane, program):
    def scheduler():
        return Process(
            program("kube-scheduler"),
            f"--kubeconfig={plane.kubeconfig}",
            "--secure-port=0",
            f"--leader-elect-resource-name={lease.name}",
            f"--leader-elect-resource-namespace={lease.namespace}",
            "--leader-elect-lease-duration=4s",
            "--leader-elect-renew-deadline=3s",
            "--leader-elect-retry-period=200ms",
        )

    ours = campaign("a")
    assert ours.wait_until_leader(60)
    with scheduler() as go:
        eventually(lambda: "attempting to acquire" in " ".join(go.lines).lower())
        renewals(lease, 30)  # One and a half lease durations.
        assert (holder(lease), lease.get()["spec"]["leaseTransitions"]) == ("a", 0)
        leave(ours)
        theirs = eventually(lambda: holder(lease))

        ours = campaign("b")
        renewals(lease, 30)
        assert (holder(lease), ours.is_leader) == (theirs, False)
        go.terminate()
        assert ours.wait_until_leader(60)
    assert lease.get()["spec"]["leaseTransitions"] == 2


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"lease_duration": 10}, ValueError),
        ({"renew_deadline": 2.4}, ValueError),
        ({"retry_period": 0}, ValueError),
        ({"lease_duration": float("inf")}, ValueError),
        ({"identity": ""}, ValueError),
        ({"on_started": asyncio.sleep}, TypeError),
        ({"coordination_api": object()}, TypeError),
    ],
)
def test_bad_option_is_named(fake, options, error):
    good = {"coordination_api": CoordinationV1Api(fake.api_client()), "name": "a", "namespace": "b"}
    with pytest.raises(error, match=next(iter(options))):
        LeaderElector(**good | options)


def test_runs_on_the_fake_once_and_only_inside_its_block(fake):
    elector = LeaderElector(CoordinationV1Api(fake.api_client()), "a", "default")
    with pytest.raises(RuntimeError, match="with LeaderElector"):
        elector.wait_until_leader()
    with elector:
        assert elector.wait_until_leader(60)
    with pytest.raises(RuntimeError, match="runs once"):
        elector.__enter__()
