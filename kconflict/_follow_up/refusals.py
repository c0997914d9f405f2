"""Find the request that a logged conflict belongs to.

A 409's body names no namespace or subresource, and not always the object that was being written.
Only the request has these. So each 409 that a seam sees is remembered as a "refusal", and `locate`
looks it up when a record arrives. The record can come late, even after the retry, so what happens
to the object in between is remembered too.
"""

import functools
import itertools
import re
import sys
import threading
import time
import weakref
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from kconflict._address import Address, usual_plural
from kconflict._clients.registry import answer_of, library_of
from kconflict._concurrency import BoundedMap, Lock
from kconflict._follow_up import callers, lists
from kconflict._follow_up.callers import UNSEEN_WRITER, Writer
from kconflict._follow_up.lists import MOMENTS, Mark
from kconflict._follow_up.report import Finding
from kconflict._recognise.classify import classify
from kconflict._recognise.kinds import ConflictInfo
from kconflict._stack import CallPath, chained

_QUOTAS = "resourcequotas"  # The 409 of a create under a quota names the quota, not the object.
_MAX_AGE = 30  # Seconds after a 409 within which its log record is expected.
_MAX_WRITERS = 50  # How many different writers are remembered for one object.
_SCHEME_AND_DEFAULT_PORT = re.compile(r"^https?://|:(?:80|443)(?=/|$)")
# The server's own URL can have a path, as behind Rancher, so the last root is the API's.
_ROOT = re.compile(r"(.*)((?<!/namespaces)/(?:api/v1|apis/[^/]+/[^/]+)/.+)")


@dataclass(slots=True)
class LocatedConflict:
    """A logged conflict, with all that is known of the write that met it."""

    # If the request was not seen, the address has no server and stands for any subresource. It
    # then has a namespace only if the record gives one.
    address: Address
    identity: Hashable  # Equal for two records of one 409. It keeps no exception alive.
    mark: Mark
    is_create: bool  # If so, a later NotFound is expected, and settles nothing.
    met_by: CallPath  # The code whose write is the retry. If it is empty, any write is.
    blind_spot: Finding | None = None  # Why its retry would not be seen, if it would not.
    # The rest is what happened between the 409 and the record.
    was_settled: bool = False  # The write was retried, or the object has gone.
    was_requested: bool = False  # There was some request for the object.
    other_write: int = 0  # The moment of the last write to the same subresource, or 0.


@dataclass(slots=True, weakref_slot=True)
class _History:
    """The moments of the latest requests for an object that has met a 409."""

    requested: int = 0
    deleted: int = 0
    # By subresource and writer.
    written: dict[tuple[str, Writer], int] = field(default_factory=dict)
    not_found: dict[Address, int] = field(default_factory=dict)  # By the request's address.
    # The paths of its 409s that were neither logged nor retried, each with the time of the last.
    unlogged: dict[CallPath, float] = field(default_factory=dict)

    def expects_record(self) -> bool:
        """Return whether a recent 409 may still be logged, and so become an open conflict."""
        for path, refused_at in self.unlogged.copy().items():
            if refused_at < time.monotonic() - _MAX_AGE:
                self.unlogged.pop(path, None)
        return bool(self.unlogged)


@dataclass(slots=True)
class _Refusal:
    """A 409 that a client's seam has seen, whether or not it is ever logged."""

    address: Address
    is_create: bool
    headers: object  # Held so that no other object reuses its id, which is this refusal's key.
    history: _History
    path: CallPath  # The user's code that sent the request.
    mark: Mark
    time: float
    thread: int
    is_logged: bool = False

    def later_writes(self) -> dict[Writer, int]:
        """Return the writers of the same subresource since this 409, each with its moment."""
        return {
            writer: moment
            for (subresource, writer), moment in self.history.written.copy().items()
            if moment > self.mark.moment and subresource == self.address.subresource
        }

    def was_settled(self, met_by: CallPath = ()) -> bool:
        """Return whether the write has been retried since, or the object has gone."""
        history, since = self.history, self.mark.moment
        if history.requested < since:
            return False
        if history.deleted > since or any(one.retries(met_by) for one in self.later_writes()):
            return True
        return not self.is_create and any(
            moment > since and shows_gone(asked, self.address)
            for asked, moment in history.not_found.copy().items()
        )


