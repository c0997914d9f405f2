"""Server-side apply."""

from kconflict import _validate
from kconflict._json.diff import Change, diff, steps
from kconflict._json.encode import Json
from kconflict._retry import RetryNeeded
from kconflict._transport.answers import Meaning
from kconflict._transport.requester import Exchange
from kconflict._writes import fights, ignored
from kconflict._writes.call import AttemptResult, Call, Finished, ServerObject
from kconflict._writes.operations.create import CreatingOperation, complete, conclude_create
from kconflict._writes.operations.take_over import handed_over, parse_managers
from kconflict._writes.result import Outcome
from kconflict._writes.rivals import owners_of

# Makes an apply fail unless it creates. The server ignores the version on a create, and no existing
# object has this one.
_ONLY_IF_ABSENT: Json = {"resourceVersion": "1"}


class Apply(CreatingOperation):
    """Sends a manifest, which the server merges with what other managers own."""

    name = "apply"

    def __init__(
        self, manifest: object, field_manager: str, force: bool, take_over: object
    ) -> None:
        _validate.text("field_manager", field_manager)
        if not isinstance(force, bool):
            raise TypeError(f"force must be True or False, not {type(force).__name__}.")
        self._old_managers = parse_managers(take_over)
        self._has_taken_over = False
        self._manifest, self._manager = manifest, field_manager
        self._query = {"fieldManager": field_manager, **({"force": "true"} if force else {})}

    async def prepare(self) -> None:
        self._body = await complete(self.call, self._manifest)

    async def if_absent(self) -> AttemptResult:
        return await conclude_create(self.call, self._body, await self._send(_ONLY_IF_ABSENT))

    async def if_present(self, stored: ServerObject) -> AttemptResult:
        entries = stored.metadata.get("managedFields") or []
        wanted = handed_over(entries, self._old_managers, self._manager, self._body)
        if wanted is not None:
            done = await self._send_owners(stored, wanted)
            if done.meaning is Meaning.READ_AGAIN:
                return RetryNeeded(done.error())
            stored, self._has_taken_over = self.call.object_in(done), True
        return await self._apply_to(stored)

    async def _apply_to(self, stored: ServerObject) -> AttemptResult:
        call = self.call
        # Send the version in the first attempt only. It shows for certain whether our write changed
        # anything, but a busy rival would win every race.
        by_version = call.retries.attempts == 1
        version = {"resourceVersion": stored.version} if by_version else {}
        done = await self._send({"uid": stored.uid, **version})
        if done.meaning is Meaning.READ_AGAIN:
            return RetryNeeded(done.error())
        if done.reply.status == 422:
            # Raise `Gone` if the object was re-created, which shows as an "immutable" uid.
            await call.read()
        written = call.object_in(done)
        if written.is_terminating and call.given_uid is None:
            return RetryNeeded(None, "it is being deleted")
        ignored.warn_of_dropped(done, self._body, call.address)
        has_changed = _note_changes(call, self._manager, stored, written)
        if by_version and not call.client.adapter.dry_run:
            has_changed = written.version != stored.version
        has_changed |= self._has_taken_over
        return Finished(Outcome.UPDATED if has_changed else Outcome.UNCHANGED, written)

    async def _send_owners(self, stored: ServerObject, entries: list[Json]) -> Exchange:
        patch: list[Json] = [
            {"op": "replace", "path": "/metadata/managedFields", "value": entries},
            {"op": "replace", "path": "/metadata/resourceVersion", "value": stored.version},
        ]
        address = self.call.address
        return await self.call.requester.write(address, "PATCH", address.path(), patch)

    async def _send(self, guard: Json) -> Exchange:
        address = self.call.address
        body = {**self._body, "metadata": self._body["metadata"] | guard}
        return await self.call.requester.write(
            address, "PATCH", address.path(), body, **self._query
        )


def _note_changes(call: Call, manager: str, stored: ServerObject, written: ServerObject) -> bool:
    """Return whether the apply changed a value that `manager` owns, or which fields it owns.

    Changed values are also recorded, to notice a fight.
    """

    def is_ours(operation: Json) -> bool:
        # Look up the owner in both versions: a field that the manifest dropped was ours only
        # before, and a zero value is ours though it is absent.
        item = stored.json if operation["op"] == "remove" else written.json
        path = steps(operation["path"])
        return any(manager in owners_of(item, path, as_of=one.json) for one in (stored, written))

    ours = list(filter(is_ours, diff(stored.json, written.json)))
    if ours and not call.client.adapter.dry_run:
        fights.note(call.address, Change(stored.json, written.json, ours), written.json)
    return bool(ours) or _entries(stored, manager) != _entries(written, manager)


def _entries(item: ServerObject, manager: str) -> list[Json]:
    entries = item.metadata.get("managedFields") or ()
    return [e for e in entries if (e.get("manager"), e.get("operation")) == (manager, "Apply")]
