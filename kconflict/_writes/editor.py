"""Edit an object that exists: read it, work out the change, and send that as a guarded patch."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from kconflict._address import Address
from kconflict._json.diff import ABSENT, Change, Path, pointer_to, same, value_at, walk
from kconflict._json.encode import Json
from kconflict._retry import RetryNeeded
from kconflict._transport import discovery
from kconflict._transport.answers import Meaning, is_denial
from kconflict._transport.requester import Exchange
from kconflict._writes import fights, ignored, seen
from kconflict._writes.call import AttemptResult, Call, Finished, Operation, ServerObject, StartOver
from kconflict._writes.result import Outcome, WriteResult
from kconflict._writes.scope import Scope, guarded_values, parse_scope, refuse_outside_scope

# Returns the JSON that is wanted in place of a stored object.
Edit = Callable[[Call, ServerObject], Awaitable[Json]]

_SAME_DENIALS = 3
_VERSION = ("metadata", "resourceVersion")


# Removes from a change what the server is known to drop, given the object as it was written.
# Returns the remaining change, and the dropped paths that need no warning.
Excuse = Callable[[Address, Change, Json], tuple[Change, list[str]]]


@dataclass
class EditMethod:
    """What sets one of a ref's editing methods apart. Each call makes its own."""

    name: str
    edit: Edit
    subresource: str | None = ""  # The subresource to write. None means the one that the ref reads.
    gone_is_fine: bool = False
    excuse: Excuse | None = None

    def begin(self, editor: "Editor") -> None:
        """Adjust `editor` once the object's address is known."""

    async def attempt(self, editor: "Editor") -> AttemptResult:
        return await editor.edit_once()


class GuardedPatch(NamedTuple):
    """A change, and the values that the server has to find for it to apply."""

    stored: ServerObject  # The object that the change starts from.
    change: Change
    guards: dict[Path, Any]
    by_version: bool  # Whether the guard is the resourceVersion, and not a scope.
    excuse: Excuse | None

    @property
    def body(self) -> list[Json]:
        # Guard the version with `replace`, which fails with a 409. `test` fails with a generic 422.
        guards = [
            {
                "op": "replace" if self.by_version else "test",
                "path": pointer_to(path),
                "value": None if value is ABSENT else value,  # An absent key tests equal to null.
            }
            for path, value in self.guards.items()
        ]
        operations = self.change.operations
        return [*operations, *guards] if self.by_version else [*guards, *operations]

    def guards_hold_in(self, current: ServerObject) -> bool:
        def holds(path: Path, value: Any) -> bool:
            reached, now = walk(current.json, path)
            return reached == path and same(now, value)

        return all(holds(path, value) for path, value in self.guards.items())


