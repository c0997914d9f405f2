"""The result of a write."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Generic, TypeVar

T_co = TypeVar("T_co", covariant=True)


class Outcome(StrEnum):
    """What a write did to the object."""

    CREATED = "created"
    UPDATED = "updated"
    UNCHANGED = "unchanged"
    DELETED = "deleted"
    DELETING = "deleting"
    GONE = "gone"


@dataclass(frozen=True, slots=True)
class WriteResult(Generic[T_co]):
    """The result of a successful write.

    Attributes:
        object: The object as last seen, in the read call's type. None if it was `gone`.
        outcome: What the write did.
        attempts: How many it took; 1 if there was no conflict.
    """

    object: T_co = field(repr=False)  # Results get logged, and it may be a Secret.
    outcome: Outcome
    attempts: int
