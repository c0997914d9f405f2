"""Find the fields that vary from run to run because the program races with itself."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import groupby

from kconflict._json.diff import ABSENT, steps
from kconflict._json.encode import canonical
from kconflict.testing._check.compare import Field, Role
from kconflict.testing._check.snapshot import ObjectName
from kconflict.testing._check.steps import Step


def has_raced(runs: list[list[Step]]) -> bool:
    """Tell whether the program's own writes have got in each other's way in an undisturbed run."""
    return any(_conflicted(run) or set(_overlapping_patches(run)) for run in runs)


def contested(varying: Iterable[Field], runs: list[list[Step]]) -> list[Field]:
    """Return those of the varying fields over which the program has raced in an undisturbed run."""
    writes = [step for run in runs for step in run if step.is_for_existing_object]
    conflicted = _conflicted(writes)
    overlapped = {name for run in runs for name in _overlapping_patches(run)}
    return [
        field
        for field in varying
        # With no 409 to go by, only a count is sure to be meant to build on what was read.
        if (field.object in conflicted or (field.object in overlapped and _is_count(field)))
        and _is_written(field, writes)
    ]


def _conflicted(run: list[Step]) -> set[ObjectName]:
    return {ObjectName.of(s.at) for s in run if s.is_for_existing_object and s.status == 409}


def _overlapping_patches(run: list[Step]) -> Iterator[ObjectName]:
    """Yield the objects that were read twice, and then written twice without a version."""
    reads: Counter[ObjectName] = Counter()  # Those that no write has followed yet.
    just_written = set()
    for step in run:
        name = ObjectName.of(step.at)
        if step.method == "GET":
            reads[name] += 1
            just_written.discard(name)
        elif step.is_for_existing_object and not step.has_version and reads[name]:
            reads[name] -= 1
            if name in just_written:
                yield name
            just_written.add(name)


def _is_written(field: Field, writes: list[Step]) -> bool:
    """Tell whether a write sets a field. Other fields, such as a node port, can vary too."""
    path = steps(field.pointer)
    # A write that was lost has changed nothing, but leaves its field missing.
    return ABSENT in field.of(Role.UNDISTURBED) or any(
        path[: len(changed)] == changed for step in writes for changed in step.fields
    )


def _is_count(field: Field) -> bool:
    """Tell whether a field is a small whole number in every undisturbed run."""
    return all(re.fullmatch(r"\d{1,9}", str(value)) for value in field.of(Role.UNDISTURBED))


def is_time_or_random(field: Field) -> bool:
    """Tell whether a field that varies by itself does so as a clock or a random text does.

    Neither is ever missing, or comes back to an earlier value. A small number is taken for a count,
    unless it rises in every run, as a resourceVersion does.
    """
    values = field.of(Role.UNDISTURBED)
    if any(value is ABSENT for value in values):
        return False
    if _is_count(field):
        numbers = list(map(int, values))
        return numbers == sorted(set(numbers))
    changes = [text for text, _ in groupby(map(canonical, values))]
    return len(changes) == len(set(changes))
