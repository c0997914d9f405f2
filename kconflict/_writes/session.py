"""One method call of a ref: its turn, its attempts, and the uid that it has pinned."""

import logging
import math
from collections.abc import Awaitable, Callable
from typing import Any

from kconflict import _checks, _streaks, _telemetry
from kconflict._address import Target
from kconflict._concurrency import resolved
from kconflict._errors import ObjectReplaced
from kconflict._json.encode import Json
from kconflict._own_log import log
from kconflict._recognise.classify import is_conflict
from kconflict._retry import Policy, Retries
from kconflict._transport.clients.base import Adapter, Request
from kconflict._transport.exchange import Stored, exchange, sleep
from kconflict._writes import queue
from kconflict._writes.result import Outcome, WriteResult
from kconflict._writes.rivals import rivals_between

# A request gets the time that is left, within these bounds. Without the lower one, a write sent
# just before the deadline would be cut off, and turn a clean give-up into an unknown outcome.
_SHORTEST_REQUEST = 1.0
_LONGEST_REQUEST = 300.0

Ending = tuple[Outcome, Stored | None]
Attempt = Callable[["Session"], Awaitable[Ending]]


class LostRace(Exception):
    """Asks for another attempt after `error`, which is not a stale conflict by itself."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class Session:
    def __init__(self, adapter: Adapter, target: Target, retries: Retries, uid: str | None) -> None:
        self.adapter = adapter
        self.target = target
        self.uid = uid
        self.rivals: set[str] = set()
        # What the server raised last, to tell it from an error that the user's code raises.
        self.failure: Exception | None = None
        self._retries = retries
        self._last_read: Stored | None = None

    async def request(
        self, method: str, path: str, body: Json | list[Json] | None = None
    ) -> Stored:
        timeout = _request_timeout(self._retries.remaining)
        try:
            return await exchange(self.adapter, self.target, Request(method, path, timeout, body))
        except Exception as error:
            self.failure = error
            raise

    async def read(self) -> Stored:
        stored = await self.request("GET", self.target.path(self.target.subresource))
        if self.uid is not None and stored.uid != self.uid:
            self.failure = ObjectReplaced(
                f"{self.target} was deleted and created again: its uid is {stored.uid}, not "
                f"{self.uid}. Nothing was written. Reconcile the new object from the start."
            )
            raise self.failure
        self.uid = stored.uid
        if self._last_read is not None:
            self.rivals |= rivals_between(self._last_read.json, stored.json)
        self._last_read = stored
        return stored

    def unpin(self) -> None:
        self.uid = self._last_read = None


async def run(
    adapter: Adapter,
    name: str,
    attempt: Attempt,
    policy: Policy,
    uid: str | None,
) -> WriteResult[Any]:
    if uid is not None:
        _checks.text("uid", uid)
    target: Target = await resolved(adapter.locate(_request_timeout(policy.timeout or math.inf)))
    subject = {"k8s.namespace.name": target.namespace, "kconflict.name": target.name}
    with _telemetry.Operation(name, subject, target.resource) as operation:
        retries = Retries(policy, operation, str(target))
        turn = queue.Turn(target.identity, is_async=adapter.is_async)
        try:
            if not await turn.wait(retries.remaining):
                raise retries.exhausted("other writes from this process were still ahead of it")
            outcome, stored = await _until_done(
                Session(adapter, target, retries, uid), retries, attempt
            )
        finally:
            turn.leave()
        if outcome in (Outcome.CREATED, Outcome.UPDATED, Outcome.DELETED, Outcome.DELETING):
            _streaks.end_streaks(target.resource, target.namespace, target.name)
        operation.ended(outcome.value)
        return WriteResult(stored and _decoded(adapter, target, stored), outcome, retries.attempts)


def _request_timeout(remaining: float) -> float:
    return min(max(remaining, _SHORTEST_REQUEST), _LONGEST_REQUEST)


def _decoded(adapter: Adapter, target: Target, stored: Stored) -> Any:
    try:
        return adapter.decode(stored.content)
    except Exception:
        # Raising would report a write that has happened as one that failed.
        log(
            logging.WARNING,
            "The client's model rejects the result; returning a dict",
            target=str(target),
        )
        return stored.json


async def _until_done(session: Session, retries: Retries, attempt: Attempt) -> Ending:
    while True:
        retries.begin_attempt()
        try:
            return await attempt(session)
        except LostRace as race:
            conflict = race.error
        except Exception as error:
            if not is_conflict(error):
                raise
            conflict = error
        wait = retries.wait_after(conflict, tuple(sorted(session.rivals)))
        await sleep(session.adapter, wait)
