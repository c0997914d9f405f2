"""Compare what a run with a rival left with what the two undisturbed runs left."""

import json
from collections.abc import Iterable, Iterator
from enum import Enum
from typing import Any, NamedTuple

from kconflict._json.diff import ABSENT, child, same, steps
from kconflict._json.encode import Json
from kconflict.testing._check import noise
from kconflict.testing._check.line_up import Part, Row, Version, line_up
from kconflict.testing._rival import RivalEdit

Objects = dict[str, list[Json]]  # These are a server's objects, by resource.

FIRST, SECOND, BEFORE_RIVAL, AFTER_RIVAL, INITIAL, DISTURBED = Version
# The first of these that a list element has is what identifies it.
_IDENTIFYING = ("name", "type", "key", "id", "mountPath", "containerPort", "port", "ip")
# A random string this long does not come out as the old one by chance.
_UNGUESSABLE = 8


class Fate(Enum):
    """This says how a field or an object differs, in the words of a finding."""

    MISSING = "is missing"
    EXTRA = "is extra"
    CHANGED = "is changed"
    RIVAL_UNDONE = "was written by the rival, and that is gone"


class Difference(NamedTuple):
    """This is one way in which a run with a rival ended differently."""

    object: str  # This names the resource, the namespace and the object.
    pointer: str  # It is empty if the whole object is meant.
    fate: Fate


