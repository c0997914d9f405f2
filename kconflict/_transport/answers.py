"""Decide what an answer of the API server means for the request that got it. No I/O."""

import re
from enum import Enum, auto

from kconflict._address import Address
from kconflict._clients.base import ErrorAnswer
from kconflict._json.encode import Json
from kconflict._recognise.kinds import ConflictKind, from_answer


class Meaning(Enum):
    """What an answer means for the request that got it, whichever client sent that."""

    DONE = auto()
    READ_AGAIN = auto()  # Another writer was faster.
    READ_AND_COMPARE = auto()  # Refused, but perhaps only because another writer was faster.
    WAIT = auto()  # The server is busy or stopping, and has done nothing.
    ABSENT = auto()  # The object itself does not exist.
    REFUSED = auto()  # Nothing was written.
    UNKNOWN = auto()  # The write may have been applied.


_DENIED = re.compile(r'admission webhook "[^"]*+" denied the request')
# The 500s that are known to come before the server stores anything.
_NEVER_STORED = re.compile(
    r"Internal error occurred: failed calling webhook "
    r"|failed to (?:create typed \w+|convert new) object"  # An apply that does not fit the schema.
    r"|etcdserver: request is too large$"
    r"|rpc error: code = ResourceExhausted desc = (?:trying to send|grpc: received) message larger"
)
_SHUTTING_DOWN = "apiserver is shutting down"  # The server sends this before any handler has run.


def meaning(method: str, code: int, body: Json, address: Address | None) -> Meaning:
    """Return the meaning of an answer. `body` is empty if the answer held no JSON object."""
    status = ErrorAnswer(code, body)
    if 200 <= code <= 299:
        if "metadata" in body or body.get("kind") == "APIResourceList":
            return Meaning.DONE
    elif is_denial(body):
        # A webhook can pick any code. A mutating one runs before the version is checked, so it may
        # have seen our patch applied to a rival's version.
        return Meaning.READ_AND_COMPARE if method == "PATCH" else Meaning.REFUSED
    elif 400 <= code <= 499:
        return _client_error(method, status, address)
    elif code == 500 and _NEVER_STORED.match(str(body.get("message"))):
        return Meaning.REFUSED
    elif code == 503 and body.get("message") == _SHUTTING_DOWN:
        return Meaning.WAIT
    # A redirect, a 5xx or a proxy's page does not say what became of a write.
    return Meaning.REFUSED if method == "GET" else Meaning.UNKNOWN


def is_denial(body: Json) -> bool:
    return _DENIED.match(str(body.get("message"))) is not None


def _client_error(method: str, status: ErrorAnswer, address: Address | None) -> Meaning:
    if status.code == 429:
        return Meaning.WAIT
    if status.code == 404 and method != "POST" and _names(status, address):
        return Meaning.ABSENT
    if status.code == 422 and method == "PATCH" and not status.causes:
        return Meaning.READ_AND_COMPARE  # A `test` failed, or a path of the patch is gone.
    conflict = from_answer(status)
    if conflict and method != "GET":
        lost_race = {ConflictKind.STALE, ConflictKind.REPLACED}
        if method == "POST":
            lost_race.add(ConflictKind.ALREADY_EXISTS)
        if conflict.kind in lost_race:
            return Meaning.READ_AGAIN
    return Meaning.REFUSED


def _names(status: ErrorAnswer, address: Address | None) -> bool:
    """Return whether a 404 names the object. A wrong plural or namespace gives a 404 too."""
    named = status.status.get("reason"), status.details.get("kind"), status.details.get("name")
    return address is not None and named == ("NotFound", address.plural, address.name)
