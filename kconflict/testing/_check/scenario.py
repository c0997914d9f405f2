"""Call the user's scenario, and tell its own failure from an order to stop the test."""

import asyncio
import signal
import threading
import traceback
from collections.abc import Awaitable, Callable, Iterator
from concurrent import futures
from contextlib import contextmanager, suppress
from typing import Any

from kconflict._clients.registry import is_pending
from kconflict._stack import chained
from kconflict.testing._blame import describe_error

_TIME_TO_CANCEL = 3
# Python acts on a signal that comes just before a wait only when that wait has ended.
_LONGEST_WAIT = 0.1


def call(scenario: Callable[[], object]) -> BaseException | None:
    """Run the scenario and return what it raised. Ctrl-C and a test's timeout are raised on."""
    try:
        result: Any = scenario()
        if is_pending(result):
            _await(result)
    except BaseException as error:  # pytest.fail() and sys.exit() raise no Exception.
        if interruption := next(filter(_is_from_a_signal, chained(error)), None):
            raise interruption from None
        return error
    return None


def _is_from_a_signal(error: BaseException) -> bool:
    """Tell whether a signal has caused an exception.

    pytest-timeout raises the same class as `pytest.fail`, so only its origin tells them apart.
    """
    handlers = {getattr(signal.getsignal(one), "__code__", None) for one in signal.valid_signals()}
    frames = traceback.walk_tb(error.__traceback__)
    return isinstance(error, KeyboardInterrupt) or any(f.f_code in handlers for f, _ in frames)


@contextmanager
def interruptible() -> Iterator[None]:
    """Let Ctrl-C raise at once. In an async test it would only cancel the task that we block."""
    earlier = signal.getsignal(signal.SIGINT)
    if not (_has_running_loop() and threading.current_thread() is threading.main_thread()):
        yield
        return
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, earlier)


@contextmanager
def noting_dead_threads(dead: list[str], *, tell_pytest: bool) -> Iterator[None]:
    """Add a sentence to `dead` for each thread that ends with an exception during the block.

    pytest would warn of each, also of those that a disturbance has rightly ended.
    """

    def note(crash: threading.ExceptHookArgs) -> None:
        if crash.thread and crash.exc_value and crash.exc_type is not SystemExit:
            cause = describe_error(crash.exc_value)
            dead.append(f"The thread {crash.thread.name} died of {cause}.")
        (earlier if tell_pytest else threading.__excepthook__)(crash)

    earlier, threading.excepthook = threading.excepthook, note
    try:
        yield
    finally:
        threading.excepthook = earlier


def _await(awaitable: Awaitable[object]) -> None:
    """Run an async scenario in a loop of its own, so that no task outlives the run."""
    started = futures.Future[asyncio.Task[Any]]()
    ended = futures.Future[None]()

    async def wait() -> None:
        started.set_result(asyncio.current_task())  # type: ignore[arg-type]
        await awaitable

    def run() -> None:
        # With a factory, the thread's current loop stays what it was.
        with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
            runner.run(wait())

    def run_and_report() -> None:
        try:
            ended.set_result(run())  # type: ignore[func-returns-value]
        except BaseException as error:
            ended.set_exception(error)

    if not _has_running_loop():
        return run()
    # An async test has a loop running in this thread already.
    thread = threading.Thread(target=run_and_report, name="scenario", daemon=True)
    try:
        thread.start()
        while not futures.wait([ended], _LONGEST_WAIT).done:
            pass
        return ended.result()
    finally:
        # Ctrl-C can come before the scenario has started, or just as its loop closes.
        with suppress(TimeoutError, RuntimeError):
            if not ended.done():
                task = started.result(_TIME_TO_CANCEL)
                task.get_loop().call_soon_threadsafe(task.cancel)
                thread.join(_TIME_TO_CANCEL)


def _has_running_loop() -> bool:
    try:
        return bool(asyncio.get_running_loop())
    except RuntimeError:
        return False
