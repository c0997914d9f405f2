"""The steps of a run, and the keys by which the same step is found in another run."""

import dataclasses
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from kconflict._address import Address
from kconflict._json.diff import Path
from kconflict._stack import CallPath
from kconflict.testing._check.edits import FieldEdit
from kconflict.testing._check.snapshot import ObjectName, SavedObject

BY_THE_TEST = "TEST"  # Stands for the method of a `load` or a `delete` of the test's own.
_GENERATED = "*"  # The server's generated names go by this and a number, as in `*1`.


class StepKey(NamedTuple):
    """Says which step is meant, in terms that hold for every run."""

    target: ObjectName  # The name that the object had in the first run.
    manner: tuple[str, ...]  # The method, the subresource and the type of a patch.
    earlier: int  # How many such steps came before it.


@dataclasses.dataclass(eq=False)
class Step:
    """One request of the program, or one object that the test loads or deletes."""

    key: StepKey
    at: Address
    wait: int  # How many calls of `wait_until_quiet` had returned before it.
    path: str = ""
    code: CallPath = ()  # The user's lines that sent it, if they are in this process.
    content: int = 0  # A hash that is the same if the request is sent again.
    is_watch: bool = False
    has_version: bool = False
    status: int = 0  # The code of its answer, once it has one.
    is_answer_lost: bool = False
    created_uid: str = ""  # Set if the step made an object.
    fields: set[Path] = dataclasses.field(default_factory=set)  # Those that it set.
    # Only the first run notes these for a write, and its `fields`.
    object_before: SavedObject | None = None
    fitting_edits: tuple[FieldEdit, ...] = ()

    @property
    def method(self) -> str:
        return self.key.manner[0]

    @property
    def target(self) -> ObjectName:
        return self.key.target

    @property
    def has_generated_name(self) -> bool:
        return self.target.name.startswith(_GENERATED)

    @property
    def is_write(self) -> bool:
        return self.method not in ("GET", BY_THE_TEST)

    @property
    def is_create(self) -> bool:
        return self.is_write and bool(self.created_uid)

    @property
    def is_for_existing_object(self) -> bool:
        """Tell whether this is a write, refused or not, to an object that was there."""
        return self.method in ("PUT", "PATCH", "DELETE") and self.status not in (201, 404)

    def is_write_to(self, target: ObjectName) -> bool:
        return self.is_write and self.target == target

    def is_read_of(self, target: ObjectName) -> bool:
        """Tell whether this is a read of an object, or a list or a watch that would include it."""
        resource, namespace, name = self.target
        is_included = namespace in (None, target.namespace) and name in ("", target.name)
        return self.method == "GET" and resource == target.resource and is_included


class StepKeys:
    """Gives each step of one run its key.

    A program may make up names, as from a clock. So a name that the first run did not have stands
    for the next of its `known` names that has not come yet. Those that are `made_up` go first.
    """

    def __init__(self, known: Sequence[ObjectName], made_up: Collection[ObjectName]) -> None:
        self._unseen = dict.fromkeys(sorted(known, key=lambda name: name not in made_up))
        self._known = set(known)
        self._targets: dict[ObjectName, ObjectName] = {}
        self._counts: Counter[object] = Counter()

    def next(self, at: Address, *manner: str) -> StepKey:
        name = ObjectName.of(at)
        if not name.name and manner[0] != "GET":  # The server is to generate one.
            self._counts[name] += 1
            name = name._replace(name=f"{_GENERATED}{self._counts[name]}")
        target = self._target_of(name)
        self._counts[target, manner] += 1
        return StepKey(target, manner, self._counts[target, manner] - 1)

    def note_generated(self, name: ObjectName, target: ObjectName) -> None:
        self._targets[name] = target

    def name_of(self, target: ObjectName) -> ObjectName:
        """Return the name that an object of the first run has in this one."""
        names = (name for name, one in reversed(self._targets.copy().items()) if one == target)
        return next(names, target)

    def _target_of(self, name: ObjectName) -> ObjectName:
        if name not in self._targets:
            shape = name.resource, bool(name.name)
            alike = (one for one in self._unseen if (one.resource, bool(one.name)) == shape)
            self._targets[name] = name if name in self._known else next(alike, name)
            self._unseen.pop(self._targets[name], None)
        return self._targets[name]