_lock = Lock()
_refusals = BoundedMap[int, _Refusal](1000)  # By the id of the response's headers.
_histories = weakref.WeakValueDictionary[Hashable, _History]()  # Kept alive by the refusals.


@functools.lru_cache(maxsize=64)
def server_of(url: str) -> str:
    """Normalise a server's URL, as each client spells it differently."""
    return _SCHEME_AND_DEFAULT_PORT.sub("", url.lower()).rstrip("/")


@functools.lru_cache(maxsize=512)
def address_in(url: str) -> Address | None:
    """Return the object or collection that a request's URL names, or None if it names none."""
    split = _ROOT.fullmatch(url.replace("/namespaces//", "/"))  # An empty one means all.
    return Address.parse(split[2], server_of(split[1])) if split else None


def note_refusal(address: Address, headers: object, *, is_create: bool) -> tuple[Mark, CallPath]:
    """Remember a 409, by the response's `headers`, which the client's exception will hold too.

    Returns when it came, and the path of the code that sent the write.
    """
    headers = object() if headers is None else headers
    mark, (path, _) = lists.mark(address), callers.current_caller()
    with _lock:
        history = _histories.setdefault(address.identity, _History())
        history.unlogged[path] = now = time.monotonic()
        when = mark, now, threading.get_ident()
        _refusals.put(id(headers), _Refusal(address, is_create, headers, history, path, *when))
    return mark, path


def note_read(address: Address) -> None:
    if (history := _histories.get(address.identity)) is not None:
        history.requested = next(MOMENTS)


def note_write(address: Address, *, has_open_conflict: bool) -> Writer:
    """Remember a successful write, and return the code that is making it.

    The stack is looked at only if the object has a conflict that is WAITING, or a 409 of the last
    `_MAX_AGE` seconds that may still be logged. Otherwise the writer is `UNSEEN_WRITER`, so a
    record that comes later still gets a warning, and not silence.
    """
    history = _histories.get(address.identity)
    is_awaited = has_open_conflict or (history is not None and history.expects_record())
    writer = _current_writer(address) if is_awaited else UNSEEN_WRITER
    if history is not None:
        with _lock:
            history.written.pop((address.subresource, writer), None)
            history.written[address.subresource, writer] = history.requested = next(MOMENTS)
            if len(history.written) > _MAX_WRITERS:
                del history.written[next(iter(history.written))]
            for path in (writer.path, *writer.handling):
                history.unlogged.pop(path, None)
    return writer


def _current_writer(address: Address) -> Writer:
    """Describe the code that is writing now, and the object's 409s that it is handling."""
    path, handled = callers.current_caller()
    handling = []
    for error in chained(handled):
        if (conflict := classify(error)) is None or answer_of(error) is None:
            continue
        if (refusal := _refusal_behind(error)) is not None:
            if refusal.address.identity == address.identity:
                handling.append(refusal.path)
        elif conflict.name == address.name:
            handling.append(callers.line_that_called_client(error))
    return Writer(path, tuple(handling))


def _refusal_behind(error: BaseException | None) -> _Refusal | None:
    """Return the refusal whose response a client's exception was made from, if it was seen."""
    return None if error is None else _refusals.get(id(library_of(error).headers_in(error)))


def note_gone(address: Address, *, deleted: bool) -> None:
    """Remember that the object was deleted, or else that a request for it got a NotFound."""
    if (history := _histories.get(address.identity)) is not None:
        history.requested = next(MOMENTS)
        if deleted:
            history.deleted = history.requested
        else:
            history.not_found[address] = history.requested


def shows_gone(asked: Address, refused: Address) -> bool:
    """Return whether a 404 at `asked` proves that the object of a refused write is gone.

    A version or a subresource that is not served gives a 404 too. The refused write's own are known
    to be served, so only a 404 from those, or from the object itself, is proof.
    """
    return (
        asked.namespace == refused.namespace
        and refused.version in ("", asked.version)
        and asked.subresource in ("", refused.subresource)
    )


