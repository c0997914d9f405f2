"""Send the edits that are queued for one object in one patch.

The writer who has the turn is the host. It offers each writer behind it a seat, with the object
as the edits so far have left it. Each runs its own edit, and waits for the batch's verdict. Until
then nothing that it has found out is final, as it rests on edits that may yet be taken back.
"""

import asyncio
import threading
from collections.abc import Iterator
from typing import Any

from kconflict._errors import OutcomeUnknown
from kconflict._json.encode import Json, go_json
from kconflict._retry import Again
from kconflict._transport.answers import Meaning
from kconflict._transport.requester import Exchange
from kconflict._writes.call import Call, Ending
from kconflict._writes.change import Change
from kconflict._writes.operations.patch import Edit, Patch, plan
from kconflict._writes.result import Outcome
from kconflict._writes.stored import Stored

# How long the host waits for one edit. That edit may need a lock which another member holds.
_LONGEST_EDIT = 5.0

# None: the edits count for nothing, and are to run again.
Verdict = Ending | Again | OutcomeUnknown | None


class Seat:
    """One writer's part in one batch."""

    def __init__(self, batch: "Batch", call: Call, offered: Stored) -> None:
        self.batch, self.call, self.offered = batch, call, offered
        self.result: Change | Exception | None = None
        self.verdict: Verdict = None
        self.has_verdict = False
        # Taken once: by the host to send the edit, or by its writer to take it back.
        self._claim = threading.Lock()

    def claim(self) -> bool:
        return self._claim.acquire(blocking=False)

    def tell(self, verdict: Verdict) -> None:
        if not self.has_verdict:
            self.verdict, self.has_verdict = verdict, True
            self.call.turn.gate.wake()

    @property
    def is_open(self) -> bool:
        return self.result is None and not self.has_verdict

    def is_answered(self) -> bool:
        return not self.is_open or self.call.turn.is_gone

    @property
    def edit(self) -> Change | None:
        return self.result if isinstance(self.result, Change) and self.result.operations else None

    def ending(self) -> Ending | Again | None:
        verdict, result, host = self.verdict, self.result, self.batch.host
        if verdict is None or result is None:
            return None
        if isinstance(verdict, Again):
            self.call.retries.rivals |= host.retries.rivals
            return verdict._replace(at_once=self.call is not host)  # The host backs off for all.
        if isinstance(result, Exception):
            raise result
        if isinstance(verdict, OutcomeUnknown):
            raise OutcomeUnknown(*verdict.args) from verdict.__cause__
        return verdict if self.was_made(verdict) else Ending(Outcome.UNCHANGED, verdict.stored)

    def was_made(self, ending: Ending) -> bool:
        edit, written = self.edit, ending.stored
        return bool(edit and written and edit.was_made(self.batch.wanted, written.json))


async def as_guest(call: Call, edit: Edit, seat: Seat) -> Ending | Again | None:
    """None: try again, within the same attempt."""
    batch = seat.batch

    def is_over() -> bool:
        return seat.has_verdict or batch.is_abandoned

    try:
        try:
            call.pin(seat.offered)
            seat.result = await plan(call, edit, seat.offered)
        except Exception as error:
            if _can_decode(call, seat.offered):
                seat.result = error
            else:  # An earlier edit has a value that the server has yet to convert, as `cpu: 2`.
                seat.tell(None)
        batch.host.turn.gate.wake()
        await call.turn.wait(is_over, call.deadline.remaining)
    finally:
        is_withdrawn = seat.claim()
    if not is_withdrawn:
        await call.turn.wait(is_over, call.requester.write_timeout + 1)
    if not seat.has_verdict:
        seat.tell(None if is_withdrawn else _unanswered(call))
    return seat.ending()


def _can_decode(call: Call, offered: Stored) -> bool:
    try:
        call.client.decode(offered.content)
    except Exception:
        return False
    return True


def _unanswered(call: Call) -> OutcomeUnknown:
    return OutcomeUnknown(
        f"This edit of {call.address} was sent by another call, which got no answer to it in time, "
        "so it may or may not have been applied. Read the object before you write it again."
    )


