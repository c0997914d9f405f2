"""Sort a 409 by its Status. Most kinds share the reason "Conflict", so the message decides."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from kconflict._clients.base import ErrorAnswer


class ConflictKind(StrEnum):
    """Why the server answered 409. Only `STALE` is cured by reading again.

    `RESENT` looks stale, but the client had sent that write before and got no usable answer. The
    write may have conflicted with itself, so a retry could apply it twice.
    """

    STALE = "stale"
    ALREADY_EXISTS = "already_exists"
    FIELD_MANAGER = "field_manager"
    REPLACED = "replaced"
    OTHER = "other"
    RESENT = "resent"


@dataclass(frozen=True, slots=True)
class ConflictInfo:
    """One 409 from the API server.

    Attributes:
        kind: Why it was sent.
        resource: As the server names it, such as `deployments.apps`; None if it does not.
        name: The object's name; None if the server does not give it.
        message: The server's message; empty if there was none.
    """

    kind: ConflictKind
    resource: str | None
    name: str | None
    message: str


_SUBJECT = re.compile(
    r'(?:Operation cannot be fulfilled on |object is being deleted: )?([\w./-]++) \\*+"([^"\\]*+)'
)
# The first match wins: a webhook's denial or a field manager's name can contain a later wording.
_WORDINGS = (
    (ConflictKind.OTHER, ("denied the request", "denied request")),
    (ConflictKind.FIELD_MANAGER, ("apply failed with",)),
    (ConflictKind.ALREADY_EXISTS, ("already exists", "alreadyexists")),
    (ConflictKind.REPLACED, ("uid in precondition", "uid mismatch")),
    (
        ConflictKind.STALE,
        (
            "object has been modified",
            "object was modified",
            "resourceversion in precondition",
            "resourceversion in the precondition",
        ),
    ),
)
_UID = re.compile(r"\buids?\b")
_NO_MATCH = re.compile(r"not match|n't match|mismatch")
_SAYS_NOTHING = ("", "conflict", "409 conflict", "operation cannot be fulfilled")


def _kind_in(message: str) -> ConflictKind | None:
    """Return the kind that a server's message states, or None if the wording is unknown."""
    subject = _SUBJECT.match(message)  # Skip the object's name, which could match a wording.
    lowered = message[subject.end() if subject else 0 :].lower()
    if "uid" in lowered and _UID.search(lowered) and _NO_MATCH.search(lowered):
        lowered += " uid mismatch"  # The server words this in many ways.
    for kind, wordings in _WORDINGS:
        for wording in wordings:
            if wording in lowered:
                return kind
    return None


def from_message(message: str, kind: ConflictKind | None = None) -> ConflictInfo:
    """Classify a 409 of which only the message is known."""
    subject = _SUBJECT.match(message)
    resource, name = subject.groups() if subject else (None, None)
    return ConflictInfo(kind or _kind_in(message) or ConflictKind.OTHER, resource, name, message)


def from_answer(answer: ErrorAnswer) -> ConflictInfo | None:
    """Classify an answer that is known to come from Kubernetes. Return None if it is no 409."""
    if answer.code != 409:
        return None
    message = str(answer.status.get("message") or "")
    details = answer.details
    says_nothing = message.lower() in _SAYS_NOTHING
    kind = _kind_in(answer.text if says_nothing else message)
    if kind is not ConflictKind.OTHER and answer.status.get("reason") == "AlreadyExists":
        kind = ConflictKind.ALREADY_EXISTS
    elif "causes" in details and "FieldManagerConflict" in (c.get("reason") for c in answer.causes):
        kind = ConflictKind.FIELD_MANAGER
    elif kind is None:
        # A real server always explains itself. A bare 409 is a test double, and means stale.
        kind = ConflictKind.STALE if says_nothing else ConflictKind.OTHER
    if details.get("kind") and details.get("name"):
        resource = f"{details['kind']}.{details.get('group') or ''}".rstrip(".")
        return ConflictInfo(kind, resource, str(details["name"]), message)
    return from_message(message, kind)


def from_status(status: Mapping[str, Any], code: int | None = None) -> ConflictInfo | None:
    """Classify a mapping of unknown origin. Return None unless it looks like a 409 Status."""
    is_status = (
        status.get("kind") == "Status"
        or status.get("reason") in ("Conflict", "AlreadyExists")
        or _kind_in(str(status.get("message"))) is ConflictKind.STALE
    )
    return from_answer(ErrorAnswer(code or status.get("code"), status)) if is_status else None


def all_stale(conflicts: list[ConflictInfo]) -> bool:
    return all(conflict.kind is ConflictKind.STALE for conflict in conflicts)
