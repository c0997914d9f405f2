"""Server-side apply."""

from kconflict import _checks
from kconflict._json.diff import diff
from kconflict._json.encode import Json
from kconflict._json.pointer import steps
from kconflict._retry import Again
from kconflict._transport.answers import Meaning
from kconflict._writes import fights, ignored
from kconflict._writes.call import Call, Ending, Operation
from kconflict._writes.change import Change
from kconflict._writes.operations.create import complete, created, present_or_not
from kconflict._writes.result import Outcome
from kconflict._writes.rivals import owners_of
from kconflict._writes.stored import Stored

# The server ignores a version when it creates, and no object that exists has this one.
_ONLY_IF_ABSENT: Json = {"resourceVersion": "1"}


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
    guard = _ONLY_IF_ABSENT if stored is None else {"uid": stored.uid}
    # The version tells our write from a rival's for certain, but is not worth a second conflict.
    if stored is not None and call.retries.attempts == 1:
        guard = guard | {"resourceVersion": stored.version}
    guarded = {**body, "metadata": body["metadata"] | guard}
    done = await call.requester.write(call.address, "PATCH", call.address.path(), guarded, **query)
    if done.meaning is Meaning.READ_AGAIN:
        return Again(done.error())
    if done.meaning is not Meaning.DONE:
        if stored is not None and done.reply.status == 422:
            await call.read()  # The uid of a re-created object is "immutable".
        raise call.failure(done)
    if stored is None:
        return created(call, body, done)
    written = call.stored(done)
    if written.is_terminating and call.given_uid is None:
        return Again(None, "it is being deleted")
    ignored.warn_of_dropped(done, body, call.address)
    has_changed = _note_changes(call, query["fieldManager"], stored, written)
    if "resourceVersion" in guard and not call.client.adapter.dry_run:
        has_changed = written.version != stored.version
    return Ending(Outcome.UPDATED if has_changed else Outcome.UNCHANGED, written)


def _note_changes(call: Call, manager: str, stored: Stored, written: Stored) -> bool:
    """Whether what `manager` owns has changed: a value there, or which fields those are."""

    def is_ours(operation: Json) -> bool:
        # A field that the manifest has dropped was ours before. A zero value is ours, but absent.
        item = stored.json if operation["op"] == "remove" else written.json
        path = steps(operation["path"])
        return any(manager in owners_of(item, path, as_of=one.json) for one in (stored, written))

    ours = list(filter(is_ours, diff(stored.json, written.json)))
    if ours and not call.client.adapter.dry_run:
        fights.note(call.address, Change(stored.json, written.json, ours), written.json)
    return bool(ours) or _entries(stored, manager) != _entries(written, manager)


def _entries(item: Stored, manager: str) -> list[Json]:
    entries = item.metadata.get("managedFields") or ()
    return [e for e in entries if (e.get("manager"), e.get("operation")) == (manager, "Apply")]
