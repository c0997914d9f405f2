"""An object as the server holds it."""

from typing import NamedTuple

from kconflict._json.encode import Json


class Stored(NamedTuple):
    content: bytes
    json: Json  # Shared, and never edited.
    is_seen: bool = False  # It comes from the caller, not from a read.

    @property
    def metadata(self) -> Json:
        return self.json["metadata"]  # type: ignore[no-any-return]

    @property
    def uid(self) -> str | None:
        return self.metadata.get("uid")

    @property
    def version(self) -> str:
        return self.metadata["resourceVersion"]  # type: ignore[no-any-return]

    @property
    def is_terminating(self) -> bool:
        return "deletionTimestamp" in self.metadata

    @property
    def holds(self) -> list[str]:
        """What keeps it from going, once it is deleted."""
        finalizers = self.metadata.get("finalizers") or []
        if self.json.get("kind") == "Namespace":
            finalizers = [*finalizers, *self.json.get("spec", {}).get("finalizers", ())]
        holds = [f"the finalizer {name}" for name in finalizers]
        if seconds := self.metadata.get("deletionGracePeriodSeconds"):
            holds.append(f"a grace period of {seconds} s")
        return holds

    def __repr__(self) -> str:
        return "Stored(...)"  # It may be a Secret, and tenacity prints results.
