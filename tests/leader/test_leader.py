"""Both electors on the real server. The assertions are about order, not about speed."""

import asyncio
import sys
import threading
import time
from contextlib import suppress

import lightkube
import pytest
from kubernetes import stream
from kubernetes.client import CoordinationV1Api, CoreV1Api

from kconflict import AsyncLeaderElector, LeaderElector
from tests.leader.leases import holder, renewals, usurp, vacate
from tests.support.clients import NAMES
from tests.support.helpers import eventually
from tests.support.mishaps import blocked_log, busy_server, failing_threads
from tests.support.private import Lease
from tests.support.process import Process

OUTAGES = ["refuse", "cut", "drop", "freeze", "hang", "503"]
EXPIRING = {"lease_duration": 3, "renew_deadline": 2.5}

every_client = pytest.mark.parametrize(
    "client_name",
    [name for name in NAMES if "typed" in name] + ["lightkube:sync", "lightkube:async"],
)
threads_only = pytest.mark.parametrize("client_name", ["kubernetes:typed"])


@every_client
def test_acquires_announces_and_hands_over_on_leaving(campaign, lease, terms, rest, logged):
    first = campaign("a")
    assert first.wait_until_leader()
    second = campaign("b")
    renewals(lease, 3)
    assert not second.wait_until_leader(0)
    [event] = eventually(lambda: rest.get(f"/api/v1/namespaces/{lease.namespace}/events")["items"])
    assert (event["reason"], event["message"]) == ("LeaderElection", "a became leader")
    assert event["involvedObject"]["uid"] == lease.metadata["uid"]

    first.leave()
    assert not first.wait_until_leader(None)
    assert second.wait_until_leader()  # Long before 600 s, so the lease was released.
    eventually(lambda: terms == ["a started", "a stopped", "b started"])
    assert lease.get()["spec"]["leaseTransitions"] == 1
    assert not logged("ERROR")


@pytest.mark.parametrize("fault", OUTAGES)
def test_short_outage_changes_nothing(relay, campaign, lease, terms, logged, fault):
    hangs = fault in ("freeze", "hang")  # Such a request takes half of the deadline.
    leader = campaign("a", relay.kubeconfig, **({"renew_deadline": 4} if hangs else {}))
    assert leader.wait_until_leader()
    campaign("b")
    if hangs:
        relay.once("PUT", fault)
    else:
        relay.begin_outage(fault)
    failures = 1 if hangs else 10
    eventually(lambda: sum("request failed" in line for line in logged("DEBUG")) >= failures)
    relay.end_outage()
    renewals(lease, 3)
    assert (leader.is_leader, terms) == (True, ["a started"])
    assert logged("ERROR") + logged("WARNING") == []


@pytest.mark.parametrize("fault", ["refuse", "cut", "freeze"])
def test_long_outage_never_has_two_leaders_and_needs_no_restart(
    relay, campaign, terms, logged, fault
):
    first = campaign("a", relay.kubeconfig, lease_duration=3, renew_deadline=2)
    assert first.wait_until_leader()
    second = campaign("b")
    relay.begin_outage(fault)
    assert second.wait_until_leader()
    assert not first.is_leader
    relay.end_outage()
    eventually(lambda: "b started" in terms)
    second.leave()
    assert first.wait_until_leader()
    eventually(lambda: len(terms) == 5)
    assert terms == ["a started", "a stopped", "b started", "b stopped", "a started"]
    [error] = logged("ERROR")
    assert error.startswith("Lost leadership")


def test_steps_down_and_leaves_while_a_request_ignores_its_timeout(
    campaign, terms, logged, monkeypatch
):
    leader, release = campaign("a", renew_deadline=0.7), threading.Event()
    eventually(lambda: terms)

    async def claim(self, budget):
        await asyncio.to_thread(release.wait) if leader.client.is_async else release.wait()

    monkeypatch.setattr(Lease, "claim", claim)
    eventually(lambda: terms[-1] == "a stopped" and not leader.is_leader)
    leader.leave()
    release.set()
    assert "the request did not return" in logged("ERROR")[-1]
    assert logged("WARNING")[-1].startswith("Could not release")


