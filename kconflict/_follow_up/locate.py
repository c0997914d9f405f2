"""Find the record of the write that a logged conflict belongs to, or make one.

A 409's body names no namespace or subresource, and not always the object that was being written.
Only the request has these.
"""

import itertools
import sys
import threading
from collections.abc import Callable

from kconflict import _stack
from kconflict._address import Address, address_in, usual_plural
from kconflict._clients.registry import library_of
from kconflict._follow_up import lists, refusals
from kconflict._follow_up.callers import NOT_THE_USERS
from kconflict._follow_up.refusals import Refusal
from kconflict._follow_up.report import Reason
from kconflict._recognise.chains import FoundConflict

_QUOTAS = "resourcequotas"  # The 409 of a create under a quota names the quota, not the object.


def locate(found: FoundConflict, namespace: Callable[[], str | None]) -> Refusal | None:
    """Return the record of a conflict, or None if it names no object.

    `namespace` gives the one in its log line, which is used if the request was not seen.
    """
    conflict, error, caught = found
    if (refusal := (error and refusals.behind(error)) or _by_name(found, namespace())) is None:
        return None
    refusal.is_create |= conflict.resource == _QUOTAS != refusal.address.plural  # An apply, say.
    if caught is None or caught.__traceback__ is None:
        caught = error
    if refusal.edit is not None and (caught or not refusal.is_logged):
        met_by = _stack.path_to_catcher(refusal.path, caught, NOT_THE_USERS) if caught else ()
        refusal.lines_needed = len(met_by)
    return refusal


def _by_name(found: FoundConflict, namespace: str | None) -> Refusal | None:
    """Return a recent record of the object that a conflict names, or else a new one."""
    conflict, error, _ = found
    if not conflict.resource or not conflict.name:
        return None
    plural, _, group = conflict.resource.lower().partition(".")
    if not conflict.resource.islower():  # A failed precondition names the kind: `Deployment.apps`.
        plural = usual_plural(plural)
    address = Address("", sys.intern(group), "", sys.intern(plural), namespace, conflict.name)
    url = library_of(error).unwatched_url_in(error)
    if url is None and refusals.RECENT and (recent := _likeliest(address)):
        return recent
    if url and (asked := address_in(url.partition("?")[0])):
        address = asked if asked.name else address._replace(namespace=asked.namespace)
    # The rest of a traceback can be from other threads and tasks, which no retry's path has.
    path = _stack.innermost_line(error, NOT_THE_USERS) if error else ()
    is_create = conflict.resource == _QUOTAS
    refusal = Refusal(address, lists.mark(address), is_create, path, lines_needed=len(path))
    refusal.blind_spot = Reason.ONLY_TEXT
    if error is not None:
        refusal.blind_spot = None if url is None else Reason.UNWATCHED
        refusals.UNSEEN[error] = refusal
    return refusal


def _likeliest(named: Address) -> Refusal | None:
    """Guess which recent 409 a conflict is about, when only the object's name is known.

    A 409 that may have been retried is never chosen. A wrong guess then gives a false report, and
    not silence.
    """
    thread = threading.get_ident()
    with refusals.LOCK:
        newest_first = reversed(refusals.RECENT.values())
        recent = list(itertools.takewhile(lambda one: one[0].mark.is_recent, newest_first))
    ranks = {
        one: (one.address.namespace == named.namespace, not one.is_logged, its_thread == thread)
        for one, _, its_thread in recent
        if (one.address.name == named.name and one.address.resource == named.resource)
        or (one.is_create and named.resource == _QUOTAS)
        if one.lines_matched < 0 and not one.is_settled
    }
    return max(ranks, key=ranks.__getitem__, default=None)
