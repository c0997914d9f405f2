"""One method call of a ref: its options, its turn, its attempts, and the uid that it pins."""

import logging
import math
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from kconflict import _checks, _telemetry
from kconflict._address import Address
from kconflict._clients.base import BoundClient
from kconflict._concurrency import run_sync
from kconflict._errors import ObjectReplaced
from kconflict._follow_up import table
from kconflict._own_log import log
from kconflict._retry import Again, Deadline, Policy, Retries
from kconflict._transport import discovery
from kconflict._transport.answers import Meaning
from kconflict._transport.requester import Exchange, Requester
from kconflict._writes import seen
from kconflict._writes.queue import Turn
from kconflict._writes.result import Outcome, WriteResult
from kconflict._writes.rivals import rivals_between
from kconflict._writes.scope import parse_scope
from kconflict._writes.stored import Stored

if TYPE_CHECKING:
    from kconflict._writes.operations.combine import Seat


@dataclass(frozen=True, slots=True, repr=False)
class Options:
    timeout: float | None
    attempts: int | None
    max_wait: float
    uid: str | None
    scope: object = None
    seen: object = None
    combine: bool = False


class Ending(NamedTuple):
    outcome: Outcome
    stored: Stored | None


class Operation(NamedTuple):
    name: str
    attempt: Callable[["Call"], Awaitable[Ending | Again]]
    subresource: str | None = ""  # What it writes. None: whatever the ref reads.
    gone_is_fine: bool = False
    finds_the_status: bool = False  # It also writes a status that has no subresource.


