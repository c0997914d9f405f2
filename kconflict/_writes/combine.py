"""Send the edits that are queued for one object in one patch. Only this file knows of batches.

The writer who has the turn is the sender. It offers each writer behind it a slot, with the object
as the edits so far have left it. Each such member runs its own edit, and waits for the batch's
verdict. Until then nothing that it has found out is final, as it rests on edits that may yet be
taken back.

A batch holds up its first edits for the sake of its last, and each slot has a copy of the object.
So it is bounded in time and in bytes. Whoever does not fit waits for the next one.
"""

import asyncio
import math
import threading
import time
from collections.abc import Iterator

from kconflict._errors import OutcomeUnknown
from kconflict._json.diff import ABSENT, Change, resolve, same, steps
from kconflict._json.encode import Json, go_json
from kconflict._json.rebase import rebase
from kconflict._retry import RetryNeeded
from kconflict._transport.answers import Meaning
from kconflict._transport.requester import Exchange
from kconflict._writes.call import AttemptResult, Call, Finished, ServerObject, StartOver
from kconflict._writes.editor import Editor
from kconflict._writes.ignored import is_blank
from kconflict._writes.result import Outcome
from kconflict._writes.rivals import is_only_bookkeeping

_EDITING_PER_BATCH = 0.1  # A batch is sent once its edits have run for this many seconds.
# Seconds to wait for one edit, which may need a lock that another member holds.
_LONGEST_EDIT = 0.25
_MAX_BYTES = 4_000_000  # The limit on all the copies of the object that a batch hands out.

# The result of a batch. `StartOver` means that its edits are discarded and must run again.
Verdict = AttemptResult | OutcomeUnknown


class CombiningEditor(Editor):
    """An editor that shares one patch with the editors that are queued next to it."""

    slot: "BatchSlot | None" = None  # The latest slot that a sender has offered this editor.
    batch_size = math.inf  # The largest batch that this editor sends or joins. A failure halves it.
    # The result of an edit that finished too late for its batch. It is kept for reuse, as running
    # the edit again would take just as long.
    _late: Change | None = None
    edit_took = 0.0  # How many seconds the edit took when it last ran.

    def may_go_early(self) -> bool:
        return self.slot is not None and self.slot.is_open

    def end(self) -> None:
        self.slot = None  # Break the reference cycle.

    async def edit_once(self) -> AttemptResult:
        if self.slot and self.slot.is_open:
            return await self._edit_as_a_member(self.slot)
        # The slot was closed a moment ago, so wait again.
        if not self.call.ticket.is_first:
            return StartOver()
        return await super().edit_once()

    def take_seen(self) -> ServerObject | None:
        known = super().take_seen()
        # A batch starts from one shared read.
        return None if known and self._has_members else known

    async def plan(self, stored: ServerObject) -> Change:
        late, self._late = self._late, None
        if late and is_only_bookkeeping(Change.between(late.before, stored.json)):
            return Change.between(stored.json, rebase(stored.json, late.before, late.after))
        began = time.monotonic()
        try:
            return await super().plan(stored)
        finally:
            self.edit_took = time.monotonic() - began

    async def edit(self, stored: ServerObject) -> AttemptResult:
        change = await self.plan(stored)
        # Do not batch on a terminating object. It disappears with its last finalizer, and any later
        # edit in the patch would be lost.
        if self._has_members and not stored.is_terminating:
            return await Batch(self, stored).run(change)
        return await self.write(stored, change)

    @property
    def is_waiting(self) -> bool:
        """Whether this editor's caller still wants the edit."""
        ticket = self.call.ticket
        return not (ticket.is_gone or ticket.gate.is_cancelled) and self.call.deadline.remaining > 0

    def members(self) -> Iterator["CombiningEditor"]:
        """Yield the writers next in line whose edits can go out with this one."""
        room, route = self.batch_size - 1, self._route
        timeout = self.call.requester.write_timeout
        for other in self.call.ticket.behind():
            if room < 1 or not isinstance(other, CombiningEditor):
                return
            if other.batch_size < 2 or other._route != route:
                return
            if other.call.requester.write_timeout > timeout:
                return  # The sender's shorter timeout would cut that writer's request short.
            if other.is_waiting:
                room -= 1
                yield other

    @property
    def _has_members(self) -> bool:
        return self.batch_size > 1 and self.is_waiting and any(self.members())

    @property
    def _route(self) -> object:
        """Where and as whom the patch is sent. Only editors with equal routes can share one."""
        client, address = self.call.client.adapter.identity, self.call.address
        return client, address.version, address.subresource, self.subresource

    async def _edit_as_a_member(self, slot: "BatchSlot") -> AttemptResult:
        """Run the edit in another sender's batch, and wait for that batch's verdict."""
        call, batch = self.call, slot.batch

        def is_over() -> bool:
            return slot.verdict is not None or batch.is_abandoned

        try:
            try:
                call.pin(slot.offered)
                slot.result = await self.plan(slot.offered)
            except Exception as error:
                if _can_decode(call, slot.offered):
                    slot.result = error
                # An earlier edit left a value such as `cpu: 2`, which the model rejects until the
                # server has converted it.
                else:
                    slot.tell(StartOver())
            batch.sender.call.ticket.gate.wake()
            await call.ticket.wait(is_over, call.deadline.remaining)
        finally:
            is_withdrawn = slot.claim()
        if not is_withdrawn:
            await call.ticket.wait(is_over, call.requester.write_timeout + 1)
        if slot.verdict is None:
            slot.tell(StartOver() if is_withdrawn else _unanswered(call))
        if slot.is_too_slow:
            self._late = slot.change
        return slot.attempt_result()


