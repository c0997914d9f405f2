"""The guard in a process that misbehaves: signals, forks, blocked logs, no threads."""

import threading
from textwrap import dedent

import pytest
import structlog

from kconflict import ReconcileGuard
from tests.support.helpers import eventually
from tests.support.mishaps import blocked_log, failing_threads
from tests.support.process import python

PRELUDE = """
import logging, multiprocessing, os, signal, sys, threading, time
import kconflict, structlog
logging.basicConfig(format="%(processName)s %(process)d %(message).60s")
"""


def program(code):
    return python(PRELUDE + dedent(code))


def test_health_answers_in_a_signal_handler_whatever_it_interrupts():
    code = """
        answers = []
        with kconflict.ReconcileGuard(1e-5, logger=structlog.get_logger()) as guard:
            def probe(*_):
                answers.append(guard.health())
                signal.setitimer(signal.ITIMER_REAL, 0.0003)

            log = structlog.wrap_logger(structlog.PrintLogger(open(os.devnull, "w")))
            structlog.configure(logger_factory=lambda: log._logger)
            signal.signal(signal.SIGALRM, probe)
            probe()
            while len(answers) < 300:
                with guard.reconciling("default/web"):
                    log.info("This holds the lock of the logger's file")
                guard.health()
            signal.signal(signal.SIGALRM, signal.SIG_IGN)
        print("answered")
    """
    with program(code) as process:
        process.wait_for("answered")


def test_health_answers_while_the_log_blocks(clock, logged):
    with ReconcileGuard(600) as guard, blocked_log():
        for _ in range(2):
            guard.heartbeat()
            assert guard.health()
            clock.sleep(600)
            assert not guard.health()
    assert (len(logged("ERROR")), len(logged("INFO"))) == (2, 1)


@pytest.mark.parametrize("then", ["pass", "guard.heartbeat()"])
def test_forked_child_logs_its_stall(then):
    code = f"""
        with kconflict.ReconcileGuard(0.3) as guard:
            guard.heartbeat()
            if child := os.fork():
                print("forked:", child)
                os.wait()
                sys.exit()
            {then}
            stalled = threading.Event()
            logging.getLogger("kconflict").addFilter(lambda record: stalled.set() or True)
            stalled.wait(60)
    """
    with program(code) as process:
        assert process.popen.wait() == 0
    child = process.saying("forked:")[0].split()[1]
    assert len(process.saying(f"{child} Reconcile loop stalled")) == 1


def test_child_is_not_stalled_by_a_reconcile_of_its_parent():
    code = """
        guard, inside = kconflict.ReconcileGuard(0.2), threading.Event()
        def hang():
            with guard.reconciling("default/web"):
                inside.set()
                threading.Event().wait()
        threading.Thread(target=hang, daemon=True).start()
        inside.wait()
        if not os.fork():
            time.sleep(0.3)
            print("child:", guard.health().reason)
            os._exit(0)
        os.wait()
    """
    with program(code) as process:
        process.wait_for("child: No reconcile or heartbeat")


def test_worker_process_is_watched_only_if_it_uses_the_guard():
    code = """
        def work(uses_it):
            if uses_it:
                guard.heartbeat()
            while any(thread.name == "kconflict-guard" for thread in threading.enumerate()):
                if stalled.wait(0.02):
                    return guard.__exit__()

        stalled, fork = threading.Event(), multiprocessing.get_context("fork")
        logging.getLogger("kconflict").addFilter(
            lambda record: record.processName == "MainProcess" or stalled.set() or True
        )
        with kconflict.ReconcileGuard(0.5) as guard:
            for name in ("idle", "busy"):
                guard.heartbeat()
                worker = fork.Process(target=work, args=(name == "busy",), name=name)
                worker.start()
                worker.join()
    """
    with program(code) as process:
        assert process.popen.wait() == 0
    names = [line.split()[0] for line in process.saying("Reconcile loop stalled")]
    assert [name for name in names if name != "MainProcess"] == ["busy"]


def test_logging_a_stall_imports_nothing():
    """A fork in the middle of that import would leave the child with half a module."""
    code = """
        stalled = threading.Event()
        logging.getLogger("kconflict").addFilter(lambda record: stalled.set())
        with kconflict.ReconcileGuard(0.01) as guard:
            before = set(sys.modules)
            guard.heartbeat()
            stalled.wait()
            print("imported:", sorted(sys.modules.keys() - before))
    """
    with program(code) as process:
        assert process.popen.wait() == 0
    assert process.lines == ["imported: []"]


def test_thread_that_does_not_start_is_one_error_and_is_tried_again(logged):
    with ReconcileGuard(0.05) as guard:
        with failing_threads(lambda number: True), guard.reconciling("default/web") as outcome:
            pass
        assert outcome.requeue_after is None
        assert logged("ERROR") == ["Could not start a thread reason=can't start new thread"]
        guard.heartbeat()
        eventually(lambda: "stalled" in logged("ERROR")[-1])


def test_stall_is_logged_at_the_end_if_there_never_was_a_thread(clock, logged):
    with failing_threads(lambda number: True), ReconcileGuard(600) as guard:
        guard.heartbeat()
        clock.sleep(600)
        assert not guard.health()
    assert "stalled" in logged("ERROR")[-1]


def test_logger_that_raises_does_not_end_the_watch(capsys):
    tried = threading.Semaphore(0)

    def broken(logger, level, event):
        if level == "error":
            tried.release()
        raise OSError("disk full")

    with ReconcileGuard(0.05, logger=structlog.wrap_logger(None, [broken])) as guard:
        for _ in range(2):
            guard.heartbeat()
            assert tried.acquire(timeout=60)
    assert "disk full" in capsys.readouterr().err
