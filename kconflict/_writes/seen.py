"""Start from an object that the caller has already, in place of a read."""

import itertools
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from kconflict._address import Address, usual_plural
from kconflict._clients.from_object import names_in
from kconflict._clients.registry import as_mapping, fields_of
from kconflict._errors import BadEdit
from kconflict._json.diff import ABSENT, Change, resolve, steps
from kconflict._json.encode import Json, ModelJson, go_json, go_time, to_json
from kconflict._transport import discovery
from kconflict._transport.requester import Requester
from kconflict._writes.call import ServerObject

# The key of a mark, which stands for the fields that a typed model may have dropped. A patch that
# would move or remove a mark cannot be made without a read.
_UNKNOWN = "\x00unknown"
_LEFT_ALONE = "managedFields"  # Not marked: it is often large, and every model knows all of it.
_NULL_IF_UNSET = ("lastHeartbeatTime", "lastProbeTime", "lastTransitionTime", "lastUpdateTime")


async def checked_uid(
    seen: object, address: Address, pinned: str | None, requester: Requester
) -> str | None:
    """Return the uid to pin. Raise if `seen` is not the object at `address`."""
    if as_mapping(seen) is None:
        raise TypeError(f"seen must be an object or a WriteResult, not {type(seen).__name__}.")
    names = names_in(seen)
    # A Scale has the name and uid of its object, but a group of its own.
    has_group = names.api_version and address.subresource != "scale"
    compared = (
        (names.name or "", address.name),
        (names.namespace, address.namespace),
        (str(names.api_version).rpartition("/")[0] if has_group else None, address.group),
        (names.uid, pinned or names.uid),
    )
    is_it = all(given in (None, own) for given, own in compared)
    if not is_it or (names.kind and not await _is_kind_of(names.kind, address, requester)):
        raise BadEdit(f"seen is another object than {address}. Nothing was written.")
    return names.uid or pinned


async def _is_kind_of(kind: str, address: Address, requester: Requester) -> bool:
    if address.kind or address.subresource == "scale":
        return kind == (address.kind or "Scale")
    is_usual = address.plural == usual_plural(kind)  # The usual plural needs no request.
    return is_usual or await discovery.kind_of(requester, address) in (kind, None)


def as_stored(seen: object, address: Address) -> ServerObject | None:
    """Convert `seen` to a marked `ServerObject`, or return None if it cannot replace a read."""
    item = to_json(seen)
    metadata = item["metadata"]
    api_version = names_in(seen).api_version
    is_same_version = address.subresource or api_version in (None, address.api_version)
    if not (metadata.get("uid") and metadata.get("resourceVersion") and is_same_version):
        return None
    stored = ServerObject(go_json(item), _marked(item, itertools.count()), is_seen=True)
    return None if stored.may_be_from_a_dry_run else stored


def is_lossy(stored: ServerObject) -> bool:
    """Return whether `stored` came from a typed model, which may have dropped fields."""
    return _UNKNOWN in stored.json


def plain(change: Change) -> Change | None:
    """Return `change` without the marks, or None if it depends on the fields they stand for."""
    for operation in change.operations:
        *parents, key = steps(operation["path"])
        mark = resolve(change.before, (*parents, _UNKNOWN))
        # The server may already have a field that the model does not know.
        is_unknown = mark is not ABSENT and key not in mark
        if is_unknown or _UNKNOWN in parents or _unmarked(operation) != operation:
            return None
    return Change(_unmarked(change.before), _unmarked(change.after), change.operations)


def _marked(value: Any, numbers: Iterator[int]) -> Any:
    """Return a copy of `value` with a mark in each part that came from a typed model."""
    if isinstance(value, list):
        return [_marked(item, numbers) for item in value]
    if not isinstance(value, dict):
        return value
    marked: Json = {
        key: item if key == _LEFT_ALONE else _marked(item, numbers) for key, item in value.items()
    }
    if isinstance(value, ModelJson):
        # The mark has a unique number, so that no two are equal, and the names that the model
        # knows.
        fields = fields_of(value.origin) or {}
        marked[_UNKNOWN] = [next(numbers), *fields]
        for key, field in fields.items():  # Spell times as the server does, for a scope's tests.
            if isinstance(field, datetime):
                marked[key] = go_time(field)
            elif field is None and key in _NULL_IF_UNSET:
                marked[key] = None
    return marked


def _unmarked(value: Any) -> Any:
    if isinstance(value, dict):
        return {
            key: item if key == _LEFT_ALONE else _unmarked(item)
            for key, item in value.items()
            if key != _UNKNOWN
        }
    return [_unmarked(item) for item in value] if isinstance(value, list) else value
