"""Put findings into words: what went wrong, its cure, and how to repeat it. No value is shown."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from kconflict.testing._activity import is_from_a_wait
from kconflict.testing._blame import describe_error
from kconflict.testing._check.case import Case, Difference
from kconflict.testing._check.compare import Fate, Field
from kconflict.testing._check.edits import ADD_LABEL, FieldEdit
from kconflict.testing._check.run import Run
from kconflict.testing._check.steps import Step
from kconflict.testing._check.trials import Race
from kconflict.testing._faults import Aim

_MOST_LINES = 10


class Advice(NamedTuple):
    """The likely cause of one kind of finding, and its cure."""

    cause: str
    cure: str


_USE_A_REF = "Make the write with ObjectRef.update"
_NO_VERSION = Advice(
    "this write or a later one has no resourceVersion, and was worked out from an earlier read.",
    f"{_USE_A_REF}, also in place of a kopf handler's `patch`. Or send the version that was "
    "read, and read again after a conflict.",
)
_OLD_COPY = Advice(
    "the program sent an old copy of the object with a new resourceVersion.",
    f"{_USE_A_REF}, or apply the edit to the object that was read last.",
)
_NOT_RETRIED = Advice(
    "nothing retries the conflict.", f"{_USE_A_REF}, or read the object again and repeat the edit."
)
_DROPPED = _NOT_RETRIED._replace(
    cause="the write was refused, and was not made again before the scenario ended."
)
_RETRY_EXACTLY = "Retry exactly the read, the edit and the write that conflicted."
_REPEATED = Advice("the retry repeated a step that had already taken effect.", _RETRY_EXACTLY)
_INEXACT_RETRY = Advice(
    "the write was dropped, or its retry repeated or left out a step.", _RETRY_EXACTLY
)
_CREATE_WITH_A_REF = "Use ObjectRef.create_if_absent, create_or_update or apply"
_RACED_CREATE = Advice(
    "the program counts on the object still being absent after it has looked.",
    f"{_CREATE_WITH_A_REF}, or go on after AlreadyExists as if the object had been found.",
)
_OWN_CREATE = Advice(
    "the program tried again, and met AlreadyExists for the object that it had created itself.",
    f"{_CREATE_WITH_A_REF}, or take AlreadyExists for a success.",
)
_SECOND_OBJECT = Advice(
    "the program tried again, and created a second object, as generateName or the program itself "
    "makes up a new name each time.",
    "Give the object a name that is the same each time, such as its owner's, and create it with "
    "ObjectRef.create_if_absent.",
)
_ERASES_LABEL = Advice(
    "the program erases the label whenever it runs, race or not, as it would any other writer's.",
    "Change only your own labels, and keep the rest of the object that you read. If the program "
    f'is meant to do this, accept it with ignore=["{ADD_LABEL.pointer}"].',
)


class Finding(NamedTuple):
    """One cause, with the writes that show it."""

    advice: Advice
    writes: list[Step]
    error: str | None
    differences: list[Difference]
    races: dict[str, str]  # What was done to the first of the writes, and how to repeat that.

    @classmethod
    def of(cls, case: Case) -> "Finding":
        differences = case.differences()
        error = _describe_error(case.disturbed[0]) if case.has_raised else None
        advice = _advice(case, differences)
        repeat = _how_to_repeat(case, differences)
        return cls(advice, [case.write], error, differences, {_describe_race(case): repeat})

    @classmethod
    def of_erased_label(cls, case: Case) -> "Finding":
        name = case.write.target._replace(name=case.trial.write.at.name)
        difference = Difference(name, ADD_LABEL.pointer, Fate.RIVAL_UNDONE, None)
        repeat = "To repeat it, give the object another label before the scenario."
        race = "A rival added a label, once just before the write and once at the very start."
        return cls(_ERASES_LABEL, [case.write], None, [difference], {race: repeat})

    def has_same_cause(self, other: "Finding") -> bool:
        """Tell whether two findings have one cure, and share a write, an error or a field.

        Whatever their cures, they also have one cause if the same edit of the rival's is gone. One
        write that overwrites the object does that to a rival before any earlier write.
        """
        if self.advice == other.advice:
            return not self._signs().isdisjoint(other._signs())
        undone = {one for one in self.differences if one.fate is Fate.RIVAL_UNDONE}
        is_race = _ERASES_LABEL not in (self.advice, other.advice)
        return is_race and not undone.isdisjoint(other.differences)

    def _signs(self) -> set[object]:
        fields = ((one.object.resource, one.pointer) for one in self.differences)
        return {*(write.key for write in self.writes), *filter(None, [self.error]), *fields}

    def joined_with(self, later: "Finding") -> "Finding":
        """Return one finding for two with the same cause. If the cures differ, the later leads."""
        lead, rest = (self, later) if self.advice == later.advice else (later, self)
        is_same_write = lead.writes[0].key == rest.writes[0].key
        listed = {write.key for write in lead.writes}
        return Finding(
            lead.advice,
            [*lead.writes, *(write for write in rest.writes if write.key not in listed)],
            lead.error or rest.error,
            list(dict.fromkeys([*lead.differences, *rest.differences])),
            lead.races | (rest.races if is_same_write else {}),
        )

    def describe(self) -> str:
        first, *others = map(_describe_write, self.writes)
        lines = [
            first,
            *_at_most((f"and {write}" for write in others), "writes show it"),
            *self.races,
            *([self.error] if self.error else []),
            *_at_most(map(_describe_difference, self.differences), "fields differ", 20),
            f"Likely cause: {self.advice.cause}",
            f"Cure: {self.advice.cure}",
            *self.races.values(),
        ]
        return "\n    ".join(lines)


def describe_all(findings: list[Finding], checked: int) -> str:
    blamed = len({write.key for finding in findings for write in finding.writes})
    head = f"A conflict changes the outcome for {blamed} of the {checked} writes that were checked."
    numbered = (f"{number}. {one.describe()}" for number, one in enumerate(findings, 1))
    return "\n\n".join([head, *numbered])


def describe_self_conflict(fields: list[Field]) -> str:
    lines = [
        "The program conflicts with itself: with no rival, its own writes met a 409, and the "
        "object ends differently from run to run.",
        *_at_most((f"{_describe_field(field)} varies" for field in fields), "fields vary"),
        "Likely cause: threads, tasks or handlers write the same object, and one of them drops or "
        "overwrites an edit.",
        f"Cure: {_USE_A_REF}. If a field may rightly vary, pass it in `ignore`.",
    ]
    return "\n    ".join(lines)


def describe_dead_threads(sentences: list[str]) -> str:
    head = "The program loses a thread even with no rival, so the rest of its work is not checked."
    return "\n    ".join([head, *_at_most(sentences, "threads died")])


def describe_left_out(fields: list[Field]) -> Iterator[str]:
    """Yield a line for each object that has fields which vary by themselves."""
    for name in dict.fromkeys(field.object for field in fields):
        pointers = (field.pointer or "the whole object" for field in fields if field.object == name)
        listed = ", ".join(_at_most(pointers, "fields", 30))
        yield f"left out, as it varies by itself: {name}: {listed}"


def _describe_field(field: Field | Difference) -> str:
    return f"{field.object}: {field.pointer or 'the whole object'}"


def _at_most(lines: Iterable[str], what: str, limit: int = _MOST_LINES) -> Iterator[str]:
    rest = iter(lines)
    yield from itertools.islice(rest, limit)
    if more := sum(1 for _ in rest):
        yield f"{more} more {what}"


def _describe_write(write: Step) -> str:
    name = f' for "{write.at.name}"' if write.method == "POST" and write.at.name else ""
    return f"{write.method} {write.path}{name}, answered with {write.status}"


def _describe_difference(difference: Difference) -> str:
    when = f" at wait_until_quiet number {difference.wait}" if difference.wait else ""
    return f"{_describe_field(difference)} {difference.fate.value}{when}"


def _describe_error(run: Run) -> str:
    assert run.error
    if run.failed_handler:
        return (
            f"The handler {run.failed_handler} failed for good, with {describe_error(run.error)}."
        )
    if is_from_a_wait(run.error):
        return f"wait_until_quiet raised TimeoutError: {run.error}"
    return f"The scenario raised {describe_error(run.error)}."


def _describe_race(case: Case) -> str:
    race = case.trial.race
    if race is Race.LOST_ANSWER:
        return "The object was stored, but the answer was lost."
    if race is Race.CREATED_FIRST:
        return "A rival created the object first, after the program had looked for it."
    if race is Race.USERS_RIVAL:
        return "Your rival got in just before the write."
    deeds = " and ".join(edit.describe() for edit in _own_edits(case)) or "moved the version"
    moment = "the program's last read" if race is Race.BEFORE_LAST_READ else "the write"
    return f"Just before {moment}, a rival {deeds}."


def _own_edits(case: Case) -> list[FieldEdit]:
    """Return those of the check's own edits that the server kept."""
    made, touched = case.disturbed[0].made_edits, case.touched
    return [
        edit
        for edit in (made.edits if made else ())
        if isinstance(edit, FieldEdit)
        and (edit == ADD_LABEL or any(edit.route[: len(path)] == path for path in touched))
    ]


