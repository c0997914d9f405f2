"""The difference that an edit makes."""

from dataclasses import dataclass
from typing import Self

from kconflict._json.diff import diff, same
from kconflict._json.encode import Json
from kconflict._json.pointer import ABSENT, Path, resolve, steps, value_at, walk


@dataclass(frozen=True, slots=True, repr=False)
class Change:
    before: Json
    after: Json
    operations: list[Json]

    @classmethod
    def between(cls, before: Json, after: Json) -> Self:
        return cls(before, after, diff(before, after))

    @property
    def paths(self) -> set[Path]:
        """The fields that it touches."""
        return set(map(self.field_of, self.operations))

    @property
    def wanted(self) -> Json:
        """`after`, with only the fields that it touches."""
        touched: Json = {}
        for *parents, last in self.paths:
            if (value := value_at(self.after, (*parents, last))) is not ABSENT:
                part = touched
                for key in parents:
                    part = part.setdefault(key, {})
                part[last] = value
        return touched

    def field_of(self, operation: Json) -> Path:
        """A list counts as one field."""
        return walk(self.before, steps(operation["path"]))[0]

    def stands_in(self, later: Json) -> bool:
        """Whether every field that it touches is still as it left it."""
        return all(same(value_at(self.after, at), value_at(later, at)) for at in self.paths)

    def is_dropped(self, sent: Json, written: Json) -> bool:
        """Whether the server has kept none of the fields that it sets."""
        paths = [steps(operation["path"]) for operation in self.operations]
        return all(resolve(written, at) is ABSENT is not resolve(sent, at) for at in paths)

    def shows_in(self, written: Json) -> bool:
        """Whether any field that it touches is no longer as it was."""
        return not all(same(value_at(self.before, at), value_at(written, at)) for at in self.paths)
