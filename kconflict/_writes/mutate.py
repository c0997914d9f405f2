"""Run the user's `mutate`, and work out what it wants."""

from collections.abc import Callable
from typing import Any

from kconflict._address import Address
from kconflict._clients.registry import is_pending, library_of, refuse_pending
from kconflict._errors import BadEdit
from kconflict._json.encode import Json, to_json
from kconflict._json.rebase import rebase
from kconflict._writes.call import Call
from kconflict._writes.manifests import SERVER_OWNED, as_meant
from kconflict._writes.returned import version_in
from kconflict._writes.stored import Stored

Callback = Callable[[Any], Any]

_IDENTITY = ("name", "namespace", "uid")


async def call_back(call: Call, name: str, function: Callback, argument: object) -> Any:
    callback = call.turn.calling_back()
    try:
        returned = function(argument)
        if call.client.adapter.is_async and is_pending(returned):
            return await returned
    finally:
        callback.clear()
    refuse_pending(
        returned,
        f"{name} returned an awaitable, which ObjectRef cannot await. Make it a plain def, or use "
        "AsyncObjectRef with an async client. Nothing was written.",
    )
    return returned


async def mutated(mutate: Callback, call: Call, stored: Stored) -> Json:
    """The JSON that `mutate` wants in place of `stored`."""
    given = call.client.decode(stored.content)
    with library_of(given).lend(given) as loan:
        before = stored.json if isinstance(given, dict) and not stored.is_seen else to_json(given)
        returned = await call_back(call, "mutate", mutate, given)
    loan.refuse_stray_attributes(returned)
    after = version_in(mutate, given, before, returned)
    wanted = after if before is stored.json else rebase(stored.json, before, after)
    return as_meant(stored.json, _with_identity_of(stored.json, wanted, call.address), call.address)


def _with_identity_of(old: Json, new: Json, address: Address) -> Json:
    was, now = old["metadata"], new.get("metadata")
    now = dict(now) if isinstance(now, dict) else {}
    changed = [f"metadata.{key}" for key in _IDENTITY if now.get(key) != was.get(key)]
    changed += [key for key in ("apiVersion", "kind") if key in old and new.get(key) != old[key]]
    if changed:
        raise BadEdit(
            f"mutate changed {' and '.join(changed)} of {address}. An object cannot be renamed or "
            "moved: create a new one and delete this one. Nothing was written."
        )
    for key in SERVER_OWNED:
        if not now.get(key):
            now.pop(key, None)
            now.update({key: was[key]} if key in was else {})
        elif now[key] != was.get(key):
            raise BadEdit(
                f"mutate changed metadata.{key} of {address}, which only the server sets. Edit the "
                "object that mutate is given, not an older copy. Nothing was written."
            )
    return {**new, "metadata": now}