class Comparison:
    """This finds the differences that one rival made, and leaves out all that are noise."""

    def __init__(
        self,
        versions: dict[Version, Objects],
        ignore: Iterable[str],
        edit: RivalEdit | None,
        *,
        was_replaced: bool,
    ) -> None:
        self._versions = versions
        self._ignore = ignore
        self._was_replaced = was_replaced  # A PUT went through over the rival's edit.
        self._uids = {item["metadata"].get("uid") for v in Version for item in self._all(v)}
        # If a generation has moved, every `observedGeneration` may rightly differ too.
        pairs = [(self._all(FIRST), self._all(DISTURBED))]
        pairs += [([edit.before], [edit.after])] if edit else []
        self._generation_moved = any(_generations(a) != _generations(b) for a, b in pairs)
        self._rivals_words = noise.words_of_rival(edit, self._all(FIRST)) if edit else []

    def differences(self) -> Iterator[Difference]:
        for resource in sorted({name for objects in self._versions.values() for name in objects}):
            parts = {
                version: [self._object(resource, item) for item in objects.get(resource, ())]
                for version, objects in self._versions.items()
            }
            for row in line_up(parts, self._is_copy):
                name = f'{resource} "{_shown(row).step}"'
                for pointer, fate in self._compare_object(row, resource):
                    yield Difference(name, pointer, fate)

    def _compare_object(self, row: Row, resource: str) -> Iterator[tuple[str, Fate]]:
        if DISTURBED not in row:
            if FIRST in row and SECOND in row:
                yield "", Fate.MISSING
        elif FIRST in row or SECOND in row:
            yield from self._compare(row, resource, "")
        elif not self._is_copy(row[DISTURBED]):
            yield "", Fate.EXTRA

    def _compare(self, row: Row, resource: str, pointer: str) -> Iterator[tuple[str, Fate]]:
        values = {v: row[v].value if v in row else ABSENT for v in Version}
        by_rival = not same(values[BEFORE_RIVAL], values[AFTER_RIVAL])
        if not by_rival and same(values[FIRST], values[DISTURBED]):
            return
        # The initial version is only ever asked for a plain value, so its shape does not count.
        shapes = {type(part.value) for version, part in row.items() if version is not INITIAL}
        is_only_empty = DISTURBED not in row and not values[FIRST] and not by_rival
        if shapes in ({dict}, {list}) and not is_only_empty:
            found = list(self._compare_parts(row, shapes.pop(), resource, pointer))
            if not found and _was_only_reordered(values):
                found = [(pointer, Fate.CHANGED)]
        else:
            fate = self._judge(values, resource, pointer)
            found = [(pointer, fate)] if fate else []
        is_copy = FIRST not in row and DISTURBED in row and self._is_copy(row[DISTURBED])
        yield from (one for one in found if not is_copy or one[1] is Fate.RIVAL_UNDONE)

    def _compare_parts(
        self, row: Row, shape: type, resource: str, pointer: str
    ) -> Iterator[tuple[str, Fate]]:
        parts = {v: self._parts(one.value) for v, one in row.items() if type(one.value) is shape}
        for inner in line_up(parts, self._is_copy):
            path = child(pointer, _shown(inner).step)
            if shape is dict or (FIRST in inner and DISTURBED in inner):
                yield from self._compare(inner, resource, path)
            elif fate := self._judge_element(inner):
                yield path, fate

    def _judge_element(self, row: Row) -> Fate | None:
        """What became of a list element that the first run or the disturbed run does not have."""
        if AFTER_RIVAL in row and BEFORE_RIVAL not in row:
            return None if DISTURBED in row else Fate.RIVAL_UNDONE
        if BEFORE_RIVAL in row and AFTER_RIVAL not in row:
            return None  # The rival removed it.
        if FIRST in row:
            return Fate.MISSING if SECOND in row else None
        is_extra = DISTURBED in row and SECOND not in row and not self._is_copy(row[DISTURBED])
        return Fate.EXTRA if is_extra else None

    def _judge(self, values: dict[Version, Any], resource: str, pointer: str) -> Fate | None:
        """What became of a value that is not looked into."""
        first, second, before, after, initial, disturbed = values.values()
        if not same(before, after):
            return self._judge_rivals_field(values)
        if (first is ABSENT) != (second is ABSENT):
            return None
        if first is ABSENT:
            return Fate.EXTRA
        if disturbed is ABSENT:
            return Fate.MISSING
        is_unwritten = _is_unwritten(values)
        copies_generation = self._generation_moved and "generation" in steps(pointer)[-1].lower()
        is_servers = copies_generation or noise.is_from_the_server(resource, pointer)
        if is_servers or self._text(first) == self._text(disturbed):
            return Fate.CHANGED if is_unwritten else None
        if not same(first, second) and self._text(first) != self._text(second):
            is_unguessable = isinstance(initial, str) and len(initial) >= _UNGUESSABLE
            return Fate.CHANGED if is_unwritten and is_unguessable else None
        return None if self._has_rivals_word(disturbed) else Fate.CHANGED

    def _judge_rivals_field(self, values: dict[Version, Any]) -> Fate | None:
        """The program may build on the rival's value, so only a plain loss can be told."""
        first, _, before, after, _, disturbed = values.values()
        if after is ABSENT:
            return None
        if same(disturbed, after):
            # The program sets this field when it is undisturbed, and now has not.
            is_lost = first is not ABSENT and not same(first, before) and not same(first, after)
            return Fate.CHANGED if is_lost else None
        if disturbed is ABSENT and before is ABSENT:
            return Fate.RIVAL_UNDONE
        if disturbed is ABSENT:
            return None if first is ABSENT else Fate.MISSING
        as_without_rival = same(disturbed, first) and (same(first, before) or self._was_replaced)
        return Fate.RIVAL_UNDONE if as_without_rival else None

    def _object(self, resource: str, item: Json) -> Part:
        metadata = item["metadata"]
        name = "/".join(filter(None, (metadata.get("namespace"), metadata["name"])))
        return self._part(name, name, noise.comparable(resource, item, self._ignore))

    def _parts(self, container: Any) -> list[Part]:
        if isinstance(container, dict):  # A null says the same as no key.
            return [self._part(k, k, v) for k, v in container.items() if v is not None]
        return [self._part(str(i), _identity(v), v) for i, v in enumerate(container)]

    def _part(self, step: str, identity: str | None, value: Any) -> Part:
        return Part(step, identity and self._text(identity), self._text(value), value)

    def _text(self, value: Any) -> str:
        text = json.dumps(value, sort_keys=True).replace("\\n", " \\n ")
        return noise.without_times(noise.without_uids(text, self._uids))

    def _is_copy(self, part: Part) -> bool:
        """Whether the program made this part out of what the rival added."""
        if part.identity is not None and self._has_rivals_word(part.identity):
            return True
        if part.identity is None and isinstance(part.value, dict):
            return any(map(self._has_rivals_word, [*part.value, *part.value.values()]))
        return self._has_rivals_word(part.value)

    def _has_rivals_word(self, value: Any) -> bool:
        return isinstance(value, str) and any(word.search(value) for word in self._rivals_words)

    def _all(self, version: Version) -> list[Json]:
        return [item for items in self._versions[version].values() for item in items]


def _is_unwritten(values: dict[Version, Any]) -> bool:
    """A value may vary from run to run, and still show that it was never written."""
    first, second, _, _, initial, disturbed = values.values()
    return same(disturbed, initial) and not same(first, initial) and not same(second, initial)


def _was_only_reordered(values: dict[Version, Any]) -> bool:
    """The order of a list does not count, unless changing it was the write that is lost."""
    is_list = isinstance(values[FIRST], list) and same(values[FIRST], values[SECOND])
    return is_list and isinstance(values[DISTURBED], list) and _is_unwritten(values)


def _generations(items: list[Json]) -> list[int]:
    return sorted(item["metadata"].get("generation", 0) for item in items)


def _identity(element: Any) -> str | None:
    for key in _IDENTIFYING if isinstance(element, dict) else ():
        if isinstance(element.get(key), str | int):
            return str(element[key])
    return None


def _shown(row: Row) -> Part:
    """The version whose name or index a finding gives."""
    return row.get(DISTURBED) or row.get(FIRST) or row.get(AFTER_RIVAL) or next(iter(row.values()))
