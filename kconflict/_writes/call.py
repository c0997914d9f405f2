"""Run one method call of a ref: its deadline, its turn, its attempts, and the uid that it pins.

An `Operation` says what one attempt does, and `Call` runs the attempts of any operation.
"""

import functools
import json
import logging
from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any, NamedTuple

from kconflict import _telemetry, _validate
from kconflict._address import Address
from kconflict._clients.base import BoundClient, Decode
from kconflict._clients.seams import MOMENTS
from kconflict._concurrency import BoundedMap
from kconflict._errors import ObjectReplaced
from kconflict._follow_up import traffic
from kconflict._json.diff import Change, Path
from kconflict._json.encode import Json
from kconflict._own_log import log
from kconflict._retry import Deadline, Retries, RetryNeeded, RetryPolicy
from kconflict._transport import discovery
from kconflict._transport.answers import Meaning
from kconflict._transport.requester import Exchange, Requester
from kconflict._writes.queue import QueueTicket
from kconflict._writes.result import Outcome, WriteResult, decoded_on_demand
from kconflict._writes.rivals import is_only_the_status, rivals_behind

# The revisions that dry runs have returned. Such an object has an edit that was never stored, under
# a version that was, so it must not be used as `seen`.
_dry_run_results = BoundedMap[int, None](10_000)


class ServerObject(NamedTuple):
    """An object as the server holds it, including the fields that the client does not know."""

    content: bytes  # The raw JSON, from which a copy is decoded for the user's code.
    json: Json  # The parsed JSON. It is shared, so it must not be edited.
    is_seen: bool = False  # Whether it comes from the caller's `seen`, and not from a read.

    @property
    def metadata(self) -> Json:
        return self.json["metadata"]  # type: ignore[no-any-return]

    @property
    def uid(self) -> str | None:
        return self.metadata.get("uid")

    @property
    def version(self) -> str:
        return self.metadata["resourceVersion"]  # type: ignore[no-any-return]

    @property
    def owners(self) -> list[Json]:
        return self.metadata.get("managedFields") or []

    @property
    def revision(self) -> int:
        return hash((self.uid, self.metadata.get("resourceVersion")))

    @property
    def may_be_from_a_dry_run(self) -> bool:
        return self.revision in _dry_run_results

    @property
    def is_terminating(self) -> bool:
        return "deletionTimestamp" in self.metadata

    @property
    def holds(self) -> list[str]:
        """Descriptions of what keeps the object in existence after it is deleted."""
        finalizers = self.metadata.get("finalizers") or []
        if self.json.get("kind") == "Namespace":
            finalizers = [*finalizers, *self.json.get("spec", {}).get("finalizers", ())]
        holds = [f"the finalizer {name}" for name in finalizers]
        if seconds := self.metadata.get("deletionGracePeriodSeconds"):
            holds.append(f"a grace period of {seconds} s")
        return holds

    def __repr__(self) -> str:
        return "ServerObject(...)"  # Show no contents, as it may be a Secret.


class Finished(NamedTuple):
    """The result of an attempt that has completed the operation."""

    outcome: Outcome
    stored: ServerObject | None  # The object as it was last seen, or None if it was gone.


class StartOver:
    """The result of an attempt that must begin again, though no rival is to blame.

    Nothing was written, and it does not count against the limit on attempts.
    """


AttemptResult = Finished | RetryNeeded | StartOver


class Operation(ABC):
    """What one method of a ref does to its object. An instance serves a single call."""

    name: str  # The name of the ref's method.
    subresource = ""  # The subresource that it writes, or "" for the object itself.
    gone_is_fine = False  # Whether a missing object gives the outcome `gone` in place of an error.
    call: "Call"

    async def begin(self, call: "Call") -> None:
        """Prepare for the call, once its address is known and before it joins the queue."""
        self.call = call
        if call.address.subresource not in ("", self.subresource):
            raise TypeError(
                f"This ref reads /{call.address.subresource}, which only supports update(). Make "
                "another ref from the call that reads the object itself."
            )

    @abstractmethod
    async def attempt(self) -> AttemptResult:
        """Read and write once."""

    def may_go_early(self) -> bool:
        """Return whether there is something to do before the call is first in the queue."""
        return False

    def end(self) -> None:  # noqa: B027
        """Clean up, however the call has ended."""


class Gone(Exception):
    """Raised internally when the pinned object no longer exists. `error` is what the user gets.

    It is a class of its own, so that a 404 from the user's callback is not mistaken for it.
    """

    def __init__(self, error: Exception) -> None:
        self.error = error


