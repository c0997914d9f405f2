"""The background thread behind the follow-up's alarm, the guard's watchdog and an elector's log."""

import queue
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

M = TypeVar("M")


class Worker(Generic[M]):
    """One daemon thread, which starts when it is first needed and takes messages from an inbox.

    `serve` is the thread's loop, and is given the inbox. Only `join` waits for anything, so the
    rest is safe in a signal handler. A process may have no thread to give: then the messages stay
    in the inbox, for a later `start` or for `serve_here`.
    """

    def __init__(self, name: str, serve: Callable[[queue.SimpleQueue[M]], None]) -> None:
        self._name = name
        self._serve = serve
        self._has_complained = False
        # Unlike an Event or a Queue, a SimpleQueue has no lock for a signal handler to block on.
        self._inbox = queue.SimpleQueue[M]()
        # Held by the one thread that serves the inbox. Nobody ever waits for it.
        self._serving = threading.Lock()
        self._thread: threading.Thread | None = None

    def successor(self) -> "Worker[M]":
        """Return a copy with no thread and an empty inbox, for a forked child or a restart."""
        successor = Worker(self._name, self._serve)
        successor._has_complained = self._has_complained
        return successor

    @property
    def is_serving(self) -> bool:
        return self._serving.locked()

    def send(self, message: M) -> None:
        self._inbox.put(message)

    def start(self) -> bool:
        """Start the thread unless one is serving, and return whether it was started.

        Raises if the process cannot start a thread.
        """
        if not self._serving.acquire(blocking=False):
            return False
        try:
            self._thread = threading.Thread(
                target=self._serve, args=(self._inbox,), name=self._name, daemon=True
            )
            self._thread.start()
        except Exception:
            self._serving.release()
            raise
        return True

    def start_or(self, complain: Callable[[Exception], None]) -> None:
        """Start the thread. If that fails, call `complain`, but only the first time."""
        try:
            self.start()
        except Exception as error:
            has_complained, self._has_complained = self._has_complained, True
            if not has_complained:
                complain(error)

    def serve_here(self) -> None:
        """Run the loop in the caller's thread, unless another thread is running it."""
        if self._serving.acquire(blocking=False):
            self._serve(self._inbox)

    def retire(self) -> None:
        """Allow a later `start` to make a new thread. The loop calls this as it ends."""
        self._serving.release()

    def join(self, timeout: float) -> None:
        if (thread := self._thread) is not None and thread.is_alive():
            thread.join(timeout)
