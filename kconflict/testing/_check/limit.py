"""End a disturbed run that keeps sending requests, as one does that polls for its own value."""

import ctypes
import itertools
import time

from kconflict._address import Address
from kconflict.testing import _statuses
from kconflict.testing._check.sender import sender_of
from kconflict.testing._http import HttpRequest, HttpResponse

# A run is ended when it is past both of these: so many times the most that an undisturbed run
# needed, and some more. A program that only backs off for long is past the time alone.
_FACTOR = 3
_MORE_SECONDS = 10
_MORE_REQUESTS = 10


class Endless(Exception):
    """A run was ended for going past its limit."""


class Limit:
    """Measures one run. Given those of the undisturbed runs, it also ends a run that goes on."""

    def __init__(self, usual: list["Limit"]) -> None:
        self._usual = usual
        self._began = time.monotonic()
        self._numbers = itertools.count(1)
        self._seconds, self._requests = 0.0, 0  # Up to the latest request.
        self.error: Endless | None = None

    def refusal(self, request: HttpRequest, at: Address) -> HttpResponse | None:
        """Count a request, and return the answer that refuses it if the run is past its limit."""
        self._seconds, self._requests = time.monotonic() - self._began, next(self._numbers)
        if not self._is_past(1):
            return None
        self.error = self.error or Endless(
            f"The scenario did not end, and was stopped after {self._seconds:.0f} s. It was still "
            f"sending {request.method} {at}."
        )
        # A loop that swallows every error ends only if its thread does.
        if self._is_past(2) and (sender := sender_of(request)).thread and sender.code:
            thread, error = ctypes.c_ulong(sender.thread), ctypes.py_object(SystemExit)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, error)
        return _statuses.bad_request("check_conflicts has ended this run").response()

    def _is_past(self, times: int) -> bool:
        return bool(self._usual) and all(
            self._seconds > times * (_FACTOR * one._seconds + _MORE_SECONDS)
            and self._requests > times * (_FACTOR * one._requests + _MORE_REQUESTS)
            for one in self._usual
        )
