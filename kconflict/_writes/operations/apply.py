"""Server-side apply."""

from kconflict import _checks
from kconflict._json.encode import Json
from kconflict._retry import Again
from kconflict._transport.answers import Meaning
from kconflict._writes import fights, ignored
from kconflict._writes.call import Call, Ending, Operation
from kconflict._writes.change import Change
from kconflict._writes.operations.create import complete, created, present_or_not
from kconflict._writes.operations.patch import after_refusal
from kconflict._writes.result import Outcome
from kconflict._writes.stored import Stored

_BOOKKEEPING = ("resourceVersion", "generation", "managedFields")
# The server ignores a version when it creates, and no object that exists has this one.
_ONLY_IF_ABSENT = {"resourceVersion": "1"}


def apply(manifest: object, field_manager: str, force: bool) -> Operation:
    _checks.text("field_manager", field_manager)
    if not isinstance(force, bool):
        raise TypeError(f"force must be True or False, not {type(force).__name__}.")
    query = {"fieldManager": field_manager, **({"force": "true"} if force else {})}

    async def attempt(call: Call) -> Ending | Again:
        body = await complete(call, manifest)
        return await present_or_not(call, lambda stored: _apply(call, body, query, stored))

    return Operation("apply", attempt)


async def _apply(
    call: Call, body: Json, query: dict[str, str], stored: Stored | None
) -> Ending | Again:
    # Without a version, a rival's write between our read and this one would pass for ours.
    guard = {"uid": stored.uid, "resourceVersion": stored.version} if stored else _ONLY_IF_ABSENT
    guarded = {**body, "metadata": body["metadata"] | guard}
    done = await call.requests.write(call.target, "PATCH", call.target.path(), guarded, **query)
    if done.meaning is not Meaning.DONE:
        if stored is None and done.meaning is Meaning.READ_AND_COMPARE:
            raise done.error()  # There was nothing for it to be stale against.
        version = guard["resourceVersion"]
        return await after_refusal(
            call, body, done, lambda now: now["metadata"]["resourceVersion"] == version
        )
    if stored is None:
        return created(call, body, done)
    written = call.stored(done)
    ignored.warn_of_dropped(done, body, call.target)
    if written.version == stored.version and not call.handle.adapter.dry_run:
        return Ending(Outcome.UNCHANGED, written)
    change = Change.between(stored.json, _contents(written, stored))
    if call.handle.adapter.dry_run:
        return Ending(Outcome.UPDATED if change.operations else Outcome.UNCHANGED, written)
    fights.note(call.target, change, written.json)
    return Ending(Outcome.UPDATED, written)


def _contents(item: Stored, bookkeeping_of: Stored) -> Json:
    kept = {key: value for key, value in bookkeeping_of.metadata.items() if key in _BOOKKEEPING}
    return {**item.json, "metadata": item.metadata | kept}
