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
        # Unlike an Event or a Queue, this has no lock that a signal handler could find held.
        self._inbox = queue.SimpleQueue[M]()
        # Whoever serves the inbox holds this, so that there is only one. Nobody waits for it.
        self._serving = threading.Lock()
        self._thread: threading.Thread | None = None

    def successor(self) -> "Worker[M]":
        """The same worker with no thread and an empty inbox, as a forked child needs."""
        successor = Worker(self._name, self._serve)
        successor._has_complained = self._has_complained
        return successor

    @property
    def is_serving(self) -> bool:
        return self._serving.locked()

    def send(self, message: M) -> None:
        self._inbox.put(message)

    def start(self) -> bool:
        """Start the thread, and return True, unless there is one. Raises if none can be had."""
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
        """`start`, for an owner that can go on without a thread. It complains only once."""
        try:
            self.start()
        except Exception as error:
            has_complained, self._has_complained = self._has_complained, True
            if not has_complained:
                complain(error)

    def serve_here(self) -> None:
        """Run the loop in the caller's thread, unless another thread has it."""
        if self._serving.acquire(blocking=False):
            self._serve(self._inbox)

    def retire(self) -> None:
        """The loop calls this as it ends, if a later `start` is to make a new thread."""
        self._serving.release()

    def join(self, timeout: float) -> None:
        if (thread := self._thread) is not None and thread.is_alive():
            thread.join(timeout)