class Gone(Exception):
    """The pinned object is no more. Unlike the `error` in it, no user's code can raise this."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class Call:
    address: Address
    subresource: str
    retries: Retries
    turn: Turn

    def __init__(self, client: BoundClient, options: Options) -> None:
        if options.uid is not None:
            _checks.text("uid", options.uid)
        if not isinstance(options.combine, bool):
            raise TypeError(f"combine must be True or False, not {type(options.combine).__name__}.")
        self.client = client
        self.deadline = Deadline(Policy(options.timeout, options.attempts, options.max_wait))
        self.requester = Requester(client.adapter, self.deadline)
        self.uid = self.given_uid = options.uid or client.uid
        self.scope = parse_scope(options.scope)
        self.can_test_scope = True
        self.has_inline_status = False
        self.seen: Stored | None = None
        self.seat: Seat | None = None  # In another writer's batch.
        self.batch_size = math.inf if options.combine else 1
        self._seen = options.seen.object if isinstance(options.seen, WriteResult) else options.seen
        self.denials: list[object] = []
        self._last_read: Stored | None = None

    @property
    def route(self) -> Hashable:
        """Edits can share a patch only if this is the same."""
        return (
            self.client.adapter.sender,
            self.address.version,
            self.address.subresource,
            self.subresource,
        )

    async def write(self, operation: Operation) -> WriteResult[Any]:
        with await self._begin(operation.name) as span:
            self.subresource = _subresource(operation, self.address)
            if operation.finds_the_status and discovery.is_known_to_lack_status(self.address):
                self.write_status_inline()
            if self._seen is not None:
                self.uid = await seen.checked_uid(
                    self._seen, self.address, self.uid, self.requester
                )
                self.seen = seen.as_stored(self._seen, self.address)
            # Up to `timeout` for all else, as long again for a write, and then one short read.
            lasts = 2 * self.requester.write_timeout + self.deadline.remaining
            self.turn = Turn(
                self, self.address.identity, lasts, is_async=self.client.adapter.is_async
            )
            self.turn.work = self._in_turn(operation)
            outcome, stored = await self.turn.work
            if not self.client.adapter.dry_run:
                table.wrote(self.address, self.subresource)
            span.ended(outcome.value)
            return WriteResult(stored and self._decoded(stored), outcome, self.retries.attempts)

    async def get(self) -> Any:
        """Outside the queue, so that it works inside a `mutate` too."""
        with await self._begin("get"):
            try:
                stored = await self.read()
            except Gone as gone:
                error = gone.error
            else:
                table.read(self.address)
                return self.client.decode(stored.content)
            raise error

    async def read(self) -> Stored:
        """The pinned object as it is now. Pins it, if nothing is pinned."""
        path = self.address.path(self.address.subresource)
        stored = self.stored(await self.requester.read(self.address, path))
        self.pin(stored)
        if self._last_read is not None:
            self.retries.rivals |= rivals_between(self._last_read.json, stored.json)
        self._last_read = stored
        return stored

    def stored(self, done: Exchange) -> Stored:
        """The object in an answer. Raises if there is none."""
        if done.meaning is Meaning.DONE:
            return Stored(done.reply.content, done.body)
        raise self.failure(done)

    def failure(self, done: Exchange) -> Exception:
        if done.meaning is Meaning.ABSENT:
            return Gone(done.error())
        if done.reply.status == 404:
            discovery.forget(self.address)  # Its CRD may be back under another plural or scope.
        return done.error()

    def pin(self, stored: Stored) -> None:
        if self.uid not in (None, stored.uid):
            message = (
                f"{self.address} was deleted and created again: its uid is {stored.uid}, not "
                f"{self.uid}. Nothing was written. Reconcile the new object from the start."
            )
            raise Gone(ObjectReplaced(message))
        self.uid = stored.uid

    def write_status_inline(self, inline: bool = True) -> None:
        self.subresource, self.has_inline_status = "" if inline else "status", inline

    def unpin(self) -> None:
        self.uid = self._last_read = None

    async def wait_for_turn(self) -> None:
        self.turn.join()
        if self.turn.is_first:
            return
        if self.scope is None:
            self.seen = None  # The writer ahead is about to outdate it.
        if not await self.turn.wait(self._can_go_on, self.deadline.remaining):
            ahead = "other writes from this process were still ahead of it"
            raise self.retries.exhausted(self.retries.waiting_for or ahead)

    def _can_go_on(self) -> bool:
        return (self.seat is not None and self.seat.is_open) or self.turn.is_first

    async def _begin(self, name: str) -> _telemetry.Operation:
        address = await self.client.locate(self.requester.timeout)
        if not address.plural:
            address = await discovery.with_plural(self.requester, address)
        self.address = address
        subject = {"k8s.namespace.name": address.namespace, "kconflict.name": address.name}
        span = _telemetry.Operation(name, subject, address.resource)
        self.retries = Retries(self.deadline, span, address)
        return span

    async def _in_turn(self, operation: Operation) -> Ending:
        async def attempt() -> Ending | Again:
            await self.wait_for_turn()
            self.retries.begin_attempt()
            return await operation.attempt(self)

        try:
            if self.client.adapter.is_async:
                return cast(Ending, await self.retries.run_async(attempt))
            return cast(Ending, self.retries.run(lambda: run_sync(attempt())))
        except Gone as gone:
            error = gone.error
        finally:
            self.turn.leave()
            self.seat = None
        if not operation.gone_is_fine:
            raise error  # Out here, so that it gets no context.
        return Ending(Outcome.GONE, None)

    def _decoded(self, stored: Stored) -> Any:
        try:
            return self.client.decode(stored.content)
        except Exception:
            # Raising would report a write that has happened as one that failed.
            log(
                logging.WARNING,
                "The client's model rejects the result; returning a dict",
                target=str(self.address),
            )
            return stored.json


def _subresource(operation: Operation, address: Address) -> str:
    if operation.subresource is None:
        return address.subresource
    if address.subresource not in ("", operation.subresource):
        raise TypeError(
            f"This ref reads /{address.subresource}, which only supports update(). Make another "
            "ref from the call that reads the object itself."
        )
    return operation.subresource
