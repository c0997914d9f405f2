"""client-go's Lease protocol: one round of it, and the release. Nothing here waits or logs."""

import datetime
import math
import time
import uuid
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from kconflict._address import Address
from kconflict._clients.base import Adapter
from kconflict._json.encode import Json
from kconflict._transport.answers import Meaning
from kconflict._transport.requester import exchange

# The timeout for the next request.
Budget = Callable[[], float]


@dataclass(eq=False)
class Failure(Exception):
    """A request that was not `DONE`."""

    reason: str  # Fit for a log: without the reply's headers and body.
    meaning: Meaning = Meaning.UNKNOWN
    status: int = 0
    retry_after: float = 0

    @property
    def is_lost_race(self) -> bool:
        return self.meaning in (Meaning.READ_AGAIN, Meaning.ABSENT)

    @property
    def is_busy(self) -> bool:
        return self.meaning is Meaning.WAIT

    @property
    def is_lasting(self) -> bool:
        """A refusal that time will not cure, unlike that of a server in trouble."""
        return self.meaning is Meaning.REFUSED and 400 <= self.status <= 499 and self.status != 408


class Lease:
    def __init__(self, adapter: Adapter, address: Address, identity: str, duration: float) -> None:
        self.may_hold = False  # A write in our name was sent, whatever became of it.
        self._adapter = adapter
        self._address = address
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

    async def claim(self, budget: Budget) -> float | None:
        """Take or renew the lease. Returns when the write was sent; None if another holds it.

        Raises `Failure`, for a lost race too.
        """
        lease, self._ours = self._ours, None
        if lease is None:
            lease = await self._read(budget)
        # Also if the Lease was deleted: its holder does not know that yet, and still leads.
        if self.free_in > 0:
            return None
        spec, address = self._renewed(lease), self._address
        self.may_hold = True
        sent = time.monotonic()
        if lease is None:
            body = {"metadata": {"name": address.name}, "spec": spec}
            self._ours = await self._send("POST", address.collection_path, budget, body)
        else:
            self._ours = await self._send("PUT", address.path(), budget, {**lease, "spec": spec})
        self._observe(self._ours)
        return sent

    async def release(self, budget: Budget) -> None:
        self._ours = None
        lease = await self._read(budget)
        if lease is not None and self.holder == self._identity:
            now = _now()
            spec = lease["spec"] | {
                "holderIdentity": "",
                "leaseDurationSeconds": 1,
                "acquireTime": now,
                "renewTime": now,
            }
            await self._send("PUT", self._address.path(), budget, {**lease, "spec": spec})
        self.may_hold = False

    def announcement(self) -> Callable[[Budget], Awaitable[object]]:
        """A call that posts the usual Event for the lease as it was just acquired."""
        address, now = self._address, _now()
        subject = {
            "apiVersion": address.api_version,
            "kind": "Lease",
            "namespace": address.namespace,
            "name": address.name,
            "uid": self._ours["metadata"].get("uid") if self._ours else None,
        }
        event = {
            "metadata": {"name": f"{address.name[:230]}.{uuid.uuid4().hex[:16]}"},
            "involvedObject": subject,
            "type": "Normal",
            "reason": "LeaderElection",
            "message": f"{self._identity} became leader",
            "source": {"component": self._identity},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        path = address._replace(group="", plural="events").collection_path
        return lambda budget: self._send("POST", path, budget, event)

    def _renewed(self, lease: Json | None) -> Json:
        now = _now()
        spec = dict(lease.get("spec") or {}) if lease else {}
        if spec.get("holderIdentity") != self._identity:
            transitions = spec.get("leaseTransitions", 0) + 1 if lease else 0
            spec.update(
                holderIdentity=self._identity, acquireTime=now, leaseTransitions=transitions
            )
        return spec | {"leaseDurationSeconds": self._duration, "renewTime": now}

    async def _read(self, budget: Budget) -> Json | None:
        try:
            lease = await self._send("GET", self._address.path(), budget)
        except Failure as failure:
            if failure.meaning is Meaning.ABSENT:
                return None
            raise
        self._observe(lease)
        return lease

    def _observe(self, lease: Json) -> None:
        spec = lease.get("spec") or {}
        if spec != self._observed:
            self._observed, self._observed_at = spec, time.monotonic()

    async def _send(self, method: str, path: str, budget: Budget, body: Json | None = None) -> Json:
        try:
            done = await exchange(
                self._adapter, self._address, method, path, budget(), body, resend=False
            )
        except Exception as error:
            # For a write, the client's error is behind an OutcomeUnknown.
            cause = error if method == "GET" else error.__cause__ or error
            raise Failure(type(cause).__name__) from None
        if done.meaning is Meaning.DONE:
            return done.body
        status = done.reply.status
        explanation = done.body.get("message", "") if status in (403, 404) else ""
        retry_after = done.retry_after if done.meaning is Meaning.WAIT else 0
        raise Failure(f"HTTP {status} {explanation}".strip(), done.meaning, status, retry_after)


def _now() -> str:
    # Always with a fraction: the server rejects a MicroTime that has none.
    return datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
