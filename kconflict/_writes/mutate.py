"""Run the user's `mutate`, and work out the JSON that it asks for."""

import functools
from collections.abc import Callable
from datetime import datetime
from typing import Any

from kconflict import _validate
from kconflict._address import Address
from kconflict._clients.registry import as_mapping, is_pending, library_of, refuse_pending
from kconflict._errors import BadEdit
from kconflict._json.encode import Encoder, Json
from kconflict._json.rebase import rebase
from kconflict._json.server_fields import SERVER_SET, with_string_data_as_data
from kconflict._writes.call import Call, ServerObject
from kconflict._writes.editor import Edit, EditMethod
from kconflict._writes.parts import Parts

Callback = Callable[[Any], Any]

# Built-in kinds that hold free-form JSON, in which a null is a value.
_FREE_FORM = ("controllerrevisions", "customresourcedefinitions")
_IDENTITY = ("name", "namespace", "uid")


def update_method(mutate: Callback) -> EditMethod:
    return EditMethod("update", mutating(mutate), subresource=None)


def update_status_method(mutate: Callback) -> EditMethod:
    return EditMethod("update_status", mutating(mutate), "status")


def mutating(mutate: Callback) -> Edit:
    """Check the `mutate` argument, and return the `Edit` that runs it."""
    if as_mapping(mutate) is not None or isinstance(mutate, list):
        raise TypeError(
            f"mutate takes a function, not {type(mutate).__name__}. A fixed patch cannot conflict, "
            "so send it with the client's own patch call. To write a whole manifest, use "
            "apply(manifest, field_manager=...)."
        )
    _validate.function("mutate", mutate)
    return functools.partial(mutated, mutate)


async def call_back(call: Call, name: str, function: Callback, argument: object) -> Any:
    """Run a callback of the user's. While it runs, a write to the same object is an error."""
    callback = call.ticket.calling_back()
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


async def mutated(mutate: Callback, call: Call, stored: ServerObject) -> Json:
    """Run `mutate` on a copy of `stored`, and return the JSON that it wants in its place."""
    given = call.client.decode(stored.content)
    with library_of(given).edit_context(given) as context, Parts(given, stored.owners) as parts:
        returned = await call_back(call, "mutate", mutate, given)
    edited = parts.edited_object(returned)
    parts.refuse_edited_originals(edited)
    context.collect_edits(edited)
    after = Encoder(stored.owners).to_json(edited)
    is_as_stored = isinstance(given, dict) and not stored.is_seen
    wanted = after if is_as_stored else rebase(stored.json, parts.before, after)
    return as_meant(stored.json, _with_identity_of(stored.json, wanted, call.address), call.address)


def _with_identity_of(old: Json, new: Json, address: Address) -> Json:
    """Return `new` with the server's fields restored. Raise if it changes those or the name."""
    was, now = old["metadata"], new.get("metadata")
    now = dict(now) if isinstance(now, dict) else {}
    changed = [f"metadata.{key}" for key in _IDENTITY if now.get(key) != was.get(key)]
    changed += [key for key in ("apiVersion", "kind") if key in old and new.get(key) != old[key]]
    if changed:
        raise BadEdit(
            f"mutate changed {' and '.join(changed)} of {address}. An object cannot be renamed or "
            "moved: create a new one and delete this one. Nothing was written."
        )
    for key in SERVER_SET:
        if not now.get(key) or _is_same_time(now[key], was.get(key)):
            now.pop(key, None)
            now.update({key: was[key]} if key in was else {})
        elif now[key] != was.get(key):
            raise BadEdit(
                f"mutate changed metadata.{key} of {address}, which only the server sets. Edit the "
                "object that mutate is given, not an older copy. Nothing was written."
            )
    return {**new, "metadata": now}


def _is_same_time(one: Any, other: Any) -> bool:
    """Compare two timestamps by value, as a model spells them differently from the server."""
    try:
        return one != other and datetime.fromisoformat(one) == datetime.fromisoformat(other)
    except (TypeError, ValueError):
        return False


def as_meant(old: Json, new: Json, address: Address) -> Json:
    """Rewrite `new` so that the server stores what the user meant by None and `stringData`."""
    is_secret = address.resource == "secrets"
    return without_none(old, with_string_data_as_data(new) if is_secret else new, address)


def without_none(old: Json, new: Json, address: Address) -> Json:
    """Remove the keys that were set to None, wherever the server would store "" for a null."""
    if address.is_built_in and address.plural not in _FREE_FORM:
        return _without_new_nulls(old, new)  # type: ignore[no-any-return]
    return {**new, "metadata": _without_new_nulls(old.get("metadata"), new["metadata"])}


def _without_new_nulls(old: Any, new: Any) -> Any:
    if not isinstance(new, dict | list) or old == new:
        return new
    if isinstance(new, list):
        olds = dict(enumerate(old)) if isinstance(old, list) else {}
        return [_without_new_nulls(olds.get(index), item) for index, item in enumerate(new)]
    old = old if isinstance(old, dict) else {}
    return {
        key: _without_new_nulls(old.get(key), item)
        for key, item in new.items()
        if item is not None or old.get(key, ...) is None
    }
