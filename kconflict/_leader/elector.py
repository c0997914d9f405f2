"""Campaign for a Lease in the background, and keep the time of each term."""

import logging
import math
import random
import socket
import threading
import time
import uuid
from collections.abc import Callable
from typing import Any, Self

from kconflict import _checks
from kconflict._leader.callbacks import Callbacks, spawn
from kconflict._leader.lease import Lease, is_lost_race
from kconflict._own_log import log
from kconflict._recognise.client_errors import answer_of
from kconflict._transport.clients.choose import handle_for

_REPEAT_LOG_AFTER = 300
_SHORTEST_REQUEST = 0.1
_RELEASE_ATTEMPTS = 3


class LeaderElector:
    """Holds a `coordination.k8s.io` Lease while it can, by client-go's protocol.

    It campaigns from the start of the `with` block, campaigns again after losing the lease, and
    releases it at the end. Failures are logged, not raised.

    Args:
        coordination_api: A `kubernetes.client.CoordinationV1Api`.
        name: The Lease's name.
        namespace: The Lease's namespace.
        identity: Unique to this process. The default is the host name and a random suffix.
        lease_duration: Seconds that the others wait after the last renewal they saw.
        renew_deadline: Seconds after its last renewal at which the leader steps down.
        retry_period: Seconds between two renewals, and between two looks by a standby.
        on_started: Called in a thread of its own when a term begins. It may block for as long as
            `is_leader` is true.
        on_stopped: Called likewise when a term ends. The release of the Lease waits for both
            callbacks, for up to `renew_deadline`.

    Attributes:
        identity: The name under which this process holds the Lease.

    Raises:
        ValueError: Not `lease_duration > renew_deadline > 1.2 * retry_period > 0`.
        TypeError: Another kind of client, or an async callback.
        RuntimeError: The elector is entered a second time.
    """

    def __init__(
        self,
        coordination_api: Any,
        name: str,
        namespace: str,
        identity: str | None = None,
        lease_duration: float = 15,
        renew_deadline: float = 10,
        retry_period: float = 2,
        on_started: Callable[[], object] | None = None,
        on_stopped: Callable[[], object] | None = None,
    ) -> None:
        _check_timings(lease_duration, renew_deadline, retry_period)
        self.identity = f"{socket.gethostname()}_{uuid.uuid4()}" if identity is None else identity
        for label, value in (("identity", self.identity), ("name", name), ("namespace", namespace)):
            _checks.text(label, value)
        try:
            read = coordination_api.read_namespaced_lease
            handle = handle_for(read, (name, namespace), {}, is_async=False)
        except (AttributeError, TypeError):
            raise TypeError(
                "coordination_api must be a sync kubernetes.client.CoordinationV1Api. In tests, "
                "make one on kconflict.testing.FakeApiServer."
            ) from None
        self._lease = Lease(handle, self.identity, lease_duration)
        self._callbacks = Callbacks(on_started, on_stopped)
        self._renew_deadline = renew_deadline
        self._retry_period = retry_period

        self._changed = threading.Condition()
        self._leads_until: float | None = None  # None between terms.
        self._stopping = threading.Event()
        self._threads: list[threading.Thread] = []
        self._failing_since: float | None = None
        self._last_failure = "the request did not return"
        self._logged_at: dict[int | None, float] = {}

    @property
    def is_leader(self) -> bool:
        """Whether this process leads now. It goes by the clock, so no hung request can hold it."""
        until = self._leads_until
        return until is not None and time.monotonic() < until

    def wait_until_leader(self, timeout: float | None = None) -> bool:
        """Wait until this process leads. False if `timeout` passes or the block ends first.

        Raises:
            RuntimeError: The `with` block has not begun, so nothing is campaigning.
        """
        if not self._threads:
            raise RuntimeError("Nothing is campaigning yet. Use `with LeaderElector(...) as ...:`.")
        with self._changed:
            self._changed.wait_for(lambda: self.is_leader or self._stopping.is_set(), timeout)
            return self.is_leader

    def __enter__(self) -> Self:
        if self._threads:
            raise RuntimeError("A LeaderElector runs once. Make a new one.")
        self._threads = [spawn(self._campaign), spawn(self._keep_time)]
        return self

    def __exit__(self, *exc_info: object) -> None:
        with self._changed:
            self._stopping.set()
            self._end_term()
            self._changed.notify_all()
        # The work has to stop before a standby may start it.
        if not self._callbacks.wait(self._renew_deadline):
            self._log(logging.WARNING, "Releasing the lease while a callback still runs")
        deadline = time.monotonic() + self._renew_deadline
        for thread in self._threads:
            thread.join(self._renew_deadline)
        if self._lease.may_hold:
            self._release(deadline)

    def _campaign(self) -> None:
        while not self._stopping.is_set():
            began = time.monotonic()
            pause = self._round()
            self._stopping.wait(began + pause - time.monotonic())

    def _round(self) -> float:
        """One try to take or renew the lease. Returns the time from its start to the next."""
        began = time.monotonic()
        try:
            sent = self._lease.claim(self._request_timeout)
        except Exception as error:
            if is_lost_race(error):
                self._last_failure = "the renewal kept conflicting"
                self._log(logging.DEBUG, "Lost a race for the lease")
            else:
                self._failed(error)
            # A leader has a deadline to meet, so it tries again sooner.
            return self._retry_period / (10 if self.is_leader else 1)
        self._failing_since = None
        with self._changed:
            if sent is None:
                self._lose(f"{self._lease.holder} holds the lease")
            else:
                self._lead(sent + self._renew_deadline)
        if sent is not None:
            return self._retry_period
        # The jitter keeps standbys apart. None of them sleeps past the lease's expiry.
        expiry = time.monotonic() - began + self._lease.free_in
        return min(self._retry_period * random.uniform(0.9, 1), expiry)

    def _request_timeout(self) -> float:
        """Half of the time left, so that a request which hangs leaves room for another."""
        until = self._leads_until
        left = self._renew_deadline if until is None else until - time.monotonic()
        return max(left / 2, _SHORTEST_REQUEST)

    def _keep_time(self) -> None:
        with self._changed:
            while not self._stopping.is_set():
                self._expire()
                until = self._leads_until
                self._changed.wait(None if until is None else until - time.monotonic())

    # The next four run under self._changed.

    def _lead(self, until: float) -> None:
        self._expire()  # is_leader was false for a moment, so the callbacks have to say so too.
        if self._stopping.is_set() or until <= time.monotonic():
            return
        is_new_term, self._leads_until = self._leads_until is None, until
        self._last_failure = "the request did not return"
        self._changed.notify_all()
        if is_new_term:
            self._callbacks.started()
            announce = self._lease.announcement()
            spawn(lambda: self._announce(announce))
            self._log(logging.INFO, "Became leader")

    def _expire(self) -> None:
        if not self.is_leader:
            self._lose(f"not renewed within {self._renew_deadline} s: {self._last_failure}")

    def _lose(self, reason: str) -> None:
        if self._end_term():
            self._log(logging.ERROR, "Lost leadership", reason=reason)

    def _end_term(self) -> bool:
        led, self._leads_until = self._leads_until is not None, None
        if led:
            self._callbacks.stopped()
        return led

    def _announce(self, post: Callable[[Callable[[], float]], object]) -> None:
        try:
            post(lambda: self._renew_deadline)
        except Exception as error:
            self._log(logging.DEBUG, "Could not post the Event", reason=_summary(error))

    def _release(self, deadline: float) -> None:
        for _ in range(_RELEASE_ATTEMPTS):
            try:
                self._lease.release(
                    lambda: max((deadline - time.monotonic()) / 2, _SHORTEST_REQUEST)
                )
                return
            except Exception as error:
                reason = _summary(error)
        self._log(logging.WARNING, "Could not release the lease, which will expire", reason=reason)

    def _failed(self, error: Exception) -> None:
        answer = answer_of(error)
        now, code = time.monotonic(), (answer and answer.code) or None
        self._last_failure = _summary(error)
        if self._failing_since is None:
            self._failing_since = now
        if code and 400 <= code <= 499 and code not in (408, 429):
            level, message = logging.ERROR, "The server refuses the lease"
        elif now - self._failing_since >= self._renew_deadline:
            level, message, code = logging.WARNING, "Cannot reach the lease", None
        else:
            level, message = logging.DEBUG, "Lease request failed"
        if level > logging.DEBUG:
            if now - self._logged_at.get(code, -math.inf) < _REPEAT_LOG_AFTER:
                level = logging.DEBUG
            else:
                self._logged_at[code] = now
        self._log(level, message, reason=self._last_failure)

    def _log(self, level: int, message: str, **fields: Any) -> None:
        target = self._lease.target
        lease = f"{target.namespace}/{target.name}"
        log(level, message, lease=lease, identity=self.identity, **fields)


def _check_timings(lease_duration: float, renew_deadline: float, retry_period: float) -> None:
    _checks.seconds("lease_duration", lease_duration)
    _checks.seconds("renew_deadline", renew_deadline)
    _checks.seconds("retry_period", retry_period)
    if lease_duration <= renew_deadline:
        raise ValueError(
            "lease_duration must be longer than renew_deadline, or a standby could start while "
            "the leader still runs."
        )
    if renew_deadline <= 1.2 * retry_period:
        raise ValueError(
            "renew_deadline must be more than 1.2 times retry_period, or the leader could not "
            "renew in time."
        )


def _summary(error: Exception) -> str:
    """Without the response's headers and body, which the client's own text has."""
    answer = answer_of(error)
    if answer is None or not answer.code:
        return type(error).__name__
    explains_itself = answer.code in (403, 404)
    return (
        f"HTTP {answer.code} {answer.status.get('message', '') if explains_itself else ''}".strip()
    )