class Call:
    """The state that every operation needs, from the user's call of a method to its result."""

    # These three are set only once the object is located, which can take a request.
    address: Address
    retries: Retries
    ticket: QueueTicket[Operation]

    def __init__(
        self,
        client: BoundClient,
        timeout: float | None,
        attempts: int | None,
        max_wait: float,
        uid: str | None,
    ) -> None:
        if uid is not None:
            _validate.text("uid", uid)
        self.client = client
        self.deadline = Deadline(RetryPolicy(timeout, attempts, max_wait))
        self.requester = Requester(client.adapter, self.deadline)
        self.given_uid = uid or client.uid  # The uid that the user has asked for, if any.
        self.uid = self.given_uid  # The pinned uid: the given one, or else the first that is read.
        self.has_waited = False  # Whether another writer was ahead of this call in the queue.
        self.contested: Collection[Path] = ()  # The fields that the last refused write touched.
        self._last_read: ServerObject | None = None

    async def write(self, operation: Operation) -> WriteResult[Any]:
        began = next(MOMENTS)
        await self._locate()
        with self._open_span(operation.name) as span:
            await operation.begin(self)
            # The longest that this call can hold its turn: its timeout, as long again for a write,
            # and then one more read.
            lasts = 2 * self.requester.write_timeout + self.deadline.remaining
            self.ticket = QueueTicket(
                operation, self.address.identity, lasts, is_async=self.client.adapter.is_async
            )
            work = self.ticket.work = self._run_attempts(operation)
            outcome, stored = await work
            if not self.client.adapter.dry_run:
                written = self.address._replace(subresource=operation.subresource)
                traffic.ref_wrote(written, began, stored and stored.json)
            elif stored is not None:
                _dry_run_results.put(stored.revision, None)
            span.ended(outcome.value)
            content = stored and stored.content
            decode = functools.partial(_decoded, self.client.decode, content, self.address)
            return decoded_on_demand(decode, outcome, self.retries.attempts)

    async def get(self) -> Any:
        """Read and decode the object. This skips the queue, so it works inside a `mutate` too."""
        await self._locate()
        with self._open_span("get"):
            try:
                stored = await self.read()
            except Gone as gone:
                error = gone.error
            else:
                return self.client.decode(stored.content)
            raise error

    async def read(self) -> ServerObject:
        """Read the object, and pin its uid. Raise `Gone` if it is missing or has another uid."""
        path = self.address.path(self.address.subresource)
        stored = self.object_in(await self.requester.read(self.address, path))
        self.pin(stored)
        if self._last_read is not None and self._last_read.uid == stored.uid:
            self._note_rivals(Change.between(self._last_read.json, stored.json))
        self._last_read, self.requester.last_seen = stored, stored.json
        return stored

    def object_in(self, done: Exchange) -> ServerObject:
        """Return the object in an answer, or raise if the request failed."""
        if done.meaning is Meaning.DONE:
            return ServerObject(done.reply.content, done.body)
        raise self.failure(done)

    def failure(self, done: Exchange) -> Exception:
        """Return the exception to raise for a failed request."""
        if done.meaning is Meaning.ABSENT:
            return Gone(done.error())
        if done.reply.status == 404:
            discovery.forget(self.address)  # The CRD may be back with another plural or scope.
        return done.error()

    def pin(self, stored: ServerObject) -> None:
        """Tie this call to the uid of `stored`. Raise `Gone` if it is tied to another."""
        if self.uid not in (None, stored.uid):
            message = (
                f"{self.address} was deleted and created again: its uid is {stored.uid}, not "
                f"{self.uid}. Nothing was written. Reconcile the new object from the start."
            )
            raise Gone(ObjectReplaced(message))
        self.uid = stored.uid

    def _note_rivals(self, between_reads: Change) -> None:
        self.retries.rivals |= rivals_behind(between_reads)
        # A rival who writes the same status fields as we do is treated as an ordinary writer.
        if is_only_the_status(between_reads, but_not=self.contested):
            self.retries.note_status_writer()

    async def _locate(self) -> None:
        address = await self.client.locate(self.requester.timeout)
        if address.kind and not address.plural:
            address = await discovery.with_plural(self.requester, address)
        self.address = address

    def _open_span(self, name: str) -> _telemetry.Span:
        """Create the call's span, and the `Retries` that reports its conflicts to that span."""
        address = self.address
        subject = {"k8s.namespace.name": address.namespace, "kconflict.name": address.name}
        span = _telemetry.Span(name, subject, address.resource)
        self.retries = Retries(self.deadline, span, address)
        return span

    async def _run_attempts(self, operation: Operation) -> Finished:
        async def attempt() -> Finished | RetryNeeded:
            await self._wait_for_turn(operation)
            self.retries.begin_attempt()
            while isinstance(result := await operation.attempt(), StartOver):
                if self.deadline.remaining <= 0:
                    raise self.retries.exhausted("the time ran out before its edit could be sent")
                await self._wait_for_turn(operation)
            return result

        try:
            return await self.retries.run(attempt, is_async=self.client.adapter.is_async)
        except Gone as gone:
            error = gone.error
        finally:
            self.ticket.leave()
            operation.end()
        if not operation.gone_is_fine:
            raise error  # Raise outside the `except` block, so that `Gone` is not its context.
        return Finished(Outcome.GONE, None)

    async def _wait_for_turn(self, operation: Operation) -> None:
        ticket = self.ticket
        ticket.join()
        if ticket.is_first:
            return
        self.has_waited = True
        timeout = self.deadline.remaining
        if not await ticket.wait(lambda: operation.may_go_early() or ticket.is_first, timeout):
            ahead = "other writes from this process were still ahead of it"
            raise self.retries.exhausted(self.retries.waiting_for or ahead)


def _decoded(decode: Decode, content: bytes | None, address: Address) -> Any:
    try:
        return content and decode(content)
    except Exception:
        # Do not raise, as that would report a successful write as a failure.
        message = "The client's model rejects the result; returning a dict"
        log(logging.WARNING, message, target=str(address))
        return content and json.loads(content)
