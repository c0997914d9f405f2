"""Pair up the parts of several versions of a map, a list or a collection of objects.

Parts belong together if they have the same key or name, whatever their order. A name may also be
made up anew in each run. With `web` in every run, `job-x1` in the first and `job-y2` in the second,
there are two rows: `web`, and the two jobs, which are paired because they are most alike.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from kconflict._json.encode import canonical
from kconflict._json.rebase import merge_key

Version = TypeVar("Version", bound=Hashable)


class Part(NamedTuple):
    """One entry of a map, one element of a list, or one object of a collection."""

    step: str  # Its key, its index or its name, as a finding shows it.
    identity: Hashable
    value: Any


def parts_of(containers: Mapping[Version, Any]) -> dict[Version, list[Part]]:
    """Split each version of a map or a list into its parts."""
    lists = [one for one in containers.values() if isinstance(one, list)]
    repeated = {key for one in lists for key, n in Counter(map(merge_key, one)).items() if n > 1}

    def identity(element: Any) -> Hashable:
        key = merge_key(element)
        return key if key and key not in repeated else canonical(element)

    return {
        version: [Part(key, key, value) for key, value in container.items()]
        if isinstance(container, dict)
        else [Part(str(index), identity(one), one) for index, one in enumerate(container)]
        for version, container in containers.items()
    }


def line_up(
    parts: Mapping[Version, list[Part]], alike: Collection[Collection[Version]]
) -> list[dict[Version, Part]]:
    """Return a row for each part, which holds that part in each version that has it.

    `alike` has groups of versions that come from runs of the same kind. A name that a whole group
    has is not made up, and is paired with no other.
    """
    by_identity: dict[Hashable, dict[Version, Part]] = defaultdict(dict)
    for version, its_parts in parts.items():
        seen: Counter[Hashable] = Counter()
        for part in its_parts:
            seen[part.identity] += 1
            by_identity[part.identity, seen[part.identity]][version] = part
    fixed, loose = [], defaultdict(list)
    for row in by_identity.values():
        if any(group and row.keys() >= set(group) for group in alike):
            fixed.append(row)
        else:
            loose[next(iter(row))].append(row)
    joined: list[dict[Version, Part]] = []
    for newcomers in loose.values():
        joined += _join_most_alike(joined, newcomers)
    return fixed + joined


def _join_most_alike(
    rows: list[dict[Version, Part]], newcomers: list[dict[Version, Part]]
) -> list[dict[Version, Part]]:
    """Add each newcomer to the row that it most resembles and fits in. Return those left over."""
    theirs = list(map(_leaves_of, rows))
    pairs = sorted(
        (-len(ours & theirs[place]), len(theirs[place]), place, index)
        for index, ours in enumerate(map(_leaves_of, newcomers) if rows else ())
        for place, row in enumerate(rows)
        if row.keys().isdisjoint(newcomers[index])
    )
    left = dict(enumerate(newcomers))
    for *_, place, index in pairs:
        if index in left and rows[place].keys().isdisjoint(left[index]):
            rows[place].update(left.pop(index))
    return list(left.values())


def _leaves_of(row: Mapping[Version, Part]) -> set[tuple[str, str]]:
    return {leaf for part in row.values() for leaf in _leaves(part.value, "")}


def _leaves(value: Any, path: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for key, child in value.items():
            yield from _leaves(child, f"{path}/{key}")
    elif isinstance(value, list):
        for child in value:
            yield from _leaves(child, path)
    else:
        yield path, repr(value)
