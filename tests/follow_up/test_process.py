"""The thread, exits and forks, each in a process of its own."""

import subprocess
import sys
import textwrap

import pytest

HEAD = """
import atexit, logging, os, sys, threading, time
import kconflict
from tests.support.errors import conflict
logging.basicConfig(format="%(levelname)s %(message)s", stream=sys.stdout)
def drop(name="demo"): logging.error("failed %s", name, exc_info=conflict(name))
"""
REPORT = "ERROR A conflict was never retried conflict_resource=configmaps conflict_name="


def run(program, head=HEAD):
    command = [sys.executable, "-u", "-c", head + textwrap.dedent(program)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert not done.stderr
    return [line.partition(" logged_at")[0] for line in done.stdout.splitlines()]


def test_one_thread_starts_on_first_need_and_reports_by_itself():
    program = """
        reported = threading.Semaphore(0)
        logging.root.handlers[0].flush = reported.release
        kconflict.install()
        print(threading.active_count())
        drop("later")
        kconflict.install(retry_within=0.01)
        drop("a"); reported.acquire()
        drop("b"); reported.acquire()
        print([thread.daemon for thread in threading.enumerate()])
        os._exit(0)
    """
    assert run(program) == ["1", f"{REPORT}a", f"{REPORT}b", "[False, True]"]


@pytest.mark.parametrize(
    "program",
    [
        "drop(); sys.exit(1)",
        """
        import logging.handlers, queue
        listener = logging.handlers.QueueListener(queue.Queue(), logging.root.handlers.pop())
        logging.root.addHandler(logging.handlers.QueueHandler(listener.queue))
        listener.start(); atexit.register(listener.stop)
        drop()
        """,
        """
        import multiprocessing
        multiprocessing.get_context("fork").Process(target=drop).start()
        """,
    ],
    ids=["exit", "queue", "multiprocessing"],
)
def test_open_conflict_is_reported_at_exit(program):
    assert run("kconflict.install()\n" + textwrap.dedent(program)) == [f"{REPORT}demo"]


def test_conflict_in_an_exit_hook_is_not_lost():
    late = "import atexit; atexit.register(lambda: drop('late'))\n" + HEAD
    lines = run("kconflict.install(); atexit.register(drop)", late)
    assert [line for line in lines if line.startswith("ERROR")] in (
        [f"{REPORT}demo", "ERROR failed late"],
        ["ERROR failed demo", "ERROR failed late"],  # From Python 3.12, no thread can start then.
    )


def test_announced_retry_and_new_configuration_are_no_reason_to_report():
    program = """
        import logging.config
        with kconflict.ReconcileGuard() as guard, guard.reconciling("key"):
            raise conflict("announced")
        kconflict.install(); drop()
        logging.config.dictConfig({"version": 1, "disable_existing_loggers": False})
        print("goes on")
    """
    assert run(program) == ["goes on", f"{REPORT}demo"]


def test_forked_child_reports_only_its_own():
    program = """
        import warnings; warnings.simplefilter("ignore")
        kconflict.install(); drop("parent")
        if os.fork():
            os.wait()
        else:
            drop("child")
    """
    assert run(program) == [f"{REPORT}child", f"{REPORT}parent"]


def test_client_that_is_imported_later_is_watched_from_its_first_conflict(web, plane):
    head = "import logging, sys, kconflict\nlogging.basicConfig(stream=sys.stdout)\n"
    program = f"""
        kconflict.install()
        assert "kubernetes" not in sys.modules
        from kubernetes import client, config
        core = client.CoreV1Api(config.new_client_from_config({plane.kubeconfig!r}))
        try:
            core.delete_namespaced_config_map(
                *{web.where}, body={{"preconditions": {{"resourceVersion": "1"}}}}
            )
        except Exception:
            logging.exception("failed")
        core.delete_namespaced_config_map(*{web.where})
    """
    assert run(program, head) == []


@pytest.mark.parametrize("stand_in", ["autospec=True", "new=lambda *args, **kwargs: None"])
def test_client_that_is_patched_during_set_up_is_watched_once_it_is_back(web, plane, stand_in):
    program = f"""
        from unittest import mock
        from kubernetes import client, config
        from tests.support.objects import write_stale
        from tests.support.private import table
        core = client.CoreV1Api(config.new_client_from_config({plane.kubeconfig!r}))
        core.read_namespaced_config_map(*{web.where})  # So that nothing is imported later.
        rest = client.rest.RESTClientObject
        with mock.patch.object(rest, "request", {stand_in}) as patched:
            kconflict.install()
            assert rest.request is patched or not hasattr(patched, "mock")
        for retry in (True, False):
            try:
                write_stale(core, *{web.where})
            except Exception:
                logging.exception("failed")
                if retry:
                    core.patch_namespaced_config_map(*{web.where}, {{}})
            table.report_overdue(at_exit=True)
            print("done")
    """
    assert run(program) == ["done", f"{REPORT}web", "done"]
