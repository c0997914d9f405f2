"""Send an edit as a guarded JSON patch."""

from collections.abc import Awaitable, Callable

from kconflict._json.encode import Json
from kconflict._retry import Again
from kconflict._transport.answers import Meaning
from kconflict._transport.exchange import Exchange
from kconflict._writes import fights, ignored
from kconflict._writes.call import Call, Ending
from kconflict._writes.change import Change
from kconflict._writes.result import Outcome
from kconflict._writes.stored import Stored

# Gives the JSON that is wanted in place of an object.
Edit = Callable[[Call, Stored], Awaitable[Json]]

_SAME_REFUSALS = 3


async def patch(call: Call, edit: Edit, stored: Stored) -> Ending | Again:
    change = await plan(call, edit, stored)
    if not change.operations:
        return Ending(Outcome.UNCHANGED, stored)
    # A `test` operation would fail with the generic 422. This one fails with a 409.
    guard = {"op": "replace", "path": "/metadata/resourceVersion", "value": stored.version}
    path = call.target.path(call.subresource)
    done = await call.requests.write(call.target, "PATCH", path, [*change.operations, guard])
    if done.meaning is not Meaning.DONE:
        return await after_refusal(call, stored, change.operations, done)
    written = call.stored(done)
    _warn_of_dropped(call, change, done)
    # Neither a dry run nor removing the last finalizer gives the object a new version.
    versionless = call.handle.adapter.dry_run or stored.is_terminating
    moved = written.version != stored.version or (versionless and change.shows_in(written.json))
    if moved and not call.handle.adapter.dry_run:
        fights.note(call.target, change, written.json)
    return Ending(Outcome.UPDATED if moved else Outcome.UNCHANGED, written)


async def plan(call: Call, edit: Edit, stored: Stored) -> Change:
    """Run `edit`, and refuse what the server would ignore."""
    change = Change.between(stored.json, await edit(call, stored))
    sections = ignored.sections(change.operations)
    if call.subresource:
        ignored.refuse_outside(call.subresource, change.operations, call.target)
    elif call.target.resource == "namespaces" and "spec" in sections:
        raise ignored.namespace_spec(call.target)
    elif "status" in sections and await _has_status_subresource(call):
        raise ignored.status_needs_update_status(call.target)
    return change


async def after_refusal(call: Call, stored: Stored | None, sent: object, done: Exchange) -> Again:
    """Another attempt, if a rival may be why the server refused the write. Else it raises."""
    if done.meaning is Meaning.READ_AGAIN:
        return Again(done.error())
    if done.meaning is Meaning.READ_AND_COMPARE:
        # On a busy object the version has always moved. A refusal that keeps coming is real.
        call.denials.append((sent, done.body))
        is_real = call.denials[-_SAME_REFUSALS:] == [(sent, done.body)] * _SAME_REFUSALS
        if stored and not is_real and (await call.read()).version != stored.version:
            return Again(done.error())
    elif call.subresource == "status" and done.reply.status == 404:
        await call.read()  # /status says "not found" for a missing subresource too.
        raise ignored.no_status_subresource(call.target) from done.error()
    raise call.failure(done)


def _warn_of_dropped(call: Call, change: Change, done: Exchange) -> None:
    wanted = change.wanted
    is_status_ignored = done.body.get("status") == change.before.get("status")
    also = ["status"] if is_status_ignored and not ignored.is_blank(wanted.get("status")) else []
    ignored.warn_of_dropped(done, wanted, call.target, also)


async def _has_status_subresource(call: Call) -> bool:
    """False also where RBAC hides the answer. The write's result then shows what was ignored."""
    done = await call.requests.read(call.target, call.target.path("status"))
    if done.meaning is not Meaning.DONE and done.reply.status not in (403, 404):
        raise done.error()
    return done.meaning is Meaning.DONE