def test_lost_race_is_debug(relay, campaign, lease, logged):
    rivals = {"holderIdentity": "rival", "leaseDurationSeconds": 600}
    relay.once("POST", lambda: lease.create({"spec": rivals}))
    elector = campaign("a", relay.kubeconfig)
    eventually(lambda: len(relay.requests) > 3 and logged("DEBUG"))
    assert (elector.is_leader, holder(lease), logged("ERROR")) == (False, "rival", [])
    assert "Lost a race" in logged("DEBUG")[0]


@every_client
def test_conflict_keeps_the_lease_but_a_new_holder_ends_it_at_once(campaign, lease, terms, logged):
    leader = campaign("a")
    assert leader.wait_until_leader()
    lease.touch()
    renewals(lease, 2)
    assert terms == ["a started"]
    assert "rival" in lease.metadata["labels"]
    usurp(lease)
    [error] = eventually(lambda: logged("ERROR"))
    assert error.endswith("reason=rival holds the lease")
    assert not leader.is_leader
    leader.leave()
    assert holder(lease) == "rival"


def test_leader_makes_a_deleted_lease_again(campaign, lease, terms, logged):
    assert campaign("a").wait_until_leader()
    lease.delete()
    eventually(lambda: holder(lease) == "a")
    renewals(lease, 1)
    assert (terms, logged("ERROR")) == (["a started"], [])


@pytest.mark.parametrize(("year", "duration", "taken"), [(2000, 600, False), (2999, 1, True)])
def test_the_holders_clock_is_not_believed(relay, campaign, lease, year, duration, taken):
    renewed = f"{year}-01-01T00:00:00.000000Z"
    lease.create(
        {"spec": {"holderIdentity": "b", "leaseDurationSeconds": duration, "renewTime": renewed}}
    )
    elector = campaign("a", relay.kubeconfig)
    eventually(lambda: elector.is_leader or (not taken and len(relay.requests) > 10))
    assert elector.is_leader == taken


def test_deleting_a_live_lease_does_not_make_two_leaders(relay, campaign, lease):
    lease.create({"spec": {"holderIdentity": "b", "leaseDurationSeconds": 600}})
    campaign("a", relay.kubeconfig)
    eventually(lambda: len(relay.requests) > 1)
    lease.delete()
    relay.requests.clear()
    eventually(lambda: len(relay.requests) > 3)
    assert not relay.writes


def test_deleted_lease_can_give_two_leaders_until_the_next_renewal(relay, campaign, lease, logged):
    first = campaign("a", relay.kubeconfig)
    assert first.wait_until_leader()
    renewing, may_renew = threading.Event(), threading.Event()

    def hold_the_renewal():
        renewing.set()
        may_renew.wait(60)

    relay.once("PUT", hold_the_renewal)
    assert renewing.wait(60)
    lease.delete()
    newcomer = campaign("b")  # It has never seen the Lease, so it has no expiry to wait for.
    assert (newcomer.wait_until_leader(), first.is_leader) == (True, True)
    may_renew.set()
    [error] = eventually(lambda: logged("ERROR"))
    assert error.endswith("reason=b holds the lease")
    assert (newcomer.is_leader, first.is_leader) == (True, False)


@every_client
def test_403_is_one_error(campaign, plane, logged):
    campaign("a", plane.kubeconfig_nobody)
    eventually(lambda: len(logged("DEBUG")) > 3)
    [error] = logged("ERROR")
    assert "HTTP 403 leases.coordination.k8s.io" in error


@pytest.mark.parametrize("method", ["GET", "PUT"], ids=["standby", "leader"])
def test_waits_as_long_as_a_busy_server_asks(relay, campaign, lease, terms, logged, method):
    with busy_server(method, "0.5") as times:
        campaign("a", relay.kubeconfig)
        eventually(lambda: len(times) > 3)
    assert times[1] - times[0] >= 0.5
    assert (terms, logged("ERROR")) == (["a started"], [])