def _advice(case: Case, differences: list[Difference]) -> Advice:
    race, write, steps = case.trial.race, case.write, case.disturbed[0].steps
    if race is Race.CREATED_FIRST:
        return _RACED_CREATE
    if race is Race.LOST_ANSWER:
        return _OWN_CREATE if case.trial.has_fixed_name else _SECOND_OBJECT
    if write.status < 300:
        return _OLD_COPY if race is Race.BEFORE_LAST_READ else _NO_VERSION
    fates = {one.fate for one in differences}
    was_sent_again = any(
        (one.target, one.method) == (write.target, write.method) and one.status < 300
        for one in itertools.dropwhile(lambda step: step is not write, steps)
    )
    if not was_sent_again:
        return _NOT_RETRIED if case.has_raised else _DROPPED
    if Fate.RIVAL_UNDONE in fates:
        return _OLD_COPY
    return _REPEATED if case.has_raised or Fate.EXTRA in fates else _INEXACT_RETRY


def _how_to_repeat(case: Case, differences: list[Difference]) -> str:
    race, write = case.trial.race, case.write
    resource = f"{write.at.plural}/{write.at.subresource}".rstrip("/")
    aim = Aim(resource, write.at.name if case.trial.has_fixed_name else None)
    skip = sum(
        aim.matches(at) and _is_counted(race, method, status)
        for method, at, status in case.disturbed[0].writes_before_rival
    )
    keywords = aim._replace(skip=skip).as_keywords()
    call = "To repeat it, call this before the scenario:"
    if race is Race.LOST_ANSWER:
        return f"{call} lose_next_response({', '.join(keywords)})"
    if race is Race.CREATED_FIRST:
        return (
            "To repeat it, `load` the object between the program's look and its create. The "
            f"answer alone comes from fail_next({', '.join(['409', *keywords])})"
        )
    if race is Race.BEFORE_LAST_READ:
        return (
            "To repeat it, `load` that change between the program's last two reads of the object."
        )
    if race is Race.USERS_RIVAL:
        name = getattr(case.trial.intrusion.edits[0], "__name__", "")
        keywords.append(f"rival={name if name.isidentifier() else 'rival'}")
    # For a write that was simply refused, a new version is enough.
    elif write.status != 409 or any(one.fate is Fate.RIVAL_UNDONE for one in differences):
        codes = [code for edit in _own_edits(case) if (code := edit.as_code())]
        if not codes:
            call = "To repeat it, write that edit as a function `rival`, and call:"
        body = codes[0] if len(codes) == 1 else f"({', '.join(codes)})"
        keywords.append(f"rival=lambda o: {body}" if codes else "rival=rival")
    return f"{call} conflict_next({', '.join(keywords)})"


def _is_counted(race: Race, method: str, status: int) -> bool:
    """Tell whether the fault that repeats a race counts an earlier write towards its `skip`."""
    if race is Race.LOST_ANSWER:
        return status < 300
    return race is Race.CREATED_FIRST or (method != "POST" and status not in (201, 404))
