"""The edits that the check's own rival makes, and how they are worked out from a write.

If a write turns `{"visits": "0", "hosts": ["a"]}` into `{"visits": "1", "hosts": ["a", "b"]}`, the
rival that fits it makes `{"visits": "10", "hosts": ["kconflict-rival", "a"]}` of the former.
"""

import base64
import copy
import dataclasses
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from kconflict._json.diff import Path, pointer_to, same
from kconflict._json.encode import Json
from kconflict._json.rebase import merge_key

MARK = "kconflict-rival"
FINALIZER = f"example.com/{MARK}"

_MOST_EDITS = 20
_NUMBER = re.compile(r"(-?\d{1,99})(\.\d+)?")
_CONDITIONS = ("status", "conditions")
_CONDITION = {
    "type": "KconflictRival",
    "status": "True",
    "reason": "Rival",
    "message": "",
    "lastTransitionTime": "2000-01-01T00:00:00Z",
}
# The server lets only one element of a list have each value of these fields.
_UNIQUE = ("containerPort", "port")
_NOT_COPIED = ("controller", "hostPort", "nodePort")


class Element(NamedTuple):
    """A step of a path that leads into a list."""

    merge_key: object  # Finds the element, wherever it is by now.
    position: int  # Where it was in the first run, for messages.


Route = tuple[str | Element, ...]


@dataclasses.dataclass(frozen=True)
class FieldEdit(ABC):
    """One edit of the rival's. It is called with an object, and edits that in place."""

    route: Route

    def __call__(self, item: Json) -> None:
        parent: Any = item
        for step in self.route[:-1]:
            if isinstance(step, Element) and isinstance(parent, list):
                parent = next((one for one in parent if merge_key(one) == step.merge_key), None)
            elif isinstance(step, str) and isinstance(parent, dict):
                if parent.get(step) is None and self._makes_parents:
                    parent[step] = {}
                parent = parent.get(step)
        if isinstance(parent, dict):
            self._apply(parent, str(self.route[-1]))

    @property
    def _makes_parents(self) -> bool:
        return not any(isinstance(step, Element) for step in self.route)

    @property
    def pointer(self) -> str:
        return pointer_to(tuple(s if isinstance(s, str) else str(s.position) for s in self.route))

    @property
    def is_in_status(self) -> bool:
        return self.route[0] == "status"

    def _parent_code(self) -> str:
        """Return Python code for the map that holds the field, in an object called `o`."""
        code = "o"
        for step in self.route[:-1]:
            if isinstance(step, Element):
                code += f"[{step.position}]"
            elif self._makes_parents and step != "metadata":
                code += f".setdefault({json.dumps(step)}, {{}})"
            else:
                code += f"[{json.dumps(step)}]"
        return code

    @abstractmethod
    def _apply(self, parent: Json, key: str) -> None: ...

    @abstractmethod
    def describe(self) -> str:
        """Say what the rival did, as in "A rival ...". No value of the object is shown."""

    @abstractmethod
    def as_code(self) -> str | None:
        """Return a Python expression that makes this edit in `o`, if a short one can."""


class AddMark(FieldEdit):
    """Adds a key of the rival's own to a map."""

    def _apply(self, parent: Json, key: str) -> None:
        parent[key] = "yes"

    def describe(self) -> str:
        return "added a label" if self == ADD_LABEL else f"added {self.pointer}"

    def as_code(self) -> str:
        return f'{self._parent_code()}.update({{{json.dumps(self.route[-1])}: "yes"}})'


@dataclasses.dataclass(frozen=True)
class InsertFirst(FieldEdit):
    """Puts a new element at the front of a list, where it upsets a patch that goes by index."""

    element: Any = dataclasses.field(compare=False)
    element_code: str | None

    def _apply(self, parent: Json, key: str) -> None:
        if isinstance(elements := parent.get(key) or [], list):
            parent[key] = [copy.deepcopy(self.element), *elements]

    def describe(self) -> str:
        return f"put an element at the front of {self.pointer}"

    def as_code(self) -> str | None:
        elements = f"{self._parent_code()}.setdefault({json.dumps(self.route[-1])}, [])"
        element = self.element_code and self.element_code.replace("LIST", elements, 1)
        return element and f"{elements}.insert(0, {element})"


@dataclasses.dataclass(frozen=True)
class AlterValue(FieldEdit):
    """Changes a number or a text. Where there is none, it does nothing."""

    is_base64: bool
    value_code: str | None

    @property
    def _makes_parents(self) -> bool:
        return False

    def _apply(self, parent: Json, key: str) -> None:
        if self.is_base64 and isinstance(parent.get(key), str):
            text = base64.b64decode(parent[key]).decode("latin-1")
            parent[key] = base64.b64encode(_altered(text).encode("latin-1")).decode()
        elif _can_be_altered(parent.get(key)):
            parent[key] = _altered(parent[key])

    def describe(self) -> str:
        return f"changed {self.pointer}"

    def as_code(self) -> str | None:
        parent, key = self._parent_code(), json.dumps(self.route[-1])
        value = self.value_code and self.value_code.replace("VALUE", f"{parent}[{key}]", 1)
        return value and f"{parent}.update({{{key}: {value}}})"