def test_release_waits_for_a_busy_server(relay, campaign, lease):
    leader = campaign("a", relay.kubeconfig, retry_period=400)
    assert leader.wait_until_leader()
    with busy_server("PUT", "0.5") as times:
        leader.leave()
    assert times[1] - times[0] >= 0.5
    assert holder(lease) == ""


def test_leader_does_not_wait_past_its_deadline(relay, campaign, terms, logged):
    with busy_server("PUT", "600") as times:
        leader = campaign("a", relay.kubeconfig, renew_deadline=3)
        eventually(lambda: len(times) > 3)
    assert times[1] - times[0] >= 0.1  # Nor does it hammer the server.
    assert (leader.is_leader, terms, logged("ERROR")) == (True, ["a started"], [])


@threads_only
def test_survives_a_pod_exec_on_its_client(relay, campaign, lease, terms, logged):
    """`stream` swaps a method of the ApiClient while it runs, and leaves a bound one behind."""
    leader = campaign("a", relay.kubeconfig, renew_deadline=4)
    assert leader.wait_until_leader()
    during = []
    relay.once("GET", lambda: during.append(renewals(lease, 3)))
    pod_exec = CoreV1Api(leader.client.api).connect_get_namespaced_pod_exec
    with suppress(Exception):  # There is no such Pod.
        stream.stream(pod_exec, "web", lease.namespace, command=["true"], stdout=True)
    assert during
    assert not logged("DEBUG")
    relay.once("PUT", "freeze")  # Only a request that has kept its timeout gets over this.
    eventually(lambda: logged("DEBUG"))
    renewals(lease, 3)
    assert (leader.is_leader, terms, logged("ERROR")) == (True, ["a started"], [])


def test_blocking_or_failing_callback_does_not_stop_renewal(campaign, lease, logged):
    release = threading.Event()
    leader = campaign("a", renew_deadline=2, on_started=release.wait, on_stopped=sys.exit)
    assert leader.wait_until_leader()
    renewals(lease, 3)
    leader.leave()
    release.set()
    assert not holder(lease)
    assert "callback=on_stopped" in logged("ERROR")[0]
    assert logged("WARNING")[0].startswith("Releasing the lease while a callback still runs")


def test_the_briefest_term_gets_both_callbacks(campaign, terms):
    for _ in range(5):
        leader = campaign("a")
        while not leader.is_leader:
            time.sleep(0)
        leader.leave()
    assert terms == ["a started", "a stopped"] * 5


def test_term_that_ends_behind_a_slow_on_stopped_never_starts(campaign, lease, terms):
    release = threading.Event()
    leader = campaign("a", on_stopped=release.wait)
    eventually(lambda: terms)
    for _ in range(2):
        assert leader.wait_until_leader()
        usurp(lease)
        eventually(lambda: not leader.is_leader)
        vacate(lease)
    assert leader.wait_until_leader()
    release.set()
    eventually(lambda: len(terms) > 1)
    leader.leave()
    assert terms == ["a started"] * 2


@pytest.mark.parametrize("callback", ["on_started", "on_stopped"])
@pytest.mark.parametrize("end", ["leave", "resign"])
def test_lease_is_renewed_until_the_callbacks_return(campaign, lease, callback, end):
    seen = []

    def slow():
        eventually(lambda: not leader.is_leader)
        renewals(lease, 3)
        seen.append(holder(lease))

    leader = campaign("a", enter=False, **{callback: slow})
    assert leader.enter().wait_until_leader()
    renewals(lease, 1)
    getattr(leader, end)()
    eventually(lambda: holder(lease) == "")
    assert seen == ["a"]


