"""Which write a logged conflict belongs to.

A Status names no namespace or subresource, and not always the object that was being written.
Only the request does, so the latest 409s are remembered until one of them is logged.
"""

import itertools
import re
import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from kconflict._address import usual_plural
from kconflict._clients.registry import library_of
from kconflict._concurrency import Lock
from kconflict._recognise.kinds import ConflictInfo

_MAX_REFUSALS = 1000
_MAX_AGE = 30  # Seconds for which a mere text is taken to be about a 409 that was seen.
_SCHEME_AND_DEFAULT_PORT = re.compile(r"^https?://|:(?:80|443)(?=/|$)")


class Place(NamedTuple):
    """What a write went to. The server and the subresource are None where no request was seen."""

    server: str | None
    resource: str
    namespace: str | None
    name: str
    subresource: str | None


class Sighting(NamedTuple):
    place: Place
    identity: object  # Equal for two records of one 409. It keeps no exception alive.
    certain: bool  # False if it is only text.
    retried: bool = False  # Between the 409 and the record; and likewise:
    touched: bool = False


@dataclass
class _History:
    """When an object was last requested, and written, by subresource."""

    touched: int = 0
    written: dict[str | None, int] = field(default_factory=dict)


@dataclass(slots=True)
class _Refusal:
    place: Place
    is_create: bool
    headers: object  # Only held so that its id stays its own.
    history: _History
    moment: int
    time: float
    thread: int
    logged: bool = False

    @property
    def retried(self) -> bool:
        return self.history.written.get(self.place.subresource, 0) > self.moment


_lock = Lock()
_moments = itertools.count(1)
_refusals: OrderedDict[int, _Refusal] = OrderedDict()
_histories = weakref.WeakValueDictionary[tuple[object, ...], _History]()


def server_of(url: str) -> str:
    """One spelling for a server's URL, whichever client it comes from."""
    return _SCHEME_AND_DEFAULT_PORT.sub("", url.lower()).rstrip("/")


def refused(place: Place, headers: object, *, is_create: bool) -> None:
    """A write got a 409. The response's `headers` are what the client's exception will hold."""
    headers = object() if headers is None else headers
    with _lock:
        history = _histories.setdefault(place[:4], _History())
        when = next(_moments), time.monotonic(), threading.get_ident()
        _refusals[id(headers)] = _Refusal(place, is_create, headers, history, *when)
        if len(_refusals) > _MAX_REFUSALS:
            _refusals.popitem(last=False)


def requested(place: Place, *, wrote: bool) -> None:
    if (history := _histories.get(place[:4])) is not None:
        history.touched = next(_moments)
        if wrote:
            history.written[place.subresource] = history.touched


def locate(
    conflict: ConflictInfo, error: BaseException | None, fields: Mapping[str, object]
) -> Sighting | None:
    """None if no object is named. A record's `fields` give the namespace if no request does."""
    refusal = _refusals.get(id(library_of(error).headers_in(error))) if error is not None else None
    if refusal is None:
        if not conflict.resource or not conflict.name:
            return None
        namespace, _ = whereabouts(fields)
        place = Place(None, _plural(conflict.resource), namespace, conflict.name, None)
        if not _refusals or (refusal := _likeliest(place)) is None:
            return Sighting(
                place, place if error is None else weakref.ref(error), error is not None
            )
    refusal.logged = True
    touched = refusal.history.touched > refusal.moment
    return Sighting(refusal.place, refusal.moment, True, refusal.retried, touched)


def whereabouts(fields: Mapping[str, object]) -> tuple[str | None, object]:
    """The namespace, which no Status gives, and the name of the object that kopf is handling."""
    handled = fields.get("k8s_ref")
    if isinstance(handled, dict):
        return handled.get("namespace"), handled.get("name")
    namespace, key = fields.get("namespace"), fields.get("key")
    if isinstance(namespace, str):
        return namespace, None
    return key.partition("/")[0] if isinstance(key, str) and key.count("/") == 1 else None, None


def _likeliest(named: Place) -> _Refusal | None:
    """The recent 409 that a text is about. One that was retried is no guess worth making."""
    oldest, thread = time.monotonic() - _MAX_AGE, threading.get_ident()
    on_quota = named.resource == "resourcequotas"
    with _lock:
        recent = list(itertools.takewhile(lambda r: r.time > oldest, reversed(_refusals.values())))
    return max(
        (
            refusal
            for refusal in recent
            if (refusal.place.name == named.name and refusal.place.resource == named.resource)
            or (on_quota and refusal.is_create)
            if not refusal.retried
        ),
        key=lambda r: (r.place.namespace == named.namespace, not r.logged, r.thread == thread),
        default=None,
    )


def _plural(resource: str) -> str:
    """A failed precondition names the kind, as in `Deployment.apps`."""
    if resource.islower():
        return resource
    kind, dot, group = resource.lower().partition(".")
    return f"{usual_plural(kind)}{dot}{group}"