def locate(
    conflict: ConflictInfo,
    error: BaseException | None,
    caught: BaseException | None,
    fields: Mapping[str, object],
) -> LocatedConflict | None:
    """Find the write that a logged conflict belongs to. Return None if no object is named.

    `error` is the client's exception, and `caught` is the one that the user's code has caught,
    which may wrap it. A record's `fields` give the namespace if the request was not seen.
    """
    if (refusal := _refusal_behind(error)) is None:
        unseen = _locate_unseen(conflict, error, fields)
        if unseen is None or unseen.blind_spot is Finding.UNWATCHED or not _refusals:
            return unseen
        if (refusal := _likeliest(unseen.address)) is None:
            return unseen
    address, mark = refusal.address, refusal.mark
    if not refusal.is_logged:
        refusal.is_logged = True
        refusal.history.unlogged.pop(refusal.path, None)
    if conflict.resource == _QUOTAS != address.plural:  # An apply can be a create too.
        refusal.is_create = True
    if caught is None or caught.__traceback__ is None:
        caught = error
    met_by = () if caught is None else callers.up_to_catcher(refusal.path, caught)
    located = LocatedConflict(address, mark.moment, mark, refusal.is_create, met_by)
    if refusal.history.requested > mark.moment:
        located.was_settled, located.was_requested = refusal.was_settled(met_by), True
        located.other_write = max(refusal.later_writes().values(), default=0)
    return located


def _locate_unseen(
    conflict: ConflictInfo, error: BaseException | None, fields: Mapping[str, object]
) -> LocatedConflict | None:
    """Locate a conflict with no known request, from its Status, its exception and the record."""
    if not conflict.resource or not conflict.name:
        return None
    address = _address_in_status(conflict.resource, whereabouts(fields)[0], conflict.name)
    is_create = conflict.resource == _QUOTAS
    if error is None:
        mark = lists.mark(address)
        return LocatedConflict(address, address, mark, is_create, (), Finding.ONLY_TEXT)
    blind_spot = None
    if (url := library_of(error).unwatched_url_in(error)) is not None:
        blind_spot = Finding.UNWATCHED
        if (asked := address_in(url.partition("?")[0])) is not None:
            address = asked if asked.name else address._replace(namespace=asked.namespace)
    mark, met_by = lists.mark(address), callers.line_that_called_client(error)
    return LocatedConflict(address, weakref.ref(error), mark, is_create, met_by, blind_spot)


def whereabouts(fields: Mapping[str, object]) -> tuple[str | None, object]:
    """Return the namespace that a record's fields give, and the name of kopf's object if any.

    The namespace is that of kopf's `k8s_ref`, else `namespace`, else a `key` such as "prod/web".
    """
    handled = fields.get("k8s_ref")
    if isinstance(handled, dict):
        return handled.get("namespace"), handled.get("name")
    namespace, key = fields.get("namespace"), fields.get("key")
    if isinstance(namespace, str):
        return namespace, None
    return key.partition("/")[0] if isinstance(key, str) and key.count("/") == 1 else None, None


def _likeliest(named: Address) -> _Refusal | None:
    """Guess which recent 409 a conflict is about, when only the object's name is known.

    A 409 that was already retried is never chosen. A wrong guess then gives a false report, and not
    silence.
    """
    oldest, thread = time.monotonic() - _MAX_AGE, threading.get_ident()
    on_quota = named.resource == _QUOTAS
    with _lock:
        recent = list(itertools.takewhile(lambda r: r.time > oldest, reversed(_refusals.values())))
    return max(
        (
            refusal
            for refusal in recent
            if (refusal.address.name == named.name and refusal.address.resource == named.resource)
            or (on_quota and refusal.is_create)
            if not refusal.was_settled()
        ),
        key=lambda r: (r.address.namespace == named.namespace, not r.is_logged, r.thread == thread),
        default=None,
    )


def _address_in_status(resource: str, namespace: str | None, name: str) -> Address:
    """Build an address from the resource and the name in a Status. Its server is unknown."""
    plural, _, group = resource.lower().partition(".")
    if not resource.islower():  # A failed precondition names the kind, as in `Deployment.apps`.
        plural = usual_plural(plural)
    return Address("", sys.intern(group), "", sys.intern(plural), namespace, name)
