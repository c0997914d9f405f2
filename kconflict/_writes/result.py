"""The result of a write."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import TYPE_CHECKING, Any, Generic, TypeVar

T_co = TypeVar("T_co", covariant=True)


class Outcome(StrEnum):
    """What a write did to the object."""

    CREATED = "created"
    UPDATED = "updated"
    UNCHANGED = "unchanged"
    DELETED = "deleted"
    DELETING = "deleting"
    GONE = "gone"


class _DecodedOnDemand:
    """Fills the slot `object` at its first use, if `decoded_on_demand` has left it empty."""

    __slots__ = ("_decode",)

    if not TYPE_CHECKING:  # Or mypy would accept any attribute.

        def __getattr__(self, name):
            if name == "object" and (decode := self._decode):
                object.__setattr__(self, name, decode())
                object.__setattr__(self, "_decode", None)
            return object.__getattribute__(self, name)


@dataclass(frozen=True, slots=True)
class WriteResult(_DecodedOnDemand, Generic[T_co]):
    """The result of a successful write.

    Attributes:
        object: The object as last seen, in the read call's type. None if it was `gone`.
        outcome: What the write did.
        attempts: How many it took; 1 if there was no conflict.
    """

    object: T_co = field(repr=False)  # Results get logged, and it may be a Secret.
    outcome: Outcome
    attempts: int


def decoded_on_demand(
    decode: Callable[[], object], outcome: Outcome, attempts: int
) -> WriteResult[Any]:
    """Return a result that calls `decode` only if its object is asked for.

    Most callers never ask. Decoding is a tenth of a write's work, and would give each member of a
    batch its own copy of the object.
    """
    result = WriteResult(None, outcome, attempts)
    object.__delattr__(result, "object")
    object.__setattr__(result, "_decode", decode)
    return result
