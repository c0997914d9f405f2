"""A pass means something, a finding is true, and a check can be stopped."""

import _thread
import asyncio
import itertools
import logging
import random
import signal
import threading

import pytest

import kconflict
from tests.support.objects import CONFIG_MAP
from tests.support.private import conflict_check
from tests.support.process import python
from tests.testing.check import programs
from tests.testing.check.programs import MAP, add_one, data, failure
from tests.testing.test_plugin import run_pytest


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("has_written", [False, True])
def test_a_thread_that_died_fails_the_check_and_is_named(fake, fake_api, has_written):
    def scenario():
        if has_written:
            fake_api.edit(MAP, add_one)
        worker = threading.Thread(target=lambda: {}[programs.SECRET_VALUE], name="worker")
        worker.start()
        worker.join()

    message = failure(fake, scenario)
    assert message.startswith("No write was checked") is not has_written
    assert f"The thread worker died of KeyError at {__file__}:" in message
    assert programs.SECRET_VALUE not in message


def test_a_loss_that_a_later_step_covers_is_found_at_the_wait_between(fake, fake_api):
    def scenario():
        fake_api.edit(f"{programs.MAPS}/b", add_one)
        fake.wait_until_quiet(0.01)
        if fake_api.try_edit(MAP, data(mode="first")) == 409:
            fake_api.merge(MAP, {})  # Or the wait would give the retry 5 s to come.
        fake.wait_until_quiet(0.01)
        fake_api.delete(MAP)

    assert "/data/mode is missing at wait_until_quiet number 2" in failure(fake, scenario)


def conflicts_with_itself(api, retry, extra):
    """Two workers read the same version, as threads would."""
    stale = api.get(MAP)
    api.edit(MAP, add_one)
    add_one(stale)
    if api.send("PUT", MAP, stale).code == 409 and retry:
        api.edit(MAP, add_one)
    api.edit(MAP, data(**extra))


def test_a_program_that_loses_writes_to_itself_fails(fake, fake_api):
    def scenario():
        conflicts_with_itself(fake_api, next(fake_api.runs) % 3 != 1, {})

    message = failure(fake, scenario)
    assert "conflicts with itself" in message
    assert 'configmaps "default/a": /data/count varies' in message


def test_a_program_that_loses_the_same_write_in_its_first_runs_fails(fake, fake_api, monkeypatch):
    def scenario():
        conflicts_with_itself(fake_api, next(fake_api.runs) == 12, {})

    monkeypatch.setattr(conflict_check, "_TIME_FOR_SELF_CONFLICTS", 600)
    assert "conflicts with itself" in failure(fake, scenario)


def test_a_program_that_loses_counts_to_itself_without_a_409_fails(fake, fake_api):
    def scenario():
        overlaps = next(fake_api.runs) % 2
        first = fake_api.get(MAP)
        second = overlaps and fake_api.get(MAP)
        for item in (first, second):
            count = int((item or fake_api.get(MAP))["data"]["count"])
            fake_api.merge(MAP, {"data": {"count": str(count + 1)}})

    assert "conflicts with itself" in failure(fake, scenario)


def test_a_number_that_no_write_changes_may_vary_beside_a_conflict(fake, fake_api):
    def scenario():
        fake.load(CONFIG_MAP.manifest("a") | {"data": {"port": str(next(fake_api.runs) % 3)}})
        conflicts_with_itself(fake_api, True, {})

    assert len(fake.check_conflicts(scenario)) == 4


def test_a_program_that_retries_its_own_conflicts_may_write_the_time(fake, fake_api):
    def scenario():
        conflicts_with_itself(fake_api, True, {"at": f"12:00:{next(fake_api.runs) // 2:02}"})

    assert len(fake.check_conflicts(scenario)) == 4


def test_a_field_that_flips_like_a_coin_is_named_and_not_blamed(fake, fake_api, capsys):
    def scenario():
        for _ in range(4):
            fake_api.edit(MAP, add_one)
        fake_api.merge(f"{programs.WEB}/status", {"status": {"phase": coin.choice(["A", "B"])}})

    coin = random.Random(0)
    for _ in range(20):
        assert len(fake.check_conflicts(scenario)) == 5
    assert 'itself: widgets.example.com "default/web": /status/phase' in capsys.readouterr().err


