"""Server-side apply."""

from contextlib import suppress

from kconflict import _validate
from kconflict._json.diff import Change, diff, steps
from kconflict._json.encode import Json
from kconflict._retry import RetryNeeded
from kconflict._transport.answers import Meaning
from kconflict._transport.requester import Exchange
from kconflict._writes import fights, ignored
from kconflict._writes.call import AttemptResult, Call, Finished, ServerObject
from kconflict._writes.operations import take_over
from kconflict._writes.operations.create import CreatingOperation, complete, conclude_create
from kconflict._writes.result import Outcome
from kconflict._writes.rivals import owners_of

# Makes an apply fail unless it creates. The server ignores the version on a create, and no existing
# object has this one.
_ONLY_IF_ABSENT: Json = {"resourceVersion": "1"}


class Apply(CreatingOperation):
    """Sends a manifest, which the server merges with what other managers own."""

    name = "apply"

    def __init__(
        self, manifest: object, field_manager: str, force: bool, old_managers: object
    ) -> None:
        _validate.text("field_manager", field_manager)
        if not isinstance(force, bool):
            raise TypeError(f"force must be True or False, not {type(force).__name__}.")
        self._old_managers = take_over.parse_managers(old_managers)
        self._manifest, self._manager = manifest, field_manager
        self._query = {"fieldManager": field_manager, **({"force": "true"} if force else {})}

    async def prepare(self) -> None:
        self._body = await complete(self.call, self._manifest)

    async def if_absent(self) -> AttemptResult:
        done = await self._send(_ONLY_IF_ABSENT | self._placeholder([]))
        return await self._mark(await conclude_create(self.call, self._body, done))

    async def if_present(self, stored: ServerObject) -> AttemptResult:
        if not self._old_managers:
            return await self._apply_to(stored, {})
        owners = take_over.handed_over(stored.owners, self._old_managers, self._manager, self._body)
        if owners is None:
            # Mark it only after a success, so that a wrong name in `take_over` can be corrected.
            return await self._mark(await self._apply_to(stored, self._placeholder(stored.owners)))
        if (owners := self._marked(owners)) != stored.owners:
            done = await self._send_owners(stored, owners)
            if done.meaning is Meaning.READ_AGAIN:
                return RetryNeeded(done.error())
            stored = self.call.object_in(done)
        return await self._apply_to(stored, {})

    async def _apply_to(self, stored: ServerObject, placeholder: Json) -> AttemptResult:
        call = self.call
        # Send the version in the first attempt only. It shows for certain whether our write changed
        # anything, but a busy rival would win every race. After a hand-over it is always needed, or
        # a key that is added just now could be removed with the map around it.
        is_handed_over = take_over.awaits_apply(self._manager, stored.owners)
        by_version = call.retries.attempts == 1 or is_handed_over
        version = {"resourceVersion": stored.version} if by_version else {}
        done = await self._send({"uid": stored.uid, **version, **placeholder})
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
        return Finished(Outcome.UPDATED if has_changed else Outcome.UNCHANGED, written)

    @property
    def _needs_marker(self) -> bool:
        return bool(self._old_managers) and not self.call.client.adapter.dry_run

    def _placeholder(self, owners: list[Json]) -> Json:
        """Return what to add to the metadata of a first apply. Two such claims would conflict."""
        is_free = not any(map(take_over.has_placeholder, owners))
        return {take_over.PLACEHOLDER: None} if self._needs_marker and is_free else {}

    async def _mark(self, result: AttemptResult) -> AttemptResult:
        """Add the marker after a first apply. If that fails, the next apply adds it."""
        if self._needs_marker and isinstance(result, Finished) and (stored := result.stored):
            with suppress(Exception):
                done = await self._send_owners(stored, self._marked(stored.owners))
                return result._replace(stored=self.call.object_in(done))
        return result

    def _marked(self, owners: list[Json]) -> list[Json]:
        return take_over.marked(owners, self._manager, self._body["apiVersion"])

    async def _send_owners(self, stored: ServerObject, entries: list[Json]) -> Exchange:
        patch: list[Json] = [
            {"op": "add", "path": "/metadata/managedFields", "value": entries},
            {"op": "replace", "path": "/metadata/resourceVersion", "value": stored.version},
        ]
        address = self.call.address
        return await self.call.requester.write(address, "PATCH", address.path(), patch)

    async def _send(self, metadata: Json) -> Exchange:
        requester, address = self.call.requester, self.call.address
        body = {**self._body, "metadata": self._body["metadata"] | metadata}
        return await requester.write(address, "PATCH", address.path(), body, **self._query)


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
    then, now = (take_over.applied_by(manager, one.owners) for one in (stored, written))
    return bool(ours) or then != now