class BatchSlot:
    """One writer's part in one batch."""

    def __init__(self, batch: "Batch", editor: CombiningEditor, offered: ServerObject) -> None:
        self.batch, self.editor = batch, editor
        self.offered = offered  # The object with the earlier edits of the batch applied.
        # The result of the writer's edit, once that has run.
        self.result: Change | Exception | None = None
        self.verdict: Verdict | None = None  # None until the batch has ended.
        self.is_too_slow = False  # Whether the batch has gone on without this writer.
        # Acquired only once: by the sender to send the edit, or by the writer to withdraw it.
        self._claim = threading.Lock()

    def claim(self) -> bool:
        return self._claim.acquire(blocking=False)

    def tell(self, verdict: Verdict) -> None:
        if self.verdict is None:
            self.verdict = verdict
            self.editor.call.ticket.gate.wake()

    @property
    def is_open(self) -> bool:
        """Whether the slot still waits for its writer to run the edit."""
        return self.result is None and self.verdict is None

    def is_answered(self) -> bool:
        return not self.is_open or self.editor.call.ticket.is_gone

    @property
    def change(self) -> Change | None:
        """The writer's change, or None if its edit has not run, failed, or changed nothing."""
        return self.result if isinstance(self.result, Change) and self.result.operations else None

    def attempt_result(self) -> AttemptResult:
        """Return the result of this writer's attempt, given the batch's verdict."""
        verdict, result, sender = self.verdict, self.result, self.batch.sender
        if verdict is None or result is None or isinstance(verdict, StartOver):
            return StartOver()
        if isinstance(verdict, RetryNeeded):
            self.editor.call.retries.rivals |= sender.call.retries.rivals
            # The sender backs off for all.
            return verdict._replace(at_once=self.editor is not sender)
        if isinstance(result, Exception):
            raise result
        if isinstance(verdict, OutcomeUnknown):
            raise OutcomeUnknown(*verdict.args) from verdict.__cause__
        return verdict if self.was_made(verdict) else Finished(Outcome.UNCHANGED, verdict.stored)

    def was_made(self, finished: Finished) -> bool:
        change, written = self.change, finished.stored
        return bool(change and written and _had_effect(change, self.batch.wanted, written.json))