def test_a_difference_that_does_not_come_again_is_no_finding(fake, fake_api):
    def scenario():
        fake_api.edit(MAP, data(mode="odd" if next(runs) == 2 else "usual"))

    runs = itertools.count()
    assert len(fake.check_conflicts(scenario)) == 1


def test_the_reruns_are_no_fight(real, caplog):
    def scenario():
        ref = kconflict.ObjectRef.of(manifest, api, namespace="default")
        for key in ("count", "a", "b"):
            ref.update(data(**{key: "1"}))

    real.load(manifest := CONFIG_MAP.manifest("a"))
    api = real.api_client()
    assert len(real.check_conflicts(scenario)) == 3
    assert [one.message for one in caplog.records if one.levelno >= logging.WARNING] == []


def test_objects_that_nothing_touches_are_never_read(fake, fake_api, monkeypatch):
    def send(request, send=fake._backdoor.send):
        paths.add(request.path)
        return send(request)

    paths = set()
    monkeypatch.setattr(fake, "_backdoor", fake._backdoor._replace(send=send))
    fake.check_conflicts(lambda: programs.retries(fake_api))
    assert paths == {MAP}


TIMEOUT = """
import itertools, signal, pytest
from kubernetes import client

runs = itertools.count(1)

@pytest.mark.timeout(200)
def test_it(fake_api_server):
    def scenario():
        client.CoreV1Api().create_namespaced_config_map("default", {"metadata": {"name": "a"}})
        client.CoreV1Api().delete_namespaced_config_map("a", "default")
        if next(runs) == 3:  # The first disturbed run that gets this far.
            signal.raise_signal(signal.SIGALRM)

    fake_api_server.check_conflicts(scenario)

def test_afterwards():
    assert next(runs) == 4
"""


def test_a_tests_timeout_ends_the_check(tmp_path):
    run = run_pytest(tmp_path, TIMEOUT)
    assert (bool(run.saying("1 failed, 1 passed")), run.saying("changes the outcome")) == (True, [])
    assert run.saying("Failed: Timeout")


CTRL_C = """
import asyncio, time, kconflict

async def waits():
    try:
        print("running")
        await asyncio.sleep(300)
    finally:
        print("cleaned up")

def blocks():
    try:
        print("running")
        while True:  # Python handles a signal that comes just before a sleep only after it.
            time.sleep(0.05)
    finally:
        print("cleaned up")

async def test():
    with kconflict.testing.FakeApiServer() as server:
        server.check_conflicts(SCENARIO)

asyncio.run(test())
"""


@pytest.mark.parametrize("scenario", ["waits", "blocks"])
def test_ctrl_c_ends_the_check_in_an_async_test(scenario):
    # A job that a shell has put in the background starts with Ctrl-C ignored.
    usual = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    with python(usual + CTRL_C.replace("SCENARIO", scenario)) as run:
        run.wait_for("running")
        run.popen.send_signal(signal.SIGINT)
        run.popen.wait()
    assert (run.lines[:2], run.lines[-1]) == (["running", "cleaned up"], "KeyboardInterrupt")


@pytest.mark.parametrize("moment", ["as the scenario's thread starts", "without waking the test"])
def test_ctrl_c_at_an_unlucky_moment_still_cancels_the_scenario(fake, monkeypatch, moment):
    running, endings = threading.Event(), []

    async def scenario():
        running.set()
        try:
            if moment == "without waking the test":
                await asyncio.sleep(0.2)  # By then the test is waiting for this thread.
                _thread.interrupt_main()
            await asyncio.sleep(60)
        except asyncio.CancelledError:
            endings.append("cancelled")
            raise

    def start(thread, real=threading.Thread.start):
        real(thread)
        if thread.name == "scenario" and moment == "as the scenario's thread starts":
            running.wait()
            raise KeyboardInterrupt

    async def test():
        with pytest.raises(KeyboardInterrupt):
            fake.check_conflicts(scenario)

    monkeypatch.setattr(threading.Thread, "start", start)
    asyncio.run(test())
    assert endings == ["cancelled"]