class Editor(Operation):
    """Carries out one edit, and holds the state that lasts between its attempts."""

    def __init__(self, method: EditMethod, scope: object = None, seen: object = None) -> None:
        self.name, self.gone_is_fine = method.name, method.gone_is_fine
        self.scope = None if scope is None else parse_scope(scope)
        self.method = method
        # Becomes False if the server fails a `test` of values that it does hold.
        self._can_test_scope = True
        # The caller's copy of the object, which can replace the first read only.
        self._seen = seen.object if isinstance(seen, WriteResult) else seen
        # For each refusal so far: the patch if a webhook denied it, else None.
        self._denied: list[list[Json] | None] = []
        self.had_changes = False  # Whether the edit had something to write, when it last ran.

    async def begin(self, call: Call) -> None:
        wanted = self.method.subresource
        self.subresource = call.address.subresource if wanted is None else wanted
        await super().begin(call)
        self.method.begin(self)
        if self._seen is not None:
            call.uid = await seen.checked_uid(self._seen, call.address, call.uid, call.requester)

    async def attempt(self) -> AttemptResult:
        return await self.method.attempt(self)

    async def edit_once(self) -> AttemptResult:
        if known := self.take_seen():
            return await self._edit_seen(known)
        return await self.edit(await self.call.read())

    def take_seen(self) -> ServerObject | None:
        """Return the caller's `seen` once, or None if it cannot replace a read.

        It is copied only now, as a thousand callers may be waiting with the same one.
        """
        given, self._seen = self._seen, None
        # The writer ahead has changed the object.
        is_outdated = self.call.has_waited and self.scope is None
        if given is None or is_outdated:
            return None
        known = seen.as_stored(given, self.call.address)
        # Check the uid again, as kopf's `body` can change.
        return known if known and known.uid == self.call.uid else None

    async def edit(self, stored: ServerObject) -> AttemptResult:
        """Edit an object that was just read."""
        return await self.write(stored, await self.plan(stored))

    async def plan(self, stored: ServerObject) -> Change:
        """Run the edit, and refuse what the server would ignore."""
        address = self.call.address
        change = Change.between(stored.json, await self.method.edit(self.call, stored))
        self.had_changes = bool(change.operations)
        if self.scope is not None:
            refuse_outside_scope(self.scope, change, address)
        sections = ignored.sections(change.operations)
        if self.subresource:
            ignored.refuse_outside(self.subresource, change.operations, address)
        elif address.resource == "namespaces" and "spec" in sections:
            raise ignored.refusal("spec", address, "Use the client's replace_namespace_finalize")
        elif "status" in sections and not self._has_inline_status and await self._serves_status():
            raise ignored.refusal("status", address, "Make that edit with update_status()")
        return change

    async def write(self, stored: ServerObject, change: Change) -> AttemptResult:
        if not change.operations:
            return Finished(Outcome.UNCHANGED, stored)
        patch, address = self.guarded(stored, change, self.scope), self.call.address
        path = address.path(self.subresource)
        done = await self.call.requester.write(address, "PATCH", path, patch.body)
        return await self.conclude(patch, done)

    def guarded(self, stored: ServerObject, change: Change, scope: Scope | None) -> GuardedPatch:
        values = guarded_values(change, scope) if scope and self._can_test_scope else None
        guards = values or {_VERSION: value_at(change.before, _VERSION)}
        return GuardedPatch(stored, change, guards, values is None, self.method.excuse)

    async def conclude(self, patch: GuardedPatch, done: Exchange) -> AttemptResult:
        """Turn the answer to a patch into a result. Raise for a refusal that no rival caused."""
        if done.meaning is Meaning.DONE:
            return self._finished(patch, done)
        self.call.contested = patch.change.paths
        if done.meaning is Meaning.READ_AGAIN:
            return RetryNeeded(done.error())
        if done.meaning is Meaning.READ_AND_COMPARE:
            return await self._read_and_compare(patch, done)
        if self.subresource == "status" and await self._lacks_status(done):
            raise ignored.no_status_subresource(self.call.address) from done.error()
        raise self.call.failure(done)

    async def _lacks_status(self, refused: Exchange) -> bool:
        """Return whether a write to /status was refused because there is no such subresource."""
        call = self.call
        if refused.reply.status == 404:
            await call.read()  # Raise `Gone` if it is the object itself that is missing.
            return True
        # A missing /status can show as a 403, since RBAC answers first.
        if refused.reply.status == 403 and not call.address.is_built_in:
            with suppress(Exception):  # If discovery fails too, report the original refusal.
                return await discovery.lacks_status(call.requester, call.address)
        return False

    async def _read_and_compare(self, patch: GuardedPatch, done: Exchange) -> AttemptResult:
        """Read the object again, to learn whether a rival caused a failed `test` or a denial."""
        stored, is_denied = patch.stored, is_denial(done.body)
        if stored.is_seen or not (patch.by_version or is_denied):
            current = await self.call.read()
            if current.version != stored.version and not patch.guards_hold_in(current):
                return RetryNeeded(done.error())
            # No rival is to blame. Either `seen` differed from the stored object, or the server
            # cannot compare the scope's values, in which case the version has to be the guard.
            if not stored.is_seen:
                self._can_test_scope = False
            return StartOver()
        # On a busy object the version has always moved, so treat a repeated denial as real.
        sent = patch.change.operations
        self._denied.append(sent if is_denied else None)
        is_real = self._denied[-_SAME_DENIALS:] == [sent] * _SAME_DENIALS
        if is_real or patch.guards_hold_in(await self.call.read()):
            raise self.call.failure(done)
        return RetryNeeded(done.error())

    def _finished(self, patch: GuardedPatch, done: Exchange) -> Finished:
        """Work out the outcome of a successful patch, and warn of what the server dropped."""
        call, change, written = self.call, patch.change, self.call.object_in(done)
        excused: list[str] = []
        if patch.excuse:
            change, excused = patch.excuse(call.address, change, written.json)
        ignored.warn_of_dropped_change(done, change, call.address, excused)
        is_dry_run = call.client.adapter.dry_run
        has_moved = written.version != patch.stored.version
        # The version does not show whether our edit had an effect in three cases: a dry run and the
        # removal of the last finalizer do not move it, and with a scope others move it too.
        if is_dry_run or written.is_terminating or not patch.by_version:
            has_moved = change.shows_in(written.json)
        if has_moved and not is_dry_run:
            fights.note(call.address, change, written.json)
        return Finished(Outcome.UPDATED if has_moved else Outcome.UNCHANGED, written)

    async def _edit_seen(self, stored: ServerObject) -> AttemptResult:
        """Edit the caller's copy, and fall back to a read unless that gives something to write.

        The copy may be stale. The server checks that for a write, but not for "unchanged" or an
        error.
        """
        failure, self.call.requester.last_seen = None, stored.json
        try:
            change = seen.plain(await self.plan(stored))
        except Exception as error:
            change, failure = None, error
        if change and change.operations:
            return await self.write(stored, change)
        current = await self.call.read()
        if failure is not None and current.version == stored.version and not seen.is_lossy(stored):
            raise failure
        return await self.edit(current)

    @property
    def _has_inline_status(self) -> bool:
        """Whether a method that is meant for the status writes it with the rest of the object."""
        return self.method.subresource == "status" and not self.subresource

    async def _serves_status(self) -> bool:
        """Return whether the object has a /status subresource.

        If RBAC hides the answer, return False. A warning then reports any status that was ignored.
        """
        address = self.call.address
        done = await self.call.requester.read(address, address.path("status"))
        if done.meaning is not Meaning.DONE and done.reply.status not in (403, 404):
            raise done.error()
        return done.meaning is Meaning.DONE