class Batch:
    def __init__(self, host: Call, stored: Stored) -> None:
        self.host = host
        self.wanted: Json = stored.json
        self._stored = stored
        self._seats: list[Seat] = []
        self._sending: asyncio.Future[Any] | None = None

    @property
    def is_abandoned(self) -> bool:
        return self._sending.done() if self._sending else self.host.turn.is_gone

    async def run(self, own: Change) -> Ending | Again | None:
        """Gather the edits behind the host's own, and send them. None: try again."""
        self._seats.append(seat := Seat(self, self.host, self._stored))
        seat.result, self.wanted = own, own.after
        is_sealed = False
        try:
            await self._gather()
            is_sealed = self._seal()
        finally:
            if not is_sealed:
                self._tell(None)
        if not is_sealed:
            return None
        if self.host.client.adapter.is_async:
            # Cancelling the host must not cut off the others' write.
            self._sending = asyncio.ensure_future(self._send())
            busy = await asyncio.shield(self._sending)
        else:
            busy = await self._send()
        if busy and not await self.host.requester.waited_out(busy):
            raise busy.error()
        return seat.ending()

    async def _gather(self) -> None:
        host, offer = self.host, self._stored
        for guest in guests_of(host):
            if self.wanted is not offer.json:
                offer = Stored(go_json(self.wanted), self.wanted)
            self._seats.append(seat := Seat(self, guest, offer))
            guest.seat = seat
            guest.turn.gate.wake()
            patience = min(host.deadline.remaining / 2, _LONGEST_EDIT)
            if not await host.turn.wait(seat.is_answered, patience) or seat.has_verdict:
                self._seats.pop().tell(None)
                return  # Those behind it keep their order.
            if seat.result is None:
                self._seats.pop().tell(None)
            elif seat.edit:
                self.wanted = seat.edit.after

    def _seal(self) -> bool:
        """From here on no edit can be taken back. False if one has been."""
        held = [(seat.claim() and is_waiting(seat.call)) or not seat.edit for seat in self._seats]
        return all(held)

    async def _send(self) -> Exchange | None:
        """Tell everyone the verdict. Returns the answer, if it is that of a busy server."""
        change = Change.between(self._stored.json, self.wanted)
        if not change.operations:
            self._conclude(Ending(Outcome.UNCHANGED, self._stored))
            return None
        scopes = [seat.call.scope for seat in self._seats if seat.call.scope]
        scope = frozenset().union(*scopes) if len(scopes) == len(self._seats) else None
        patch, done = Patch(self.host, self._stored, change, scope), None
        try:
            done = await patch.send(self.host.requester.write_once)
            if done.meaning is Meaning.WAIT:
                self._tell(None)  # Or one that times out during the wait could not be left out.
                return done
            self._conclude(await patch.conclude(done))
        except OutcomeUnknown as error:
            self._tell(error)
        except Exception:
            if done is None or done.meaning in (Meaning.DONE, Meaning.UNKNOWN):
                raise  # From a signal handler, say. The edits may be written, so none runs again.
            self._split()
        return None

    def _conclude(self, verdict: Verdict) -> None:
        if (
            isinstance(verdict, Ending)
            and verdict.outcome is Outcome.UNCHANGED
            and any(seat.was_made(verdict) for seat in self._seats)
        ):
            self._split()  # They undo each other. Apart, each really is written.
        self._tell(verdict)

    def _split(self) -> None:
        """Halve the batch, until the edit that the server refuses is alone and gets the error."""
        for seat in self._seats:
            seat.call.batch_size = len(self._seats) // 2
        self._tell(None)

    def _tell(self, verdict: Verdict) -> None:
        for seat in self._seats:
            seat.tell(verdict)
        self._seats = []  # They refer back to this batch.


def has_guests(host: Call) -> bool:
    return host.batch_size > 1 and is_waiting(host) and any(guests_of(host))


def guests_of(host: Call) -> Iterator[Call]:
    """The writers next in line whose edits can go out with the host's."""
    room = host.batch_size - 1
    for guest in host.turn.behind():
        if room < 1 or guest.batch_size < 2 or guest.route != host.route:
            return
        if guest.requester.write_timeout > host.requester.write_timeout:
            return  # Or the host would cut its write short.
        if is_waiting(guest):
            room -= 1
            yield guest


def is_waiting(call: Call) -> bool:
    return not (call.turn.is_gone or call.turn.gate.is_cancelled) and call.deadline.remaining > 0
