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
from kconflict._transport.requester import Exchange, exchange

# Gives the timeout for the next request, which shrinks as the caller's deadline comes closer.
NextTimeout = Callable[[], float]


@dataclass(eq=False)
class LeaseRequestFailed(Exception):
    """A request for the Lease or its Event was refused, or got no usable answer."""

    reason: str  # Safe to log: it has neither the reply's headers nor its body.
    meaning: Meaning = Meaning.UNKNOWN
    status: int = 0  # The HTTP status is 0 if no answer came.
    retry_after: float = 0  # A busy server has asked for a pause of so many seconds.

    @property
    def is_lost_race(self) -> bool:
        return self.meaning in (Meaning.READ_AGAIN, Meaning.ABSENT)

    @property
    def is_busy(self) -> bool:
        return self.meaning is Meaning.WAIT

    @property
    def is_lasting(self) -> bool:
        """Whether this is a refusal that time will not cure, such as a 403."""
        return self.meaning is Meaning.REFUSED and 400 <= self.status <= 499 and self.status != 408


class Lease:
    """One candidate's view of the Lease object, and the requests that read and write it."""

    def __init__(self, adapter: Adapter, address: Address, identity: str, duration: float) -> None:
        # A write in our name was sent, whatever became of it, so there is something to release.
        self.may_hold = False
        self._adapter = adapter
        self._address = address
        self._identity = identity
        self._duration = math.ceil(duration)  # A Lease holds whole seconds.
        # The Lease as we last wrote it, if we know of nothing since. It saves a read.
        self._ours: Json | None = None
        # The latest spec, and when we first saw it. Another's lease expires from then.
        self._observed: Json = {}
        self._observed_at = -math.inf

    @property
    def holder(self) -> str | None:
        return self._observed.get("holderIdentity") or None

    @property
    def free_in(self) -> float:
        """Seconds until another holder's lease expires, by our clock and not its timestamps."""
        if self.holder in (None, self._identity):
            return 0
        duration: int = self._observed.get("leaseDurationSeconds") or self._duration
        return max(0, self._observed_at + duration - time.monotonic())

    async def claim(self, timeout: NextTimeout) -> float | None:
        """Take or renew the Lease. Return when the write was sent, or None if another holds it.

        Raises `LeaseRequestFailed`, for a lost race too.
        """
        lease, self._ours = self._ours, None
        if lease is None:
            lease = await self._read(timeout)
        # Wait even if the Lease was deleted: its holder does not know that yet, and still leads.
        if self.free_in > 0:
            return None
        spec, address = self._renewed(lease), self._address
        self.may_hold = True
        sent = time.monotonic()
        if lease is None:
            body = {"metadata": {"name": address.name}, "spec": spec}
            self._ours = await self._send("POST", address.collection_path, timeout, body)
        else:
            self._ours = await self._send("PUT", address.path(), timeout, {**lease, "spec": spec})
        self._observe(self._ours)
        return sent

    async def release(self, timeout: NextTimeout) -> None:
        """Free the Lease if we hold it, so that a standby can take it at once."""
        self._ours = None
        lease = await self._read(timeout)
        if lease is not None and self.holder == self._identity:
            now = _now()
            spec = lease["spec"] | {
                "holderIdentity": "",
                "leaseDurationSeconds": 1,
                "acquireTime": now,
                "renewTime": now,
            }
            await self._send("PUT", self._address.path(), timeout, {**lease, "spec": spec})
        self.may_hold = False

    def announcement(self) -> Callable[[NextTimeout], Awaitable[object]]:
        """Return a call that posts the "became leader" Event for the Lease just acquired."""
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
        return lambda timeout: self._send("POST", path, timeout, event)

    def _renewed(self, lease: Json | None) -> Json:
        """Return the spec that takes or renews `lease`."""
        now = _now()
        spec = dict(lease.get("spec") or {}) if lease else {}
        if spec.get("holderIdentity") != self._identity:
            transitions = spec.get("leaseTransitions", 0) + 1 if lease else 0
            spec.update(
                holderIdentity=self._identity, acquireTime=now, leaseTransitions=transitions
            )
        return spec | {"leaseDurationSeconds": self._duration, "renewTime": now}

    async def _read(self, timeout: NextTimeout) -> Json | None:
        """Read and observe the Lease. Return None if it does not exist."""
        try:
            lease = await self._send("GET", self._address.path(), timeout)
        except LeaseRequestFailed as failure:
            if failure.meaning is Meaning.ABSENT:
                return None
            raise
        self._observe(lease)
        return lease

    def _observe(self, lease: Json) -> None:
        """Restart the expiry clock if the spec has changed."""
        spec = lease.get("spec") or {}
        if spec != self._observed:
            self._observed, self._observed_at = spec, time.monotonic()

    async def _send(
        self, method: str, path: str, timeout: NextTimeout, body: Json | None = None
    ) -> Json:
        """Send one request and return its body. Raise `LeaseRequestFailed` for any failure."""
        try:
            done = await exchange(
                self._adapter, self._address, method, path, timeout(), body, resend=False
            )
        except Exception as error:
            # For a write, the client's error is behind an OutcomeUnknown.
            cause = error if method == "GET" else error.__cause__ or error
            raise LeaseRequestFailed(type(cause).__name__) from None
        return _body_of(done)


def _body_of(done: Exchange) -> Json:
    if done.meaning is Meaning.DONE:
        return done.body
    status = done.reply.status
    explanation = done.body.get("message", "") if status in (403, 404) else ""
    retry_after = done.retry_after if done.meaning is Meaning.WAIT else 0
    reason = f"HTTP {status} {explanation}".strip()
    raise LeaseRequestFailed(reason, done.meaning, status, retry_after)


def _now() -> str:
    # Always with a fraction: the server rejects a MicroTime that has none.
    return datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