@pytest.mark.parametrize("how", ["raise", "exit", "resign"])
def test_on_started_that_gives_up_lets_the_standby_in(campaign, terms, logged, how):
    def on_started():
        eventually(lambda: standbys)
        {"raise": lambda: 1 / 0, "exit": sys.exit, "resign": leader.resign}[how]()

    standbys, leader = [], campaign("a", enter=False, on_started=on_started)
    assert leader.enter().wait_until_leader()
    standbys.append(campaign("b"))
    eventually(lambda: terms == ["a stopped", "b started"])
    assert not leader.is_leader
    leader.leave()
    if how == "resign":
        assert logged("ERROR") == []
    else:
        [error] = logged("ERROR")
        assert "callback=on_started" in error


def test_campaigns_again_one_lease_duration_after_resigning(campaign, lease, terms, logged):
    leader = campaign("a", enter=False, **EXPIRING)
    leader.resign()
    assert leader.enter().wait_until_leader()
    eventually(lambda: terms)
    resigned = time.monotonic()
    leader.resign()
    assert not leader.is_leader
    eventually(lambda: holder(lease) == "")
    leader.resign()
    assert leader.wait_until_leader()
    assert time.monotonic() - resigned >= EXPIRING["lease_duration"]
    eventually(lambda: terms == ["a started", "a stopped", "a started"])
    assert not logged("ERROR")


def test_standby_that_resigns_still_takes_over(relay, campaign, lease):
    lease.create({"spec": {"holderIdentity": "b", "leaseDurationSeconds": 600}})
    standby = campaign("a", relay.kubeconfig)
    eventually(lambda: relay.requests)
    standby.resign()
    vacate(lease)
    assert standby.wait_until_leader()


def test_losing_the_lease_while_stopping_is_an_error(campaign, lease, logged):
    def on_stopped():
        usurp(lease)
        eventually(lambda: logged("ERROR"))

    leader = campaign("a", on_stopped=on_stopped)
    assert leader.wait_until_leader()
    renewals(lease, 1)
    leader.leave()
    [error] = logged("ERROR")
    assert (error.startswith("Lost leadership"), holder(lease)) == (True, "rival")


def test_blocked_log_delays_nothing_and_loses_nothing(campaign, lease, terms, logged):
    with blocked_log():
        leader = campaign("a")
        assert leader.wait_until_leader()
        renewals(lease, 3)
        usurp(lease)
        eventually(lambda: terms == ["a started", "a stopped"])
        vacate(lease)
        eventually(lambda: len(terms) == 3)
        leaving = threading.Thread(target=leader.leave)
        leaving.start()
        eventually(lambda: holder(lease) == "")
        assert (len(terms), logged("INFO")) == (4, [])
    leaving.join()
    assert (len(logged("INFO")), len(logged("ERROR"))) == (2, 1)


def test_block_ends_though_the_log_stays_blocked(campaign, lease, logged):
    with blocked_log():
        leader = campaign("a", renew_deadline=1)
        assert leader.wait_until_leader()
        leader.leave()
    eventually(lambda: logged("INFO"))


@threads_only
@pytest.mark.parametrize("number", [3, 4, 5], ids=["term", "on_started or Event", "the other"])
def test_term_without_a_thread_is_given_up(campaign, lease, terms, logged, number):
    with failing_threads(lambda n: n == number):
        leader = campaign("a", lease_duration=1.5, renew_deadline=1.4)
        eventually(lambda: holder(lease) == "")
        assert not leader.is_leader
        assert leader.wait_until_leader()
        eventually(lambda: len(terms) % 2)
    assert terms in (["a started"], ["a started", "a stopped", "a started"])
    [error] = logged("ERROR")
    assert error.startswith("Could not start a thread")
    assert error.endswith("can't start new thread")


@threads_only
def test_running_out_of_threads_is_said_and_stops_no_step_down(campaign, lease, terms, logged):
    leader = campaign("a")
    eventually(lambda: terms)
    with failing_threads(lambda n: True):
        usurp(lease)
        eventually(lambda: terms == ["a started", "a stopped"])
        vacate(lease)
        eventually(lambda: "Could not start a thread" in "".join(logged("ERROR")))
        assert not leader.is_leader
        leader.leave()
    assert (holder(lease), len(terms)) == ("", 2)