class Batch:
    """Gathers the edits behind the sender's, sends them, and tells each the verdict."""

    def __init__(self, sender: CombiningEditor, stored: ServerObject) -> None:
        self.sender = sender
        self.wanted: Json = stored.json  # The object with all of the edits so far.
        self._stored = stored
        self._slots: list[BatchSlot] = []
        self._sending: asyncio.Future[Exchange | None] | None = None

    @property
    def is_abandoned(self) -> bool:
        """Whether nobody is left to give a verdict."""
        return self._sending.done() if self._sending else self.sender.call.ticket.is_gone

    async def run(self, own: Change) -> AttemptResult:
        call = self.sender.call
        self._slots.append(slot := BatchSlot(self, self.sender, self._stored))
        slot.result, self.wanted = own, own.after
        try:
            await self._gather()
            self._seal()
        # For example, the sender was cancelled. Halve the batch, so that the next is sent sooner.
        except BaseException:
            self._split()
            raise
        if call.client.adapter.is_async:
            # Shield the write, so that cancelling the sender does not cut it off for the members.
            self._sending = asyncio.ensure_future(self._send())
            busy = await asyncio.shield(self._sending)
        else:
            busy = await self._send()
        if busy and not await call.requester.waited_out(busy):
            raise busy.error()
        return slot.attempt_result()

    async def _gather(self) -> None:
        """Offer each member a slot in turn, until the batch reaches a limit."""
        call, offer = self.sender.call, self._stored
        seconds, size = self.sender.edit_took, len(offer.content)
        # Leave each writer half of its remaining time, for the batch to be sent in.
        ends = time.monotonic() + call.deadline.remaining / 2
        for member in self.sender.members():
            size += len(offer.content)
            now = time.monotonic()
            ends = min(ends, now + member.call.deadline.remaining / 2)
            if seconds >= _EDITING_PER_BATCH or size > _MAX_BYTES or now >= ends:
                return
            if self.wanted is not offer.json:
                offer = ServerObject(go_json(self.wanted), self.wanted)
            self._slots.append(slot := BatchSlot(self, member, offer))
            member.slot = slot
            member.call.ticket.gate.wake()
            if not await call.ticket.wait(slot.is_answered, min(ends - now, _LONGEST_EDIT)):
                # Keep the slow writer out of later batches.
                slot.is_too_slow, member.batch_size = True, 1
                slot.tell(StartOver())
            if slot.verdict is not None:
                self._slots.pop()
                return  # Stop here, so that the writers behind keep their order.
            seconds += member.edit_took
            if slot.result is None:  # The writer has gone.
                self._slots.pop().tell(StartOver())
            elif slot.change:
                self.wanted = slot.change.after

    def _seal(self) -> None:
        """Claim every edit, so that none can be withdrawn any more.

        If one has been withdrawn, the edits behind it were built on it, and run again. Those before
        it are sent, the sender's among them, so every batch makes progress.
        """
        for at, slot in enumerate(self._slots[1:], start=1):
            if not (slot.claim() and slot.editor.is_waiting) and slot.change:
                self.wanted = slot.offered.json
                self._slots, behind = self._slots[:at], self._slots[at:]
                for later in behind:
                    later.tell(StartOver())
                return

    async def _send(self) -> Exchange | None:
        """Send the patch and give the verdict. Return the answer if the server was busy."""
        change = Change.between(self._stored.json, self.wanted)
        if not change.operations:
            self._conclude(Finished(Outcome.UNCHANGED, self._stored))
            return None
        scopes = [slot.editor.scope for slot in self._slots if slot.editor.scope]
        scope = frozenset().union(*scopes) if len(scopes) == len(self._slots) else None
        sender, address = self.sender, self.sender.call.address
        patch, done = sender.guarded(self._stored, change, scope), None
        excuses = (slot.editor.method.excuse for slot in self._slots)
        patch = patch._replace(excuse=next(filter(None, excuses), None))
        try:
            path = address.path(sender.subresource)
            done = await sender.call.requester.write_once(address, "PATCH", path, patch.body)
            if done.meaning is Meaning.WAIT:
                # Dissolve the batch, so that a member who times out during the wait can be left
                # out.
                self._tell(StartOver())
                return done
            self._conclude(await sender.conclude(patch, done))
        except OutcomeUnknown as error:
            self._tell(error)
        except Exception:
            if done is None or done.meaning in (Meaning.DONE, Meaning.UNKNOWN):
                # For example, from a signal handler. The edits may be written, so none may run
                # again.
                raise
            self._split()
        return None

    def _conclude(self, verdict: Verdict) -> None:
        if (
            isinstance(verdict, Finished)
            and verdict.outcome is Outcome.UNCHANGED
            and any(slot.was_made(verdict) for slot in self._slots)
        ):
            self._split()  # The edits undo each other, so write them separately.
        self._tell(verdict)

    def _split(self) -> None:
        """Start over with half the batch, so that a refused edit ends up alone with its error."""
        for slot in self._slots:
            slot.editor.batch_size = len(self._slots) // 2
        self._tell(StartOver())

    def _tell(self, verdict: Verdict) -> None:
        for slot in self._slots:
            slot.tell(verdict)
        self._slots = []  # Break the reference cycles.


def _can_decode(call: Call, offered: ServerObject) -> bool:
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


def _had_effect(change: Change, sent: Json, written: Json) -> bool:
    """Return whether `change`, one of the edits that made up `sent`, had an effect on `written`."""
    for operation in change.operations:
        path = steps(operation["path"])
        if operation["op"] != "replace" and isinstance(resolve(change.before, path[:-1]), list):
            # Compare the whole list, as an insertion or removal shifts its elements.
            path = path[:-1]
        was, meant, asked, got = (
            resolve(item, path) for item in (change.before, change.after, sent, written)
        )
        # The server leaves out both unknown fields and zero values. Only the first is a loss.
        is_dropped = got is ABSENT and asked is not ABSENT and not is_blank(asked)
        is_overwritten = not same(meant, asked)
        if not is_dropped and (is_overwritten or not same(was, got)):
            return True
    return False
