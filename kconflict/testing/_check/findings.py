"""Say what went wrong with a write, why, and how to repeat it. No value is ever shown."""

import itertools
import sysconfig
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from kconflict.testing._check.compare import Difference, Fate
from kconflict.testing._check.noise import RIVAL_LABEL
from kconflict.testing._check.run import ScenarioRun, ScenarioWrite
from kconflict.testing._faults import Aim
from kconflict.testing._rival import Edit

_MOST_FIELDS = 10
_ADD_LABEL = (
    f'lambda o: o["metadata"].setdefault("labels", {{}}).update({{"{RIVAL_LABEL}": "yes"}})'
)


class ConflictFinding(NamedTuple):
    """A finding is a write whose run raised, or ended differently, with a rival before it."""

    write: ScenarioWrite
    run: ScenarioRun
    differences: list[Difference]
    has_fixed_name: bool  # If this is false, the object has another name in each run.

    def describe(self, rival: Edit | None) -> str:
        request = self.write.request
        lines = [
            *([f"The scenario raised {_describe(self.run.error)}."] if self.run.error else []),
            *self._differences(),
            f"Likely cause: {self._cause()}",
            f"To repeat it, call this before the scenario: {self._repeat(rival)}",
        ]
        head = f"{request.method} {request.path}, answered with {self.write.status}"
        return "\n    ".join([head, *lines])

    def _differences(self) -> Iterator[str]:
        for name, group in itertools.groupby(self.differences, lambda one: one.object):
            fields = [f"{one.pointer or 'the whole object'} {one.fate.value}" for one in group]
            yield from (f"{name}: {field}" for field in fields[:_MOST_FIELDS])
            if len(fields) > _MOST_FIELDS:
                yield f"{name}: {len(fields) - _MOST_FIELDS} more fields differ"

    def _cause(self) -> str:
        write, fates = self.write, {one.fate for one in self.differences}
        later = self.run.writes[self.run.writes.index(write) + 1 :]
        was_sent_again = any(
            one.status < 300 and one.at == write.at and one.request.method == write.request.method
            for one in later
        )
        if write.status < 300 and Fate.RIVAL_UNDONE in fates:
            return (
                "this write or a later one has no resourceVersion, so it overwrote the rival's "
                "edit. Send the version that was read, or patch only your own fields."
            )
        if write.status < 300:
            return (
                "the write has no resourceVersion, so it went through on an object that had "
                "changed. Send the version that was read. If the program only reacts to the "
                "rival's edit, pass these fields in `ignore`."
            )
        if self.run.error and not was_sent_again:
            return "nothing retries the conflict. Read the object again and repeat the edit."
        if Fate.RIVAL_UNDONE in fates:
            return (
                "the retry sent an old copy of the object, which overwrote the rival's edit. "
                "Apply the edit to the object that was read again."
            )
        if self.run.error or (Fate.EXTRA in fates and was_sent_again):
            return (
                "the retry repeated a step that had already taken effect. Retry only the read "
                "and the write that conflicted."
            )
        if was_sent_again:
            return (
                "the write was dropped, or its retry repeated or left out a step. Retry exactly "
                "the read, the edit and the write that conflicted."
            )
        return (
            "the write was refused, and was not made again before the scenario ended. Read the "
            "object again and repeat the edit."
        )

    def _repeat(self, rival: Edit | None) -> str:
        at = self.write.at
        aim = Aim(
            f"{at.plural}/{at.subresource}".rstrip("/"), at.name if self.has_fixed_name else None
        )
        earlier = self.run.writes[: self.run.writes.index(self.write)]
        skip = sum(one.found_its_object and aim.matches(one.at) for one in earlier)
        keywords = aim._replace(skip=skip).as_keywords()
        if rival is not None:
            name = getattr(rival, "__name__", "")
            keywords.append(f"rival={name if name.isidentifier() else 'rival'}")
        elif self.write.status != 409 or any(d.fate is Fate.RIVAL_UNDONE for d in self.differences):
            keywords.append(f"rival={_ADD_LABEL}")  # A new version alone would not show it.
        return f"conflict_next({', '.join(keywords)})"


def _describe(error: BaseException) -> str:
    """Its type and the user's own line. Not its message, which can quote an object."""
    libraries = (*map(sysconfig.get_path, ("stdlib", "purelib")), str(Path(__file__).parents[2]))
    own = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith(tuple(f"{folder}/" for folder in libraries))
    ]
    return type(error).__name__ + (f" at {own[-1].filename}:{own[-1].lineno}" if own else "")
