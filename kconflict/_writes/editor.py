"""Edit an object that exists: read it, work out the change, and send that as a guarded patch."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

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

# Gives the JSON that is wanted in place of an object.
Edit = Callable[[Call, ServerObject], Awaitable[Json]]

_SAME_DENIALS = 3
_VERSION = ("metadata", "resourceVersion")


# Takes out of a change what the server is known to drop. Gets the address, the change and the
# object as written. Returns the rest of the change, and the paths that need no warning.
Excuse = Callable[[Address, Change, Json], tuple[Change, list[str]]]


@dataclass
class EditMethod:
    """What sets one of a ref's editing methods apart. Each call makes its own."""

    name: str
    edit: Edit
    subresource: str | None = ""  # What it writes. None stands for whatever the ref reads.
    gone_is_fine: bool = False
    excuse: Excuse | None = None

    def begin(self, editor: "Editor") -> None:
        """Adjust `editor` once the object's address is known."""

    async def attempt(self, editor: "Editor") -> AttemptResult:
        return await editor.edit_once()


class GuardedPatch(NamedTuple):
    """This is a change, and the values that the server has to find for it to apply."""

    stored: ServerObject  # What the change starts from.
    change: Change
    guards: dict[Path, Any]
    by_version: bool  # Whether the guard is the resourceVersion, and not a scope.
    excuse: Excuse | None = None

    @classmethod
    def of(cls, stored: ServerObject, change: Change, scope: Scope | None) -> Self:
        if scope is not None and (values := guarded_values(change, scope)) is not None:
            return cls(stored, change, values, by_version=False)
        return cls(stored, change, {_VERSION: value_at(change.before, _VERSION)}, by_version=True)

    @property
    def body(self) -> list[Json]:
        # For the version, `replace` is a test that fails with a 409. `test` gives the generic 422.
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
    """An editor carries out one edit, and owns all that is remembered between its attempts."""

    def __init__(self, method: EditMethod, scope: object = None, seen: object = None) -> None:
        self.name, self.gone_is_fine = method.name, method.gone_is_fine
        self.scope = None if scope is None else parse_scope(scope)
        self.method = method
        self._can_test_scope = True  # Until the server has failed a test of values that it holds.
        # It can stand in for the first read only.
        self._seen = seen.object if isinstance(seen, WriteResult) else seen
        self._denied: list[list[Json] | None] = []  # For each refusal, what a webhook denied.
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
        """It is copied only now, as a thousand callers may be waiting with the same one."""
        given, self._seen = self._seen, None
        is_outdated = self.call.has_waited and self.scope is None  # By the writer ahead.
        if given is None or is_outdated:
            return None
        known = seen.as_stored(given, self.call.address)
        return known if known and known.uid == self.call.uid else None  # kopf's `body` can change.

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
            raise ignored.namespace_spec(address)
        elif "status" in sections and not self._has_inline_status and await self._serves_status():
            raise ignored.status_needs_update_status(address)
        return change

    async def write(self, stored: ServerObject, change: Change) -> AttemptResult:
        if not change.operations:
            return Finished(Outcome.UNCHANGED, stored)
        patch, address = self.guarded(stored, change, self.scope), self.call.address
        path = address.path(self.subresource)
        done = await self.call.requester.write(address, "PATCH", path, patch.body)
        return await self.conclude(patch, done)

    def guarded(self, stored: ServerObject, change: Change, scope: Scope | None) -> GuardedPatch:
        patch = GuardedPatch.of(stored, change, scope if self._can_test_scope else None)
        return patch._replace(excuse=self.method.excuse)

    async def conclude(self, patch: GuardedPatch, done: Exchange) -> AttemptResult:
        """What the answer to a patch comes to. Raises if it is a refusal that no rival caused."""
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
        call = self.call
        if refused.reply.status == 404:
            await call.read()  # /status says "not found" for a missing object too.
            return True
        # RBAC answers before the server looks for the subresource.
        if refused.reply.status == 403 and not call.address.is_built_in:
            with suppress(Exception):  # The refusal is the error to raise.
                return await discovery.lacks_status(call.requester, call.address)
        return False

    async def _read_and_compare(self, patch: GuardedPatch, done: Exchange) -> AttemptResult:
        """A failed `test` and a webhook's denial do not say whether a rival is to blame."""
        stored, is_denied = patch.stored, is_denial(done.body)
        if stored.is_seen or not (patch.by_version or is_denied):
            current = await self.call.read()
            if current.version != stored.version and not patch.guards_hold_in(current):
                return RetryNeeded(done.error())
            # `seen` may not be quite what the server has. If a read was, it cannot compare these.
            if not stored.is_seen:
                self._can_test_scope = False
            return StartOver()
        # On a busy object the version has always moved. A denial that keeps coming is real.
        sent = patch.change.operations
        self._denied.append(sent if is_denied else None)
        is_real = self._denied[-_SAME_DENIALS:] == [sent] * _SAME_DENIALS
        if is_real or patch.guards_hold_in(await self.call.read()):
            raise self.call.failure(done)
        return RetryNeeded(done.error())

    def _finished(self, patch: GuardedPatch, done: Exchange) -> Finished:
        call, change, written = self.call, patch.change, self.call.object_in(done)
        excused: list[str] = []
        if patch.excuse:
            change, excused = patch.excuse(call.address, change, written.json)
        ignored.warn_of_dropped_change(done, change, call.address, excused)
        is_dry_run = call.client.adapter.dry_run
        has_moved = written.version != patch.stored.version
        # Neither a dry run nor removing the last finalizer moves the version. Beside a scope,
        # others move it too.
        if is_dry_run or written.is_terminating or not patch.by_version:
            has_moved = change.shows_in(written.json)
        if has_moved and not is_dry_run:
            fights.note(call.address, change, written.json)
        return Finished(Outcome.UPDATED if has_moved else Outcome.UNCHANGED, written)

    async def _edit_seen(self, stored: ServerObject) -> AttemptResult:
        """Only a write is final. Any other verdict may rest on what is no longer true."""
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
        """False also where RBAC hides the answer. The result then shows what was ignored."""
        address = self.call.address
        done = await self.call.requester.read(address, address.path("status"))
        if done.meaning is not Meaning.DONE and done.reply.status not in (403, 404):
            raise done.error()
        return done.meaning is Meaning.DONE
