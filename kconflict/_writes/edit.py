"""Run the user's `mutate`, and work out what it changed."""

import inspect
import json
from collections.abc import Callable, Mapping
from typing import Any

from kconflict import _checks
from kconflict._address import Target
from kconflict._errors import BadEdit
from kconflict._json.diff import same
from kconflict._json.encode import Json, complaint, fields_of, to_json
from kconflict._json.rebase import rebase
from kconflict._transport.clients.base import Adapter
from kconflict._transport.exchange import Stored
from kconflict._writes import queue

_MANIFEST_KEYS = {"metadata", "spec", "status", "data", "stringData"}
_IDENTITY = ("name", "namespace", "uid")
_SERVER_OWNED = ("resourceVersion", "generation", "creationTimestamp", "deletionTimestamp")


async def call_back(
    adapter: Adapter, target: Target, name: str, function: Callable[[Any], Any], argument: object
) -> Any:
    with queue.CallingBack(target.identity):
        returned = function(argument)
        if adapter.is_async and _checks.is_pending(returned):
            return await returned
    _checks.refuse_pending(
        returned,
        f"{name} returned an awaitable, which ObjectRef cannot await. Make it a plain def, or use "
        "AsyncObjectRef with an async client. Nothing was written.",
    )
    return returned


async def edit(
    adapter: Adapter, target: Target, stored: Stored, mutate: Callable[[Any], Any]
) -> Json:
    """The JSON that `mutate` wants in place of `stored`."""
    given = adapter.decode(stored.content)
    before = stored.json if isinstance(given, dict) else to_json(given)
    returned = await call_back(adapter, target, "mutate", mutate, given)
    try:
        after = _result(given, before, returned)
    except RecursionError:
        raise BadEdit("mutate made the object contain itself. Nothing was written.") from None
    wanted = after if before is stored.json else rebase(stored.json, before, after)
    return _with_identity_of(stored.json, wanted, target)


def manifest(adapter: Adapter, target: Target, initial: object) -> Stored:
    """A copy of `initial` that is ready to be created as `target`."""
    if not isinstance(initial, Mapping) and fields_of(initial) is None:
        raise TypeError(
            f"initial must be a manifest, as a dict or a model, not {type(initial).__name__}."
        )
    body = to_json(initial)
    body.setdefault("apiVersion", target.api_version)
    if target.kind:
        body.setdefault("kind", target.kind)
    metadata = body["metadata"] = body.get("metadata") or {}
    for key, own in (("name", target.name), ("namespace", target.namespace)):
        if own is not None and metadata.setdefault(key, own) != own:
            raise BadEdit(f"initial has another {key} than {target}. Correct it, or leave it out.")
    # They are there if `initial` was once read from a server, which refuses them in a create.
    for key in ("uid", *_SERVER_OWNED):
        metadata.pop(key, None)
    content = json.dumps(body).encode()
    try:
        adapter.decode(content)
    except Exception as error:
        raise BadEdit(
            f"initial does not fit the client's model, so mutate cannot be given it: "
            f"{complaint(error)} Nothing was written."
        ) from None
    return Stored(content, json.loads(content))


def _result(given: Any, before: Json, returned: Any) -> Any:
    if returned is None or returned is given:
        return to_json(given)
    if isinstance(returned, type(given)) and _identity(returned) == _identity(before):
        return to_json(returned)
    after = to_json(given)
    if inspect.isgenerator(returned) or inspect.isasyncgen(returned):
        raise TypeError("mutate returned a generator, whose edits never ran. Nothing was written.")
    if same(before, after) and _is_manifest(returned, before) and not _holds(given, returned):
        raise TypeError(
            "mutate edited nothing, and returned a manifest that is not a version of the object it "
            "was given. Edit that object in place, or return a copy of it. Nothing was written."
        )
    return after


def _fields(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else fields_of(value) or {}


def _identity(value: Any) -> object:
    metadata = _fields(_fields(value).get("metadata"))
    return metadata.get("uid") or metadata.get("name")  # No uid before it is created.


def _is_manifest(value: Any, before: Json) -> bool:
    if isinstance(value, Mapping):
        # A condition has a "status" too, but there it is a string.
        sections = {key for key, item in value.items() if isinstance(item, Mapping)}
        return "apiVersion" in value or not (_MANIFEST_KEYS | before.keys()).isdisjoint(sections)
    return fields_of(value) is not None


def _holds(whole: Any, part: object) -> bool:
    """`lambda obj: obj["spec"].setdefault("template", {...})` returns a part, not a manifest."""
    members = whole if isinstance(whole, list) else _fields(whole).values()
    return any(member is part or _holds(member, part) for member in members)


def _with_identity_of(old: Json, new: Json, target: Target) -> Json:
    was, now = old["metadata"], new.get("metadata")
    now = dict(now) if isinstance(now, dict) else {}
    changed = [f"metadata.{key}" for key in _IDENTITY if now.get(key) != was.get(key)]
    changed += [key for key in ("apiVersion", "kind") if key in old and new.get(key) != old[key]]
    if changed:
        raise BadEdit(
            f"mutate changed {' and '.join(changed)} of {target}. An object cannot be renamed or "
            "moved: create a new one and delete this one. Nothing was written."
        )
    for key in _SERVER_OWNED:
        if not now.get(key):
            now.pop(key, None)
            now.update({key: was[key]} if key in was else {})
        elif now[key] != was.get(key):
            raise BadEdit(
                f"mutate changed metadata.{key} of {target}, which only the server sets. Edit the "
                "object that mutate is given, not an older copy. Nothing was written."
            )
    return {**new, "metadata": now}
