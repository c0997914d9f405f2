"""Run the user's callbacks in order, but each in a thread, so that none can hold up a renewal."""

import inspect
import logging
import threading
from collections.abc import Callable

from kconflict import _checks
from kconflict._log import log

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
        self._last: tuple[threading.Event, threading.Event] | None = None

    def started(self) -> None:
        # A slow on_stopped must not stop the work of the term that follows it.
        self._spawn("on_started", patience=None)

    def stopped(self) -> None:
        self._spawn("on_stopped", patience=_HEAD_START)

    def wait(self, timeout: float) -> None:
        if self._last is not None:
            self._last[1].wait(timeout)

    def _spawn(self, name: str, patience: float | None) -> None:
        previous = self._last
        self._last = begun, ended = threading.Event(), threading.Event()

        def run() -> None:
            if previous is not None:
                previous[0].wait()
                previous[1].wait(patience)
            begun.set()
            try:
                if (callback := self._callbacks[name]) is not None:
                    _checks.refuse_pending(callback(), f"{name} returned an awaitable.")
            except Exception as error:
                # keep_level: nothing runs it again, so here even a conflict is a failure.
                log(
                    logging.ERROR,
                    "Leader election callback failed",
                    exc_info=error,
                    callback=name,
                    keep_level=True,
                )
            finally:
                ended.set()

        threading.Thread(target=run, name=f"kconflict-{name}", daemon=True).start()
