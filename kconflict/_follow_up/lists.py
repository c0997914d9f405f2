"""The lists and watches of this process, through which it may look at an object again.

No body is read, so they never show that a conflict was made up for, only that it may have been.
Nothing here takes a lock, as the table asks while it holds its own.
"""

import itertools
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from kconflict._address import Address
from kconflict._clients.base import is_open
from kconflict._concurrency import BoundedMap, in_forked_child
from kconflict._follow_up.report import Finding

MAX_COLLECTIONS = 5_000
MOMENTS = itertools.count(1)  # Unlike a clock, this orders any two events.
_POLLS_AFTER = 3  # Lists. One or two are how a program starts up.

# The server, the resource, the namespace or None for all, and the name if only one is selected.
_Key = tuple[str, str, str | None, str]


@dataclass(slots=True, eq=False, weakref_slot=True)
class _Collection:
    """This says how the process has asked for the objects of one resource, as a whole."""

    key: _Key
    wider: "_Collection | None"  # The one for all namespaces. Only held so that it is kept.
    lists: int = 0  # How many there have been.
    # These are the moments of the last list, of the last watch's start, and of deleting them all.
    listed: int = 0
    watched: int = 0
    emptied: int = 0

    def may_hold(self, address: Address) -> bool:
        server, resource, namespace, name = self.key
        if resource != address.resource or name not in ("", address.name):
            return False
        if not address.server:  # Its request was not seen, so it may lack its namespace too.
            return None in (namespace, address.namespace) or namespace == address.namespace
        return server == address.server and namespace in (None, address.namespace)


class Mark(NamedTuple):
    """A mark is made at a 409, so that what comes after it can be told from what came before."""

    moment: int
    was_watched: bool  # A watch was open, so it got the rival's change, however soon it ended.
    collection: _Collection | None  # Only held so that it is kept, however many others come.


# A collection lives while it is among the recent ones, or a watch or a mark holds it.
_collections = weakref.WeakValueDictionary[_Key, _Collection]()
_recent = BoundedMap[_Key, _Collection](MAX_COLLECTIONS)
_watches: dict[weakref.ref[object], _Collection] = {}  # By the response, for as long as that lives.


def selection(collection: Address, parameters: Mapping[str, Any]) -> tuple[Address, bool]:
    """What a request's selectors leave of `collection`, and whether all of that is selected.

    Only a name and a namespace can be told apart, as an object's labels and fields are not known.
    """
    is_whole = not parameters.get("labelSelector")
    for term in filter(None, (parameters.get("fieldSelector") or "").split(",")):
        field, _, value = term.replace("==", "=").partition("=")
        if field == "metadata.name" and value:
            collection = collection._replace(name=value)
        elif field == "metadata.namespace" and value and collection.namespace in (None, value):
            collection = collection._replace(namespace=value)
        else:
            is_whole = False
    return collection, is_whole


def note_list(selected: Address) -> None:
    collection = _used(selected)
    collection.listed = next(MOMENTS)
    if not selected.name:  # To read one object again and again is not to poll.
        collection.lists += 1


def note_watch(selected: Address, stream: object) -> None:
    collection = _used(selected)
    collection.watched = next(MOMENTS)
    if is_open(stream):
        _watches[weakref.ref(stream, lambda gone: _watches.pop(gone, None))] = collection


def note_emptied(selected: Address) -> None:
    _used(selected).emptied = next(MOMENTS)


def mark(address: Address) -> Mark:
    was_watched = any(
        collection.may_hold(address) and is_open(stream())
        for stream, collection in _watches.copy().items()
    )
    key = address.server, address.resource, address.namespace, ""
    return Mark(next(MOMENTS), was_watched, _collection(key) if address.server else None)


def was_emptied(address: Address, since: Mark) -> bool:
    # Without the request, the object may be in any other namespace or cluster.
    return bool(address.server) and any(one.emptied > since.moment for one in _holding(address))


def finding(address: Address, since: Mark) -> Finding | None:
    """How the process may have come upon the object again, or still will, if it may."""
    holding = _holding(address)
    if any(one.listed > since.moment for one in holding):
        return Finding.LISTED
    if since.was_watched or any(one.watched > since.moment for one in holding):
        return Finding.WATCHED
    return Finding.POLLS if sum(one.lists for one in holding) >= _POLLS_AFTER else None


def forget() -> None:
    for table in (_watches, _recent, _collections):
        table.clear()


in_forked_child(forget)  # They are the parent's, and so is whatever they lead to.


def _holding(address: Address) -> list[_Collection]:
    server, resource, namespace, name = address.identity
    if server:
        keys = itertools.product([server], [resource], {namespace, None}, ["", name])
        candidates = [_collections.get(key) for key in keys]
    else:
        candidates = [alive() for alive in _collections.valuerefs()]
    return [one for one in candidates if one is not None and one.may_hold(address)]


def _used(selected: Address) -> _Collection:
    collection = _collection(selected.identity)
    _recent.put(collection.key, collection)
    return collection


def _collection(key: _Key) -> _Collection:
    if (collection := _collections.get(key)) is not None:
        return collection
    server, resource, namespace, _ = key
    wider = _collection((server, resource, None, "")) if namespace else None
    return _collections.setdefault(key, _Collection(key, wider))