@threads_only
def test_entering_without_a_thread_raises_and_can_be_repeated(campaign):
    leader = campaign("a", enter=False)
    with failing_threads(lambda n: True), pytest.raises(RuntimeError, match="new thread"):
        leader.enter()
    assert leader.enter().wait_until_leader()


@pytest.mark.parametrize("ever", [False, True], ids=["once", "for good"])
def test_log_without_a_thread_loses_nothing(campaign, logged, ever):
    with failing_threads(lambda n: ever or n == 1, name="kconflict-log"):
        leader = campaign("a")
        assert leader.wait_until_leader()
        leader.leave()
    assert [len(logged(level)) for level in ("INFO", "ERROR")] == [1, 1]


def test_against_client_go(campaign, lease, plane, program):
    def outlasts_the_lease():
        end = time.monotonic() + 1.5 * EXPIRING["lease_duration"]
        while time.monotonic() < end:
            renewals(lease, 1)

    ours = campaign("a", **EXPIRING)
    assert ours.wait_until_leader()
    with Process(
        program("kube-scheduler"),
        f"--kubeconfig={plane.kubeconfig}",
        "--secure-port=0",
        f"--leader-elect-resource-name={lease.name}",
        f"--leader-elect-resource-namespace={lease.namespace}",
        "--leader-elect-lease-duration=3s",
        "--leader-elect-renew-deadline=2500ms",
        "--leader-elect-retry-period=200ms",
    ) as go:
        eventually(lambda: "attempting to acquire" in " ".join(go.lines).lower())
        outlasts_the_lease()
        assert (holder(lease), lease.get()["spec"]["leaseTransitions"]) == ("a", 0)
        ours.leave()
        theirs = eventually(lambda: holder(lease))

        ours = campaign("b", **EXPIRING)
        outlasts_the_lease()
        assert (holder(lease), ours.is_leader) == (theirs, False)
        go.terminate()
        assert ours.wait_until_leader()
    assert lease.get()["spec"]["leaseTransitions"] == 2


@pytest.mark.parametrize("cls", [LeaderElector, AsyncLeaderElector])
@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"lease_duration": 10}, ValueError),
        ({"renew_deadline": 2.4}, ValueError),
        ({"retry_period": 0}, ValueError),
        ({"lease_duration": float("inf")}, ValueError),
        ({"identity": ""}, ValueError),
        ({"on_stopped": "stop"}, TypeError),
        ({"coordination_api": object()}, TypeError),
    ],
)
def test_bad_option_is_named(fake, cls, options, error):
    client = lightkube.Client if cls is LeaderElector else lightkube.AsyncClient
    api = client(lightkube.KubeConfig.from_file(fake.kubeconfig))
    with pytest.raises(error, match=next(iter(options))):
        cls(**{"coordination_api": api, "name": "a", "namespace": "b"} | options)


def test_what_cannot_work_is_refused(fake):
    config, api = lightkube.KubeConfig.from_file(fake.kubeconfig), fake.api_client()
    with pytest.raises(TypeError, match="an async one for AsyncLeaderElector"):
        AsyncLeaderElector(CoordinationV1Api(api), "a", "b")
    with pytest.raises(TypeError, match="a sync one for LeaderElector"):
        LeaderElector(lightkube.AsyncClient(config), "a", "b")
    with pytest.raises(TypeError, match=r"on_started .* use AsyncLeaderElector"):
        LeaderElector(CoordinationV1Api(api), "a", "b", on_started=asyncio.sleep)
    with pytest.raises(ValueError, match="every replica would lead"):
        LeaderElector(lightkube.Client(config, dry_run=True), "a", "b")


def test_runs_on_the_fake_once_and_only_inside_its_block(campaign, fake):
    leader = campaign("a", fake.kubeconfig, enter=False)
    with pytest.raises(RuntimeError, match=f"with {type(leader.elector).__name__}"):
        leader.wait_until_leader()
    assert leader.enter().wait_until_leader()
    leader.leave()
    with pytest.raises(RuntimeError, match="runs once"):
        leader.enter()
