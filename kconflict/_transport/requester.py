"""Send requests: `exchange` sends one, and a `Requester` repeats those that have done nothing."""

import asyncio
import json
import math
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass

from kconflict._address import Address
from kconflict._clients.base import Adapter, Reply, Request
from kconflict._clients.seams import IN_REF
from kconflict._concurrency import sleep
from kconflict._errors import OutcomeUnknown
from kconflict._json.encode import Json, go_json, go_json_patch
from kconflict._retry import Deadline
from kconflict._transport.answers import Meaning, meaning
from kconflict._transport.redact import redacted

# What a write sends. For a PATCH, a list is a JSON patch, and an object a manifest to apply.
Body = Json | list[Json]

_SHORTEST_REQUEST = 1.0
_LONGEST_REQUEST = 300.0
_LONGEST_FIRST_READ = 5.0
_SHORTEST_WAIT = 0.05  # In seconds. It applies even after `Retry-After: 0`.
# Only this warning is passed on. Others, such as a webhook's, may quote the object.
_UNKNOWN_FIELD = re.compile(r'unknown field \\"((?:[^"\\]|\\\\)*+)\\"')


@dataclass(frozen=True, slots=True, repr=False)
class Exchange:
    """A request, its reply, and what that reply means."""

    adapter: Adapter
    address: Address | None
    request: Request
    reply: Reply
    body: Json  # Empty if the reply holds no JSON object.
    meaning: Meaning
    # The object as last seen, so that its values can be removed from errors.
    last_seen: Json | None

    @property
    def retry_after(self) -> float:
        seconds = self.reply.headers.get("Retry-After", "").strip()
        return float(seconds) if seconds.replace(".", "", 1).isdecimal() else 1

    @property
    def unknown_fields(self) -> list[str]:
        """The fields that the server says it has dropped."""
        warnings = (text for name, text in self.reply.headers.items() if name.lower() == "warning")
        return _UNKNOWN_FIELD.findall(", ".join(warnings))

    def error(self) -> Exception:
        """Return a new exception for a failed request: the client's own, or `OutcomeUnknown`."""
        error: Exception
        if self.reply.status < 300:
            error = ValueError(
                "The answer is no Kubernetes object. Is a proxy or a login page in the way?"
            )
        elif self.meaning in (Meaning.READ_AGAIN, Meaning.ABSENT, Meaning.WAIT):
            error = self.adapter.error(self.request, self.reply)  # These answers quote nothing.
        else:
            documents = [json.loads(self.request.content or "null"), self.last_seen]
            reply = redacted(self.reply, self.body, self.address, documents)
            error = self.adapter.error(self.request, reply)
        if self.meaning is Meaning.UNKNOWN:
            return _unknown(self.request, self.address, f"HTTP {self.reply.status}", error)
        return error


async def exchange(
    adapter: Adapter,
    address: Address | None,
    method: str,
    path: str,
    timeout: float,
    body: Body | None = None,
    query: Mapping[str, str] | None = None,
    *,
    resend: bool = True,
    last_seen: Json | None = None,
) -> Exchange:
    """Send one request, with the client's timeout and dry run, and work out its answer's meaning.

    This raises only if no answer came: `OutcomeUnknown` for a write, else the client's error.
    """
    timeout, query = min(timeout, float(adapter.own_timeout or math.inf)), query or {}
    if adapter.dry_run and method == "DELETE" and isinstance(body, dict):
        body = body | {"dryRun": ["All"]}  # The server ignores a DELETE's query if there is a body.
    elif adapter.dry_run and method != "GET":
        query = {**query, "dryRun": "All"}
    request = Request(method, path, timeout, *_encoded(method, body), query, resend)
    IN_REF.set(True)
    try:
        reply = await _send(adapter, request)
    except Exception as error:
        if request.is_read:
            raise
        raise _unknown(request, address, type(error).__name__, error) from error
    finally:
        IN_REF.set(False)
    try:
        answer = json.loads(reply.content)
    except ValueError:
        answer = None
    answer = answer if isinstance(answer, dict) else {}
    means = meaning(method, reply.status, answer, address)
    return Exchange(adapter, address, request, reply, answer, means, last_seen)


