"""How long one run of a check waits for the program."""

import threading
import time

from kconflict.testing._idle import Idleness

_RETRY_WITHIN = 5  # The seconds that a program has to come back to a write that was upset.


class Waiter:
    """Does all the waiting of one run."""

    def __init__(self, idleness: Idleness, *, is_first: bool, waits_for_retry: bool) -> None:
        self._idleness, self._is_first = idleness, is_first
        self._waits_for_retry = waits_for_retry
        self._retry_due: float | None = None
        self._retried = threading.Event()

    @property
    def expects_retry(self) -> bool:
        return self._retry_due is not None

    @property
    def was_retried(self) -> bool:
        return self._retried.is_set()

    def expect_retry(self) -> None:
        """Note that a write has been upset, so that the program may come back to it."""
        self._retry_due = time.monotonic() + _RETRY_WITHIN

    def note_retry(self) -> None:
        self._retried.set()

    def until_quiet(self, seconds: float, timeout: float) -> None:
        """Do the scenario's `wait_until_quiet`. A program that backs off is quiet, yet not done."""
        if self._is_first:
            self._idleness.learn_from_wait(seconds, timeout)
            return
        self._idleness.wait(seconds, timeout)
        if self._retry_due is None or self.was_retried or not self._waits_for_retry:
            return
        while (left := self._retry_due - time.monotonic()) > 0:
            if self._idleness.cannot_retry(left) or self._retried.wait(min(left, 0.1)):
                break
        if self.was_retried:
            self._idleness.wait(seconds, timeout)
