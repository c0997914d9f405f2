"""In a check, `wait_until_quiet` returns as soon as the program is idle, and never before."""

import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from kubernetes import client

from tests.support.objects import CONFIG_MAP, WIDGET, Thing
from tests.support.private import waiting
from tests.support.rest import Rest

FOR_EVER = 1000  # Longer than a test may take, so a wait this long has to be cut short.
IMPORTS = """
        import asyncio, queue, threading
"""
ON_CREATE = '\n        @kopf.on.create("widgets")\n        '
WORKER = """
        jobs = queue.Queue()

        def work():
            while job := jobs.get():
                job()

        kopf.on.startup(id="start")(lambda **_: threading.Thread(target=work).start())
        kopf.on.cleanup(id="stop")(lambda **_: jobs.put(None))
"""


class Enough(Exception):
    """Ends a check after its second run."""


def counts_in_two_runs(server, run):
    """Return the counter as `run` leaves it in a check's first run, and in its second."""
    counts = []

    def scenario():
        counts.append(run(is_first=not counts))
        if len(counts) == 2:
            raise Enough

    with pytest.raises(Enough):
        server.check_conflicts(scenario)
    return counts


def read():
    return int(client.CoreV1Api().read_namespaced_config_map("a", "default").data["count"])


def kopf_run(server, path, seconds, later_seconds=None, waits=1):
    def run(is_first):
        with server.run_kopf(path):
            server.load(WIDGET.manifest("web"))
            for _ in range(waits):
                server.wait_until_quiet(seconds if is_first else later_seconds or seconds)
            return read()

    return run


AT_ONCE = {
    "a handler": ON_CREATE + "def created(**_): count()",
    "a chain of events": """
        kopf.on.create("widgets")(lambda patch, **_: patch.status.update(ready=True))

        @kopf.on.event("widgets")
        def seen(status, memo, **_):
            if status.get("ready") and not memo.get("counted"):
                memo.counted = True
                count()
    """,
    "a retry": ON_CREATE + "def created(retry, **_): count() if retry == 2 else 1 / 0",
    "a timer that is not due": """
        kopf.timer("widgets", interval=86400)(lambda **_: count())
    """,
    "a daemon and a thread that rest": WORKER
    + """
        kopf.on.create("widgets")(lambda **_: count())

        @kopf.daemon("widgets")
        async def rests(stopped, **_):
            await stopped.wait()
    """,
    "a thread that ends": ON_CREATE + "def created(**_): threading.Timer(0.1, count).start()",
    "a pool": ON_CREATE
    + "async def created(**_): await asyncio.get_running_loop().run_in_executor(None, count)",
}


@pytest.mark.parametrize("name", AT_ONCE)
def test_a_later_run_does_not_wait_to_see(real, operator, name):
    run = kopf_run(real, operator(IMPORTS + AT_ONCE[name]), 1, FOR_EVER)
    assert counts_in_two_runs(real, run) == [1, 1]


LATER = {
    "a thread": ON_CREATE + "def created(**_): threading.Timer(0.5, count).start()",
    "a worker": WORKER
    + ON_CREATE
    + "def created(**_): jobs.put(lambda: time.sleep(.3) or count())",
    "a task": ON_CREATE
    + """async def created(memo, **_):
            async def later():
                await asyncio.sleep(0.3)
                count()

            memo.task = asyncio.create_task(later())
    """,
    "a callback": ON_CREATE
    + "async def created(**_): asyncio.get_running_loop().call_later(0.3, count)",
    "a daemon": """
        @kopf.daemon("widgets")
        def counts(stopped, **_):
            stopped.wait(0.3)
            count()
            stopped.wait()
    """,
    "a timer": 'kopf.timer("widgets", initial_delay=0.3, interval=99)(lambda **_: count())',
}


@pytest.mark.parametrize("name", LATER)
def test_it_waits_for_what_writes_while_kopf_is_idle(real, operator, name):
    path = operator(IMPORTS + "        " + LATER[name])
    assert counts_in_two_runs(real, kopf_run(real, path, 1)) == [1, 1]


def test_it_waits_for_a_timer_that_is_due_only_in_the_second_wait(real, operator):
    path = operator('kopf.timer("widgets", initial_delay=1.4, interval=99)(lambda **_: count())')
    assert counts_in_two_runs(real, kopf_run(real, path, 1, waits=2)) == [1, 1]


def test_it_waits_for_the_events_of_an_object_that_has_come_and_gone(real, operator):
    path = operator("kopf.on.event('widgets')(lambda type, **_: type == 'DELETED' and count())")

    def run(is_first):
        with real.run_kopf(path):
            real.load(WIDGET.manifest("web"))
            real.delete(WIDGET.manifest("web"))
            real.wait_until_quiet(1 if is_first else FOR_EVER)
            return read()

    assert counts_in_two_runs(real, run) == [1, 1]


def test_it_waits_for_the_events_that_a_handler_posts(real, operator):
    path = operator(
        ON_CREATE + "def created(body, **_): [kopf.info(body, reason='A') for _ in range(10)]"
    )

    def run(is_first):
        with real.run_kopf(path):
            real.load(WIDGET.manifest("web"))
            real.wait_until_quiet(1 if is_first else FOR_EVER)
            return [e.reason for e in client.CoreV1Api().list_namespaced_event("default").items]

    assert [reasons.count("A") for reasons in counts_in_two_runs(real, run)] == [10, 10]