def _encoded(method: str, body: Body | None) -> tuple[bytes | None, str]:
    if isinstance(body, list):
        return go_json_patch(body), "application/json-patch+json"
    content = None if body is None else go_json(body)
    return content, "application/apply-patch+yaml" if method == "PATCH" else "application/json"


async def _send(adapter: Adapter, request: Request) -> Reply:
    if not adapter.is_async:
        return await adapter.send(request)
    # Bound the whole request. The client's own timeout may start anew for each read or retry.
    try:
        async with asyncio.timeout(request.timeout + 0.1):
            return await adapter.send(request)
    except TimeoutError as error:
        error.add_note(f"{request.method} {request.path} got no answer in time.")
        raise


def _unknown(
    request: Request, address: Address | None, why: str, cause: Exception
) -> OutcomeUnknown:
    error = OutcomeUnknown(
        f"The {request.method} of {address} got no usable answer ({why}), so it may or may not "
        "have been applied. Read the object before you write it again."
    )
    error.__cause__ = cause
    return error


class Requester:
    """Sends the requests of one call, within that call's deadline.

    It repeats a request only if that has done nothing: the server was busy, or a read hung.
    """

    def __init__(self, adapter: Adapter, deadline: Deadline) -> None:
        self.adapter = adapter
        self.deadline = deadline
        self.last_seen: Json | None = None  # The object that the next write starts from.
        self._waits = 0  # How often the server was busy.

    @property
    def timeout(self) -> float:
        """The timeout for a request that is not repeated."""
        return _bounded(self.deadline.remaining)

    @property
    def write_timeout(self) -> float:
        """The timeout for a write: all of the call's, as a cut-off write has an unknown outcome."""
        return _bounded(self.deadline.policy.timeout or math.inf)

    async def read(self, address: Address | None, path: str) -> Exchange:
        while await self.waited_out(done := await self._read(address, path)):
            pass
        return done

    async def write(
        self, address: Address, method: str, path: str, body: Body, **query: str
    ) -> Exchange:
        while True:
            done = await self.write_once(address, method, path, body, **query)
            if not await self.waited_out(done):
                return done

    async def write_once(
        self, address: Address, method: str, path: str, body: Body, **query: str
    ) -> Exchange:
        timeout = self.write_timeout
        return await exchange(
            self.adapter, address, method, path, timeout, body, query, last_seen=self.last_seen
        )

    async def waited_out(self, done: Exchange) -> bool:
        """Wait as long as a busy server asks. Return False if it is not busy, or time is short."""
        if done.meaning is not Meaning.WAIT:
            return False
        self._waits += 1
        seconds = self.deadline.allow_wait(max(done.retry_after, _SHORTEST_WAIT), self._waits)
        if seconds is not None:
            await sleep(seconds, is_async=self.adapter.is_async)
        return seconds is not None

    async def _read(self, address: Address | None, path: str) -> Exchange:
        """Send a GET, and send it again if it hangs.

        A connection can die silently. The client drops one that has timed out, and takes another.
        """
        patience = min(self.deadline.remaining / 4, _LONGEST_FIRST_READ)
        while True:
            left = min(self.deadline.remaining, _LONGEST_REQUEST)
            is_last = left <= max(2 * patience, _SHORTEST_REQUEST)
            timeout = _bounded(left) if is_last else patience
            began = time.monotonic()
            try:
                return await exchange(self.adapter, address, "GET", path, timeout)
            except Exception:
                if is_last or time.monotonic() - began < 0.9 * timeout:
                    raise
            patience *= 2  # Double the timeout, in case the server is only slow.


def _bounded(seconds: float) -> float:
    """Clamp `seconds` to the range that is allowed for one request."""
    return min(max(seconds, _SHORTEST_REQUEST), _LONGEST_REQUEST)
