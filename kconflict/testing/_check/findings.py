"""Put findings into words: what went wrong, its cure, and how to repeat it. No value is shown."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from kconflict.testing._activity import is_from_a_wait
from kconflict.testing._blame import describe_error
from kconflict.testing._check.case import Case, Difference
from kconflict.testing._check.compare import Fate, Field
from kconflict.testing._check.disturbances.base import USE_A_REF, Advice, Disturbance
from kconflict.testing._check.limit import Endless
from kconflict.testing._check.run import Run
from kconflict.testing._check.steps import Step

_MOST_LINES = 10
# In lines. Findings past that get one line each. Under CI, pytest prints the message twice.
_LONGEST_MESSAGE = 33
_LOOK_FURTHER = "It is the same if the rival comes just after it, so look at the later writes."


class Finding(NamedTuple):
    """One cause, with the writes that show it."""

    advice: Advice
    writes: list[Step]
    error: str | None
    differences: list[Difference]
    races: dict[str, str]  # What was done to the first of the writes, and how to repeat that.
    is_another_writes_fault: bool
    output: list[str]  # What the program printed and logged in one disturbed run.

    @classmethod
    def of(cls, trial: Disturbance, case: Case) -> "Finding":
        error = _describe_error(case.disturbed[0]) if case.has_raised else None
        races = {trial.describe(case): trial.how_to_repeat(case)}
        return cls(
            trial.advice(case),
            [case.write],
            error,
            case.reached_differences() if error else case.differences(),
            races,
            case.is_another_writes_fault(),
            case.disturbed[0].output,
        )

    def has_same_cause(self, other: "Finding") -> bool:
        """Tell whether two findings have one cure, and share a write, an error or a field.

        Whatever their cures, they also have one cause if the same edit of the rival's is gone. One
        write that overwrites the object does that to a rival before any earlier write.
        """
        if self.advice.is_like(other.advice):
            return not self._signs().isdisjoint(other._signs())
        undone = {one for one in self.differences if one.fate is Fate.RIVAL_UNDONE}
        return not undone.isdisjoint(other.differences)

    def _signs(self) -> set[object]:
        fields = ((one.object.resource, one.pointer, one.fate) for one in self.differences)
        return {*(write.key for write in self.writes), *filter(None, [self.error]), *fields}

    def joined_with(self, later: "Finding") -> "Finding":
        """Return one finding for two with the same cause. If the cures differ, the later leads."""
        if self.is_another_writes_fault or later.is_another_writes_fault:
            return later if self.is_another_writes_fault else self
        lead, rest = (self, later) if self.advice.is_like(later.advice) else (later, self)
        is_same_write = lead.writes[0].key == rest.writes[0].key
        listed = {write.key for write in lead.writes}
        return lead._replace(
            writes=[*lead.writes, *(write for write in rest.writes if write.key not in listed)],
            error=lead.error or rest.error,
            differences=list(dict.fromkeys([*lead.differences, *rest.differences])),
            races=lead.races | (rest.races if is_same_write else {}),
        )

    def describe(self, most_fields: int) -> str:
        first, *others = map(_describe_write, self.writes)
        lines = [
            first,
            *_at_most((f"and {write}" for write in others), "writes show it"),
            *self.races,
            *([_LOOK_FURTHER] if self.is_another_writes_fault else []),
            *([self.error] if self.error else []),
            *_at_most(map(_describe_difference, self.differences), "fields differ", most_fields),
            f"Likely cause: {self.advice.cause}",
            f"Cure: {self.advice.cure}",
            *self.races.values(),
        ]
        return "\n    ".join(lines)


def describe_all(findings: list[Finding], checked: int) -> str:
    blamed = len({write.key for finding in findings for write in finding.writes})
    text = (
        f"A conflict or a failure changes the outcome for {blamed} of the {checked} writes that "
        "were checked."
    )
    brief: list[str] = []
    for number, one in enumerate(findings, 1):
        full = f"\n\n{number}. {one.describe(max(4, 20 // len(findings)))}"
        if brief or (text + full).count("\n") > _LONGEST_MESSAGE:
            brief.append(f"{number}. {_describe_write(one.writes[0])}: {one.advice.cause}")
        else:
            text += full
    return "\n".join([text, *([""] if brief else []), *_at_most(brief, "findings")])


def describe_self_conflict(fields: list[Field]) -> str:
    lines = [
        "The program conflicts with itself: with no rival, its own writes met a 409, and the "
        "object ends differently from run to run.",
        *_at_most((f"{_describe_field(field)} varies" for field in fields), "fields vary"),
        "Likely cause: threads, tasks or handlers write the same object, and one of them drops or "
        "overwrites an edit.",
        f"Cure: {USE_A_REF}. If a field may rightly vary, pass it in `ignore`.",
    ]
    return "\n    ".join(lines)


def describe_dead_threads(sentences: list[str]) -> str:
    head = "The program loses a thread even with no rival, so the rest of its work is not checked."
    return "\n    ".join([head, *_at_most(sentences, "threads died")])


def describe_left_out(fields: list[Field]) -> Iterator[str]:
    """Yield a text for each object that has fields which vary by themselves."""
    for name in dict.fromkeys(field.object for field in fields):
        pointers = (field.pointer or "the whole object" for field in fields if field.object == name)
        yield f"{name}: {', '.join(_at_most(pointers, 'fields', 30))}"


def describe_note(head: str, items: Iterable[str]) -> str:
    return f"{head}: {'; '.join(_at_most(dict.fromkeys(items), 'like these', 20))}"


def name_of(write: Step) -> str:
    return f"{write.method} {write.at}{_place_of(write, 1).replace(f' {Path.cwd()}/', ' ')}"


def _describe_field(field: Field | Difference) -> str:
    return f"{field.object}: {field.pointer or 'the whole object'}"


def _at_most(lines: Iterable[str], what: str, limit: int = _MOST_LINES) -> Iterator[str]:
    rest = iter(lines)
    yield from itertools.islice(rest, limit)
    if more := sum(1 for _ in rest):
        yield f"{more} more {what}"


def _describe_write(write: Step) -> str:
    name = f' for "{write.at.name}"' if write.method == "POST" and write.at.name else ""
    answer = "whose answer was lost" if write.is_answer_lost else f"answered with {write.status}"
    return f"{write.method} {write.path}{name}, {answer}{_place_of(write, 2)}"


def _place_of(write: Step, depth: int) -> str:
    """Say which lines sent a write. The innermost is often a helper that many others call."""
    lines = ", called at ".join(f"{file}:{line}" for file, line, _ in write.code[:depth])
    return lines and f", at {lines}"


def _describe_difference(difference: Difference) -> str:
    when = f" at wait_until_quiet number {difference.wait}" if difference.wait else ""
    return f"{_describe_field(difference)} {difference.fate.value}{when}"


def _describe_error(run: Run) -> str:
    assert run.error
    what = describe_error(run.error)
    if run.failed_handler:
        return f"The handler {run.failed_handler} failed for good, with {what}."
    if isinstance(run.error, Endless):
        return str(run.error)
    if is_from_a_wait(run.error):
        return f"wait_until_quiet raised TimeoutError: {run.error}"
    return f"The scenario raised {what}."
