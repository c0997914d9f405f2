"""The operations that make an object if there is none."""

import json
from abc import abstractmethod
from contextlib import suppress

from kconflict._address import Address
from kconflict._clients.base import complaint
from kconflict._clients.registry import as_mapping, library_of
from kconflict._concurrency import sleep
from kconflict._errors import BadEdit
from kconflict._json.encode import Json, go_json, to_json
from kconflict._json.server_fields import without_server_fields
from kconflict._retry import RetryNeeded
from kconflict._transport import discovery
from kconflict._transport.answers import Meaning
from kconflict._transport.requester import Exchange
from kconflict._writes import ignored
from kconflict._writes.call import AttemptResult, Call, Finished, Gone, Operation, ServerObject
from kconflict._writes.editor import EditMethod, Editor
from kconflict._writes.mutate import Callback, as_meant, mutating, without_none
from kconflict._writes.result import Outcome


class CreatingOperation(Operation):
    """An operation that works whether or not the object exists. It waits for a terminating one."""

    async def attempt(self) -> AttemptResult:
        call = self.call
        await self.prepare()
        if call.given_uid is not None:  # Never create, as a new object would have another uid.
            return await self.if_present(await call.read())
        call.uid = None  # Any object of this name will do.
        try:
            stored = await call.read()
        except Gone:
            stored = None
        if stored is not None and stored.is_terminating:
            # Give up the turn, as this process may have to remove the finalizer.
            call.ticket.leave()
            held = f", and is held by {' and '.join(stored.holds)}" if stored.holds else ""
            return RetryNeeded(None, f"it is being deleted{held}")
        try:
            return await (self.if_absent() if stored is None else self.if_present(stored))
        except Gone as gone:
            return RetryNeeded(gone.error)

    @abstractmethod
    async def prepare(self) -> None:
        """Check the manifest before the read, so that a bad one fails even if the object exists."""

    @abstractmethod
    async def if_absent(self) -> AttemptResult: ...

    @abstractmethod
    async def if_present(self, stored: ServerObject) -> AttemptResult: ...


class CreateIfAbsent(CreatingOperation):
    """Creates the object from a manifest, and leaves one that exists alone."""

    name = "create_if_absent"

    def __init__(self, manifest: object) -> None:
        self._manifest = manifest

    async def prepare(self) -> None:
        self._body = await complete(self.call, self._manifest)

    async def if_absent(self) -> AttemptResult:
        return await _create(self.call, self._body)

    async def if_present(self, stored: ServerObject) -> AttemptResult:
        return Finished(Outcome.UNCHANGED, stored)


class CreateOrUpdate(CreatingOperation):
    """Edits the object if it exists, or else edits `initial` and creates that."""

    name = "create_or_update"

    def __init__(self, mutate: Callback, initial: object) -> None:
        self._edit, self._initial = mutating(mutate), initial
        self._editor = Editor(EditMethod(self.name, self._edit))

    async def begin(self, call: Call) -> None:
        await super().begin(call)
        await self._editor.begin(call)

    async def prepare(self) -> None:
        self._template = _template(self.call, self._initial)

    async def if_absent(self) -> AttemptResult:
        return await _create(self.call, await self._edit(self.call, self._template))

    async def if_present(self, stored: ServerObject) -> AttemptResult:
        return await self._editor.edit(stored)


async def complete(call: Call, manifest: object) -> Json:
    """Return the body to create or apply, given the user's `manifest`."""
    body = as_meant({}, _manifest_for(call.address, "manifest", manifest), call.address)
    # Drop empty values. kopf.adopt leaves `labels: {}`, and applying that gives a custom object a
    # new version each time.
    body["metadata"] = {key: value for key, value in body["metadata"].items() if value}
    # Look up the kind if the ref knows only the plural, as with the calls for custom objects.
    if "kind" not in body and (kind := await discovery.kind_of(call.requester, call.address)):
        body["kind"] = kind
    return body


async def conclude_create(call: Call, body: Json, done: Exchange) -> AttemptResult:
    """Turn the answer to a create into a result. Raise for a refusal that no rival caused."""
    if done.meaning is Meaning.READ_AGAIN or await _rival_has_created(call, done):
        return RetryNeeded(done.error())
    stored = call.object_in(done)
    # Warn of an ignored status. On a create, every built-in kind but Node resets it.
    status = body.get("status")
    is_reset = call.address.is_built_in and call.address.resource != "nodes"
    is_ignored = is_reset and not ignored.is_blank(status) and done.body.get("status") != status
    also = ["status"] if is_ignored else []
    ignored.warn_of_dropped(done, body, call.address, also)
    return Finished(Outcome.CREATED, stored)


async def _rival_has_created(call: Call, done: Exchange) -> bool:
    """Return whether a create was refused because a rival has created the object meanwhile.

    That need not be an AlreadyExists: quotas, webhooks and allocators run before the name is
    checked.
    """
    if done.meaning not in (Meaning.REFUSED, Meaning.READ_AND_COMPARE):
        return False

    async def exists() -> bool:
        answer = await call.requester.read(call.address, call.address.path())
        return answer.meaning is Meaning.DONE

    with suppress(Exception):  # If the read fails too, report the original refusal.
        if await exists():
            return True
        # A rival's object is charged to the quota a moment before it is stored.
        if "exceeded quota" in str(done.body.get("message")):
            seconds = call.deadline.allow_wait(0.2, 0) or 0
            await sleep(seconds, is_async=call.client.adapter.is_async)
            return await exists()
    return False


async def _create(call: Call, body: Json) -> AttemptResult:
    done = await call.requester.write(call.address, "POST", call.address.collection_path, body)
    return await conclude_create(call, body, done)


def _template(call: Call, initial: object) -> ServerObject:
    """Return `initial` as an object that `mutate` can be run on."""
    content = go_json(_manifest_for(call.address, "initial", initial))
    try:
        call.client.decode(content)
    except Exception as error:
        problem = complaint(error)
    else:
        return ServerObject(content, json.loads(content))
    # Raise outside the `except` block, as the client's own error quotes values.
    raise BadEdit(
        f"initial does not fit the client's model, so mutate cannot be given it: {problem} "
        "Nothing was written."
    )


def _manifest_for(address: Address, name: str, manifest: object) -> Json:
    """Return a copy of `manifest` that can be created at `address`. `name` is used in errors."""
    if as_mapping(manifest) is None:
        raise TypeError(
            f"{name} must be a manifest, as a dict or a model, not {type(manifest).__name__}."
        )
    body = to_json(manifest)
    # A model's class may know them where its fields are unset.
    if own_type := library_of(manifest).type_of(manifest):
        body["apiVersion"], body["kind"] = own_type
    metadata = body["metadata"] = body.get("metadata") or {}
    for part, key, own in (
        (body, "apiVersion", address.api_version),
        (body, "kind", address.kind),
        (metadata, "name", address.name),
        (metadata, "namespace", address.namespace),
    ):
        if own is not None and (part.get(key) or own) != own:
            raise BadEdit(f"{name} has another {key} than {address}. Correct it, or leave it out.")
        part[key] = own or part.get(key)
    if address.namespace is None:  # kopf.adopt sets one even on a cluster-scoped object.
        del metadata["namespace"]
    if body["kind"] is None:
        del body["kind"]
    body["metadata"] = without_server_fields(metadata)
    return without_none({}, body, address)
