"""Send an edit as a guarded JSON patch."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from kconflict._json.encode import Json
from kconflict._retry import Again
from kconflict._transport.answers import Meaning, is_denial
from kconflict._transport.requester import Exchange
from kconflict._writes import fights, ignored
from kconflict._writes.call import Call, Ending
from kconflict._writes.change import Change
from kconflict._writes.result import Outcome
from kconflict._writes.scope import Preconditions, Scope, refuse_outside
from kconflict._writes.stored import Stored

# Gives the JSON that is wanted in place of an object.
Edit = Callable[[Call, Stored], Awaitable[Json]]

_SAME_DENIALS = 3


@dataclass(repr=False)
class Patch:
    call: Call
    stored: Stored
    change: Change
    scope: Scope | None

    def __post_init__(self) -> None:
        scope = self.scope if self.call.can_test_scope else None
        self._preconditions = Preconditions.of(self.change, scope)

    async def write(self) -> Ending | Again | None:
        if not self.change.operations:
            return Ending(Outcome.UNCHANGED, self.stored)
        return await self.conclude(await self.send(self.call.requester.write))

    async def send(self, write: Callable[..., Awaitable[Exchange]]) -> Exchange:
        address, body = self.call.address, self._preconditions.around(self.change.operations)
        return await write(address, "PATCH", address.path(self.call.subresource), body)

    async def conclude(self, done: Exchange) -> Ending | Again | None:
        """None: it failed through no rival, and may pass if it starts over from a read."""
        call, stored, preconditions = self.call, self.stored, self._preconditions
        if done.meaning is Meaning.DONE:
            return self._ending(done)
        may_be_our_test = not preconditions.by_version and not is_denial(done.body)
        if done.meaning is Meaning.READ_AND_COMPARE and (stored.is_seen or may_be_our_test):
            current = await call.read()
            if current.version != stored.version and not preconditions.hold_in(current.json):
                return Again(done.error())
            # Either `seen` is not quite what the server has, or it cannot compare these values.
            call.can_test_scope = stored.is_seen
            return None
        return await self._after_refusal(done)

    async def _after_refusal(self, done: Exchange) -> Again:
        """Another attempt, if a rival may be why the server refused the write. Else it raises."""
        call, sent = self.call, self.change.operations
        if done.meaning is Meaning.READ_AGAIN:
            return Again(done.error())
        if done.meaning is Meaning.READ_AND_COMPARE:
            # On a busy object the version has always moved. A denial that keeps coming is real.
            call.denials.append(sent if is_denial(done.body) else None)
            is_real = call.denials[-_SAME_DENIALS:] == [sent] * _SAME_DENIALS
            if not is_real and not self._preconditions.hold_in((await call.read()).json):
                return Again(done.error())
        elif call.subresource == "status" and done.reply.status == 404:
            await call.read()  # /status says "not found" for a missing subresource too.
            raise ignored.no_status_subresource(call.address) from done.error()
        raise call.failure(done)

    def _ending(self, done: Exchange) -> Ending:
        call, written = self.call, self.call.stored(done)
        _warn_of_dropped(call, self.change, done)
        is_dry_run = call.client.adapter.dry_run
        has_moved = written.version != self.stored.version
        # Neither a dry run nor removing the last finalizer moves the version. Beside a scope,
        # others move it too.
        if is_dry_run or written.is_terminating or not self._preconditions.by_version:
            has_moved = self.change.shows_in(written.json)
        if has_moved and not is_dry_run:
            fights.note(call.address, self.change, written.json)
        return Ending(Outcome.UPDATED if has_moved else Outcome.UNCHANGED, written)


async def plan(call: Call, edit: Edit, stored: Stored) -> Change:
    """Run `edit`, and refuse what the server would ignore."""
    change = Change.between(stored.json, await edit(call, stored))
    if call.scope is not None:
        refuse_outside(call.scope, change, call.address)
    sections = ignored.sections(change.operations)
    if call.subresource:
        ignored.refuse_outside(call.subresource, change.operations, call.address)
    elif call.address.resource == "namespaces" and "spec" in sections:
        raise ignored.namespace_spec(call.address)
    elif (
        "status" in sections and not call.has_inline_status and await _has_status_subresource(call)
    ):
        raise ignored.status_needs_update_status(call.address)
    return change


def _warn_of_dropped(call: Call, change: Change, done: Exchange) -> None:
    wanted = change.wanted
    is_status_ignored = done.body.get("status") == change.before.get("status")
    also = ["status"] if is_status_ignored and not ignored.is_blank(wanted.get("status")) else []
    ignored.warn_of_dropped(done, wanted, call.address, also)


async def _has_status_subresource(call: Call) -> bool:
    """False also where RBAC hides the answer. The write's result then shows what was ignored."""
    done = await call.requester.read(call.address, call.address.path("status"))
    if done.meaning is not Meaning.DONE and done.reply.status not in (403, 404):
        raise done.error()
    return done.meaning is Meaning.DONE