def once(retry):
    """A handler that makes up for a failure by `retry` alone."""
    return f"""
        @kopf.on.event("widgets")
        async def seen(type, memo, **_):
            try:
                type == "ADDED" and count()
            except client.ApiException:
                {retry}
    """


RETRIES = {
    "a resting worker": WORKER + once("jobs.put(lambda: time.sleep(0.3) or count())"),
    "a callback": once("asyncio.get_running_loop().call_later(1.2, count)"),
    "a timer": once("memo.due = True")
    + """
        @kopf.timer("widgets", interval=1.8)
        def makes_up(memo, **_):
            memo.pop("due", False) and count()
    """,
}


@pytest.mark.parametrize("name", RETRIES)
def test_it_waits_for_a_retry_that_only_a_failure_sets_off(real, operator, name):
    run, counts = kopf_run(real, operator(IMPORTS + RETRIES[name]), 0.5), []

    def scenario():
        counts.append(run(is_first=True))
        if len(counts) == 3:  # That is the first run with a rival.
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        real.check_conflicts(scenario)
    assert (counts, 409 in [request.status for request in real.requests]) == ([1, 1, 1], True)


def test_it_does_not_wait_for_a_retry_that_kopf_will_never_make(real, operator, monkeypatch):
    # A thread that an earlier test has left would pass for one of the program's, which may retry.
    monkeypatch.setattr(waiting, "is_users", lambda file: False)
    monkeypatch.setattr(waiting, "_RETRY_WITHIN", FOR_EVER)
    run = kopf_run(real, operator(once("pass")), 1)
    with pytest.raises(AssertionError, match="/data/count"):
        real.check_conflicts(lambda: run(is_first=True))


def test_a_handler_that_needs_time_to_succeed_gets_it_in_later_runs_too(real, operator):
    path = operator("""
        @kopf.on.create("widgets")
        def created(runtime, **_):
            assert runtime.total_seconds() > 1
            count()
    """)
    assert counts_in_two_runs(real, kopf_run(real, path, 0.5)) == [1, 1]


def test_kopf_soon_sends_a_refused_patch_again(real, operator):
    path = operator(f"""
        @kopf.on.startup()
        def configure(settings, **_):
            settings.networking.error_backoffs = {FOR_EVER}

        kopf.on.create("widgets")(lambda patch, **_: patch.status.update(ready=True))
    """)
    real.fail_next(503, resource="widgets")
    with real.run_kopf(path):
        real.load(WIDGET.manifest("web"))
        real.wait_until_quiet()
    assert Thing(Rest(real.url), WIDGET, "default", "web").get()["status"]["ready"]


def count_later():
    time.sleep(0.1)
    client.CoreV1Api().patch_namespaced_config_map("a", "default", {"data": {"count": "1"}})


@pytest.mark.parametrize("how", ["thread", "pool"])
def test_a_program_without_kopf_is_idle_when_its_threads_are(fake_api_server, how):
    def run(is_first):
        pool.submit(count_later) if how == "pool" else threading.Thread(target=count_later).start()
        fake_api_server.wait_until_quiet(1 if is_first else FOR_EVER)
        return read()

    fake_api_server.load(CONFIG_MAP.manifest("a"))
    with ThreadPoolExecutor() as pool:
        assert counts_in_two_runs(fake_api_server, run) == [1, 1]


def test_the_first_run_waits_for_a_threads_slow_import(fake_api_server, tmp_path, monkeypatch):
    def run(is_first):
        threading.Thread(target=lambda: (__import__("slow_models"), count_later())).start()
        fake_api_server.wait_until_quiet(0.5)
        return read()

    (tmp_path / "slow_models.py").write_text("import time; time.sleep(0.6)")
    monkeypatch.syspath_prepend(tmp_path)
    fake_api_server.load(CONFIG_MAP.manifest("a"))
    assert counts_in_two_runs(fake_api_server, run) == [1, 1]


def test_another_process_is_never_known_to_be_idle(fake_api_server):
    code = """if True:
        import http.client, sys, time
        for line in sys.stdin:
            time.sleep(float(line))
            server = http.client.HTTPConnection(sys.argv[1].removeprefix("http://"))
            kind = {"Content-Type": "application/merge-patch+json"}
            path = "/api/v1/namespaces/default/configmaps/a"
            server.request("PATCH", path, '{"data": {"count": "1"}}', kind)
            print(server.getresponse().status, flush=True)
    """

    def run(is_first):
        print(0 if is_first else 0.2, file=process.stdin, flush=True)
        if is_first:  # So this run shows no write during the wait.
            process.stdout.readline()
        fake_api_server.wait_until_quiet(0.05 if is_first else 1)
        return read()

    fake_api_server.load(CONFIG_MAP.manifest("a"))
    command, pipe = [sys.executable, "-c", code, fake_api_server.url], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as process:
        assert counts_in_two_runs(fake_api_server, run) == [1, 1]
