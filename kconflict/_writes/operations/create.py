"""The operations that make an object if there is none."""

import json
from collections.abc import Awaitable, Callable

from kconflict._clients.base import complaint
from kconflict._errors import BadEdit
from kconflict._json.encode import Json, go_json
from kconflict._retry import Again
from kconflict._transport import discovery
from kconflict._transport.answers import Meaning
from kconflict._transport.requester import Exchange
from kconflict._writes import ignored
from kconflict._writes.call import Call, Ending, Gone, Operation
from kconflict._writes.manifests import as_meant, manifest_for
from kconflict._writes.mutate import Callback
from kconflict._writes.operations.patch import Patch, plan
from kconflict._writes.operations.update import mutating
from kconflict._writes.result import Outcome
from kconflict._writes.stored import Stored


def create_or_update(mutate: Callback, initial: object) -> Operation:
    edit = mutating(mutate)

    async def attempt(call: Call) -> Ending | Again:
        # Also when the object exists, or a bad manifest would wait for the day it is needed.
        template = _template(call, initial)

        async def write(stored: Stored | None) -> Ending | Again:
            if stored is None:
                return await _create(call, await edit(call, template))
            ending = await Patch(call, stored, await plan(call, edit, stored), None).write()
            assert ending is not None  # Only `scope` and `seen` start over.
            return ending

        return await present_or_not(call, write)

    return Operation("create_or_update", attempt)


def create_if_absent(manifest: object) -> Operation:
    async def attempt(call: Call) -> Ending | Again:
        body = await complete(call, manifest)

        async def write(stored: Stored | None) -> Ending | Again:
            return Ending(Outcome.UNCHANGED, stored) if stored else await _create(call, body)

        return await present_or_not(call, write)

    return Operation("create_if_absent", attempt)


async def complete(call: Call, manifest: object) -> Json:
    body = as_meant({}, manifest_for(call.address, "manifest", manifest), call.address)
    # kopf.adopt leaves `labels: {}`. Applied, that gives a custom object a new version each time.
    body["metadata"] = {key: value for key, value in body["metadata"].items() if value}
    # The official client's calls for custom objects know only the plural.
    if "kind" not in body and (kind := await discovery.kind_of(call.requester, call.address)):
        body["kind"] = kind
    return body


async def present_or_not(
    call: Call, write: Callable[[Stored | None], Awaitable[Ending | Again]]
) -> Ending | Again:
    """Call `write` with the object, or with None. One that is on its way out is waited for."""
    if call.given_uid is not None:  # No create can bring that uid back.
        return await write(await call.read())
    call.unpin()
    try:
        stored = await call.read()
    except Gone:
        stored = None
    if stored is not None and stored.is_terminating:
        call.turn.leave()  # It may be this process that has to remove the finalizer.
        held = f", and is held by {' and '.join(stored.holds)}" if stored.holds else ""
        return Again(None, f"it is being deleted{held}")
    try:
        return await write(stored)
    except Gone as gone:
        return Again(gone.error)


def created(call: Call, body: Json, done: Exchange) -> Ending:
    stored = call.stored(done)
    # The built-in kinds replace the status with a first one of their own. Only a Node keeps it.
    status = body.get("status")
    is_reset = call.address.is_built_in and call.address.resource != "nodes"
    is_ignored = is_reset and not ignored.is_blank(status) and done.body.get("status") != status
    also = ["status"] if is_ignored else []
    ignored.warn_of_dropped(done, body, call.address, also)
    return Ending(Outcome.CREATED, stored)


async def _create(call: Call, body: Json) -> Ending | Again:
    done = await call.requester.write(call.address, "POST", call.address.collection_path, body)
    return Again(done.error()) if done.meaning is Meaning.READ_AGAIN else created(call, body, done)


def _template(call: Call, initial: object) -> Stored:
    content = go_json(manifest_for(call.address, "initial", initial))
    try:
        call.client.decode(content)
    except Exception as error:
        problem = complaint(error)
    else:
        return Stored(content, json.loads(content))
    # Out here, so that it has no context: the client's own text quotes values.
    raise BadEdit(
        f"initial does not fit the client's model, so mutate cannot be given it: {problem} "
        "Nothing was written."
    )
