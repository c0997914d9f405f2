"""client-go's Lease protocol: one round of it, and the release. No threads here."""

import datetime
import math
import time
import uuid
from collections.abc import Callable
from dataclasses import replace

from kconflict._address import Target
from kconflict._concurrency import run_sync
from kconflict._json.encode import Json
from kconflict._recognise.classify import classify
from kconflict._recognise.kinds import ConflictKind
from kconflict._transport.answers import Meaning
from kconflict._transport.clients.base import Handle, Request
from kconflict._transport.exchange import Exchange, exchange

# The timeout for the next request.
Budget = Callable[[], float]


class Lease:
    def __init__(self, handle: Handle, identity: str, duration: float) -> None:
        self.target: Target = run_sync(handle.locate(duration))
        self.may_hold = False  # A write in our name was sent, whatever became of it.
        self._adapter = handle.adapter
        self._identity = identity
        self._duration = math.ceil(duration)  # A Lease holds whole seconds.
        self._ours: Json | None = None  # As we last wrote it, if we know of nothing since.
        self._observed: Json = {}
        self._observed_at = -math.inf

    @property
    def holder(self) -> str | None:
        return self._observed.get("holderIdentity") or None

    @property
    def free_in(self) -> float:
        """Seconds until another's lease has expired, by our clock: its timestamps use theirs."""
        if self.holder in (None, self._identity):
            return 0
        duration: int = self._observed.get("leaseDurationSeconds") or self._duration
        return max(0, self._observed_at + duration - time.monotonic())

    def claim(self, budget: Budget) -> float | None:
        """Take or renew the lease. Returns when the write was sent; None if another holds it.

        Raises the client's error, a lost race included.
        """
        lease, self._ours = self._ours, None
        if lease is None:
            lease = self._read(budget)
        # Also if the Lease was deleted: its holder does not know that yet, and still leads.
        if self.free_in > 0:
            return None
        now = _now()
        spec = dict(lease.get("spec") or {}) if lease else {}
        if spec.get("holderIdentity") != self._identity:
            transitions = spec.get("leaseTransitions", 0) + 1 if lease else 0
            spec.update(
                holderIdentity=self._identity, acquireTime=now, leaseTransitions=transitions
            )
        spec.update(leaseDurationSeconds=self._duration, renewTime=now)
        self.may_hold = True
        sent = time.monotonic()
        if lease is None:
            body = {"metadata": {"name": self.target.name}, "spec": spec}
            self._ours = self._send("POST", self.target.collection_path, budget, body)
        else:
            self._ours = self._send("PUT", self.target.path(), budget, {**lease, "spec": spec})
        self._observe(self._ours)
        return sent

    def release(self, budget: Budget) -> None:
        lease = self._read(budget)
        if lease is not None and self.holder == self._identity:
            now = _now()
            vacant = {
                "holderIdentity": "",
                "leaseDurationSeconds": 1,
                "acquireTime": now,
                "renewTime": now,
            }
            self._send("PUT", self.target.path(), budget, {**lease, "spec": lease["spec"] | vacant})

    def announcement(self) -> Callable[[Budget], object]:
        """A call that posts the usual Event for the lease as it was just acquired."""
        target, now = self.target, _now()
        subject = {
            "apiVersion": target.api_version,
            "kind": "Lease",
            "namespace": target.namespace,
            "name": target.name,
            "uid": self._ours["metadata"].get("uid") if self._ours else None,
        }
        event = {
            "metadata": {"name": f"{target.name[:230]}.{uuid.uuid4().hex[:16]}"},
            "involvedObject": subject,
            "type": "Normal",
            "reason": "LeaderElection",
            "message": f"{self._identity} became leader",
            "source": {"component": self._identity},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        path = replace(target, group="", plural="events").collection_path
        return lambda budget: self._send("POST", path, budget, event)

    def _read(self, budget: Budget) -> Json | None:
        done = self._exchange("GET", self.target.path(), budget)
        if done.meaning is Meaning.ABSENT:
            return None
        lease = _body(done)
        self._observe(lease)
        return lease

    def _observe(self, lease: Json) -> None:
        spec = lease.get("spec") or {}
        if spec != self._observed:
            self._observed, self._observed_at = spec, time.monotonic()

    def _send(self, method: str, path: str, budget: Budget, body: Json | None = None) -> Json:
        return _body(self._exchange(method, path, budget, body))

    def _exchange(
        self, method: str, path: str, budget: Budget, body: Json | None = None
    ) -> Exchange:
        request = Request(method, path, budget(), body, resend=False)
        return run_sync(exchange(self._adapter, self.target, request))


def _body(done: Exchange) -> Json:
    if done.meaning is not Meaning.DONE:
        raise done.error()
    return done.body


def is_lost_race(error: Exception) -> bool:
    conflict = classify(error)
    return conflict is not None and conflict.kind is not ConflictKind.OTHER


def _now() -> str:
    # Always with a fraction: the server rejects a MicroTime that has none.
    return datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