# A label disturbs least: an annotation would move a Deployment's generation.
ADD_LABEL = AddMark(("metadata", "labels", MARK))
# A write to `/status` ignores labels. The server drops whichever of these the schema lacks.
ADD_TO_STATUS = (
    AddMark(("status", MARK)),
    InsertFirst(_CONDITIONS, _CONDITION, json.dumps(_CONDITION)),
)


def changed_fields(old: Any, new: Any, path: Path = ()) -> Iterator[Path]:
    """Yield the paths at which two objects differ. A list counts as one field."""
    if isinstance(old or {}, dict) and isinstance(new or {}, dict) and (old or new):
        old, new = old or {}, new or {}
        for key in old | new:
            yield from changed_fields(old.get(key), new.get(key), (*path, key))
    elif not same(old, new):
        yield path


def edits_that_fit(before: Json, after: Json, *, is_secret: bool) -> tuple[FieldEdit, ...]:
    """Return edits of the fields that a write has changed, given the object before and after it."""
    found = (
        dataclasses.replace(edit, is_base64=True, value_code=None)
        if is_secret and edit.route[0] == "data" and isinstance(edit, AlterValue)
        else edit
        for edit in _edits(before, after, ())
        # The rest of the status is the program's own, which no other writer would change.
        if not edit.is_in_status or edit.route == _CONDITIONS
    )
    return tuple(islice(found, _MOST_EDITS))


def _edits(old: Any, new: Any, route: Route) -> Iterator[FieldEdit]:
    """Yield the edits for one field. None stands for a field that is absent."""
    shapes = {type(value) for value in (old, new) if value is not None}
    if same(old, new):
        return
    if shapes == {dict}:
        old, new = old or {}, new or {}
        for key in old | new:
            yield from _edits(old.get(key), new.get(key), (*route, key))
    elif shapes == {list}:
        written = {merge_key(element): element for element in new or ()}
        for position, element in enumerate(old or ()):
            if (key := merge_key(element)) and key in written:
                yield from _edits(element, written[key], (*route, Element(key, position)))
        if samples := old or new:
            yield _insertion(route, samples[0], is_there=bool(old))
    # A value that is absent is left so, as a sound program may fill it in once.
    elif _can_be_altered(old):
        yield AlterValue(route, is_base64=False, value_code=_code_to_alter(old))


def _insertion(route: Route, sample: Any, *, is_there: bool) -> InsertFirst:
    """Return the edit that adds an element like `sample`, which the schema is then sure to fit."""
    if route == ("metadata", "finalizers"):
        return InsertFirst(route, FINALIZER, json.dumps(FINALIZER))
    if route == _CONDITIONS and isinstance(sample, dict):
        return InsertFirst(route, sample | _CONDITION, json.dumps(_CONDITION))
    element = _stranger_like(sample)
    if not isinstance(sample, dict):
        return InsertFirst(route, element, json.dumps(element) if isinstance(sample, str) else None)
    changed = {key: value for key, value in element.items() if value != sample[key]}
    is_only_renamed = element.keys() == sample.keys() and list(changed.values()) == [MARK]
    code = f"LIST[0] | {json.dumps(changed)}" if is_there and is_only_renamed else None
    return InsertFirst(route, element, code)


def _stranger_like(sample: Any) -> Any:
    """Return a value of the same shape as `sample`, that no one would take for it."""
    if isinstance(sample, str):
        return MARK
    if isinstance(sample, list):
        return [_stranger_like(element) for element in sample[:1]]
    if not isinstance(sample, dict):
        return _altered(sample) if _can_be_altered(sample) else sample
    identifying: Any = merge_key(sample)
    first_plain = [key for key, value in sample.items() if not isinstance(value, bool)][:1]
    changed = {*([identifying[0]] if identifying else first_plain), *_UNIQUE}
    return {
        key: _stranger_like(value) if key in changed else value
        for key, value in sample.items()
        if key not in _NOT_COPIED
    }


def _can_be_altered(value: object) -> bool:
    return isinstance(value, str | int | float) and not isinstance(value, bool)


def _altered(value: Any) -> Any:
    """Return another number or text, in a form that the program is likely to digest."""
    if not isinstance(value, str):
        return value + 10
    if number := _NUMBER.fullmatch(value):
        return f"{int(number[1]) + 10}{number[2] or ''}"
    document = _json_in(value)
    if isinstance(document, list):
        return json.dumps([_stranger_like(document[0]) if document else MARK, *document])
    if isinstance(document, dict):
        return json.dumps({MARK: next(iter(document.values()), MARK), **document})
    text = value.rstrip()  # A suffix on a line of its own would break a text that is YAML.
    return f"{text}-rival{value[len(text) :]}"


def _code_to_alter(value: Any) -> str | None:
    if not isinstance(value, str):
        return "VALUE + 10"
    if number := _NUMBER.fullmatch(value):
        return f"str({'float' if number[2] else 'int'}(VALUE) + 10)"
    return None if _json_in(value) is not None else 'VALUE.rstrip() + "-rival"'


def _json_in(text: str) -> Json | list[Any] | None:
    with suppress(ValueError):
        if isinstance(document := json.loads(text), dict | list):
            return document
    return None
