"""The difference that an edit makes."""

from dataclasses import dataclass
from typing import Self

from kconflict._json.diff import diff, same
from kconflict._json.encode import Json
from kconflict._json.pointer import ABSENT, Path, resolve, steps, value_at, walk
from kconflict._writes.ignored import is_blank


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

    def was_made(self, sent: Json, written: Json) -> bool:
        """Whether it had an effect, as one of the edits that led to `sent`."""
        for operation in self.operations:
            path = steps(operation["path"])
            if operation["op"] != "replace" and isinstance(resolve(self.before, path[:-1]), list):
                path = path[:-1]  # The elements behind it have moved.
            was, meant, asked, got = (
                resolve(item, path) for item in (self.before, self.after, sent, written)
            )
            # The server leaves out a zero value, as it does a field that it does not know.
            is_dropped = got is ABSENT and asked is not ABSENT and not is_blank(asked)
            is_overwritten = not same(meant, asked)
            if not is_dropped and (is_overwritten or not same(was, got)):
                return True
        return False

    def shows_in(self, written: Json) -> bool:
        """Whether any field that it touches is no longer as it was."""
        return not all(same(value_at(self.before, at), value_at(written, at)) for at in self.paths)
