"""Run the user's callbacks in order, but each in a thread, so that none can hold up a renewal."""

import inspect
import logging
import threading
import time
from collections.abc import Callable

from kconflict import _checks
from kconflict._own_log import log

Callback = Callable[[], object]

# How long on_stopped lets a brief on_started finish. It cannot wait for one that is the main loop.
_HEAD_START = 0.1


class Callbacks:
    def __init__(self, on_started: Callback | None, on_stopped: Callback | None) -> None:
        self._callbacks = {"on_started": on_started, "on_stopped": on_stopped}
        for name, callback in self._callbacks.items():
            if callback is not None:
                _checks.function(name, callback)
            if inspect.iscoroutinefunction(callback):
                raise TypeError(
                    f"{name} runs in a thread, so it must be a plain def. Reach an event loop "
                    "from it with loop.call_soon_threadsafe."
                )
        self._term_over = threading.Event()
        self._term: threading.Thread | None = None
        self._work: threading.Thread | None = None

    def started(self) -> None:
        previous, over = self._term, threading.Event()
        self._term_over = over
        self._term = spawn(lambda: self._serve_term(previous, over))

    def stopped(self) -> None:
        self._term_over.set()

    def wait(self, timeout: float) -> bool:
        """Whether both callbacks of the last term have returned in time."""
        deadline = time.monotonic() + timeout
        # In this order, as the one starts the other.
        return _ends_by(deadline, self._term) and _ends_by(deadline, self._work)

    def _serve_term(self, previous: threading.Thread | None, over: threading.Event) -> None:
        if previous is not None and previous.is_alive():
            previous.join()  # Or a slow on_stopped would stop this term's work.
            if over.is_set():
                return  # Starting now would be working without the lease.
        self._work = work = spawn(lambda: self._call("on_started"))
        over.wait()
        work.join(_HEAD_START)
        self._call("on_stopped")

    def _call(self, name: str) -> None:
        try:
            if (callback := self._callbacks[name]) is not None:
                _checks.refuse_pending(callback(), f"{name} returned an awaitable.")
        except (Exception, SystemExit) as error:
            if isinstance(error, SystemExit):
                error.add_note("This ends only a thread. Signal the main thread, or use os._exit.")
            # keep_level: nothing runs it again, so here even a conflict is a failure.
            log(
                logging.ERROR,
                "Leader election callback failed",
                exc_info=error,
                callback=name,
                keep_level=True,
            )


def _ends_by(deadline: float, thread: threading.Thread | None) -> bool:
    if thread is None:
        return True
    thread.join(max(0, deadline - time.monotonic()))
    return not thread.is_alive()


def spawn(work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, name="kconflict-leader", daemon=True)
    thread.start()
    return thread
