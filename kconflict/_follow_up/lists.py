"""Remember the lists and watches of this process, which may lead it back to an object.

No response body is read, so a list shows only that a conflict may have been made up for. Nothing
here takes a lock, because the table calls in while it holds its own.
"""

import itertools
import time
import weakref
from dataclasses import dataclass
from typing import NamedTuple

from kconflict._address import Address
from kconflict._clients.seams import MOMENTS, is_open
from kconflict._concurrency import BoundedMap, in_forked_child
from kconflict._follow_up.report import Reason

MAX_COLLECTIONS = 5_000
MAX_AGE = 30  # Seconds after a 409 within which its log line is expected.
_POLLS_AFTER = 3  # This many lists count as polling. Start-up alone can make one or two.

# The server, the resource, the namespace or None for all, and the name if only one is selected.
_Key = tuple[str, str, str | None, str]


@dataclass(slots=True, eq=False, weakref_slot=True)
class _Collection:
    """How and when the process has listed, watched or deleted all objects of one resource."""

    key: _Key
    wider: "_Collection | None"  # The same for all namespaces, held to keep it alive.
    lists: int = 0  # How often it was listed.
    # The moments of the last list, of the last watch's start, and of deleting them all.
    listed: int = 0
    watched: int = 0
    emptied: int = 0

    def may_hold(self, address: Address) -> bool:
        """Return whether the object at `address` could be in this collection."""
        server, resource, namespace, name = self.key
        if resource != address.resource or name not in ("", address.name):
            return False
        if not address.server:  # The request was not seen, so the namespace may be unknown too.
            return None in (namespace, address.namespace) or namespace == address.namespace
        return server == address.server and namespace in (None, address.namespace)


class Mark(NamedTuple):
    """The point in time of a 409, to tell later requests from earlier ones."""

    moment: int
    time: float
    was_watched: bool  # A watch was open at the 409, so it has received the rival's change.
    collection: _Collection | None  # Held to keep it alive while the conflict is followed.

    @property
    def is_recent(self) -> bool:
        return time.monotonic() - self.time < MAX_AGE


# A collection lives while it is among the recent ones, or a watch or a mark holds it.
_collections = weakref.WeakValueDictionary[_Key, _Collection]()
_recent = BoundedMap[_Key, _Collection](MAX_COLLECTIONS)
_watches: dict[weakref.ref[object], _Collection] = {}  # Keyed by the watch's response.


def note_list(selected: Address) -> None:
    collection = _used(selected)
    collection.listed = next(MOMENTS)
    if not selected.name:  # To read one object again and again is not to poll.
        collection.lists += 1


def note_watch(selected: Address, stream: object) -> None:
    """Record a watch. It counts as open for as long as its response, `stream`, is."""
    collection = _used(selected)
    collection.watched = next(MOMENTS)
    if is_open(stream):
        _watches[weakref.ref(stream, lambda gone: _watches.pop(gone, None))] = collection


def note_emptied(selected: Address) -> None:
    """Record that every object in the collection was deleted."""
    _used(selected).emptied = next(MOMENTS)


def mark(address: Address) -> Mark:
    """Return the mark for a 409 that the object at `address` has met just now."""
    was_watched = any(
        collection.may_hold(address) and is_open(stream())
        for stream, collection in _watches.copy().items()
    )
    collection = _collection((*address.identity[:3], "")) if address.server else None
    return Mark(next(MOMENTS), time.monotonic(), was_watched, collection)


def was_emptied(address: Address, since: Mark) -> bool:
    """Return whether the object's collection was deleted after the mark."""
    # Without the request, the object may be in any other namespace or cluster.
    return bool(address.server) and any(one.emptied > since.moment for one in _holding(address))


def reason(address: Address, since: Mark) -> Reason | None:
    """Return how a list or a watch may bring the object to the process again, or None."""
    holding = _holding(address)
    if any(one.listed > since.moment for one in holding):
        return Reason.LISTED
    if since.was_watched or any(one.watched > since.moment for one in holding):
        return Reason.WATCHED
    return Reason.POLLS if sum(one.lists for one in holding) >= _POLLS_AFTER else None


def forget() -> None:
    for table in (_watches, _recent, _collections):
        table.clear()


in_forked_child(forget)  # A child does not act on its parent's lists and watches.


def _holding(address: Address) -> list[_Collection]:
    """Return the known collections that may contain the object."""
    server, resource, namespace, name = address.identity
    if server:
        keys = itertools.product([server], [resource], {namespace, None}, ["", name])
        candidates = [_collections.get(key) for key in keys]
    else:
        candidates = [alive() for alive in _collections.valuerefs()]
    return [one for one in candidates if one is not None and one.may_hold(address)]


def _used(selected: Address) -> _Collection:
    """Return the collection for a request, and keep it among the recent ones."""
    collection = _collection(selected.identity)
    _recent.put(collection.key, collection)
    return collection


def _collection(key: _Key) -> _Collection:
    if (collection := _collections.get(key)) is not None:
        return collection
    server, resource, namespace, _ = key
    wider = _collection((server, resource, None, "")) if namespace else None
    return _collections.setdefault(key, _Collection(key, wider))
