"""What the rival does in one run, and at which moment."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from enum import Enum, auto
from typing import NamedTuple

from kconflict._address import Address
from kconflict._json.diff import same
from kconflict._json.encode import Json
from kconflict._json.rebase import rebase
from kconflict.testing._check.edits import FINALIZER, FieldEdit
from kconflict.testing._check.snapshot import ObjectName
from kconflict.testing._check.steps import StepKey
from kconflict.testing._http import HttpRequest
from kconflict.testing._rival import Edit, EditRefused, Rival, edited


class Timing(Enum):
    """When the rival gets in, measured against one step of the run."""

    BEFORE = auto()
    AFTER = auto()
    # Along with the step, so that the program never sees the one without the other. With no step,
    # at the start of the run. An edit that cannot be made yet goes with a later write.
    WITHIN = auto()
    # The rival writes nothing. The step is carried out, and its answer is lost.
    IN_PLACE_OF_ANSWER = auto()


class CreateToCopy(NamedTuple):
    """A create that the program made in an earlier run, for the rival to make in this one."""

    request: HttpRequest
    uids: Mapping[ObjectName, str]  # Those that objects had in that run, such as the owner.

    def with_uids(self, uids: Mapping[ObjectName, str]) -> HttpRequest:
        body = self.request.body
        for name in self.uids.keys() & uids.keys():
            body = body.replace(self.uids[name].encode(), uids[name].encode())
        return self.request._replace(body=body)


class Intrusion(NamedTuple):
    """The plan for the rival in one run: to edit or create `target` at a certain moment."""

    timing: Timing
    step: StepKey | None
    target: ObjectName
    edits: tuple[Edit, ...] = ()  # With none, only the object's version moves.
    # True has the rival send the very request of `step` first.
    create: CreateToCopy | bool = False


class MadeEdits(NamedTuple):
    """The edits that the server took from the rival, and the object before and after them."""

    edits: tuple[Edit, ...]
    before: Json
    after: Json

    @property
    def has_changed_anything(self) -> bool:
        return any(has_effect(edit, self.before) for edit in self.edits)

    def made_on(self, item: Json) -> Json:
        """Return `item` as it would be if the rival came now, with the server's defaults."""
        try:
            sent, wanted = _all_edited(self.before, self.edits), _all_edited(item, self.edits)
        except Exception:  # A user's rival need not cope with an object as it is at the end.
            return item
        result: Json = rebase(self.after, sent, wanted)
        return result


def make_edits(rival: Rival, at: Address, edits: tuple[Edit, ...]) -> MadeEdits | None:
    """Make those of the edits that the server takes. Return None if it takes none."""
    if (before := rival.read(at)) is None:
        return None
    in_status: list[Edit] = [
        edit for edit in edits if isinstance(edit, FieldEdit) and edit.is_in_status
    ]
    taken: list[Edit] = []
    # The status takes a request of its own, which can be refused by itself.
    for group in ([edit for edit in edits if edit not in in_status], in_status):
        if group and _is_taken(rival, at, group):
            taken += group
        elif len(group) > 1:
            taken += [edit for edit in group if _is_taken(rival, at, [edit])]
    if not (taken if edits else _is_taken(rival, at, [])):
        return None
    return MadeEdits(tuple(taken), before, rival.read(at) or before)


def has_effect(edit: Edit, item: Json) -> bool:
    """Tell whether an edit would change an object. A user's rival may raise on a young one."""
    with suppress(Exception):
        return not same(edited(item, edit), item)
    return False


def release_finalizer(rival: Rival, at: Address) -> None:
    """Let a deleted object go if only the rival's finalizer holds it, as a controller would."""
    metadata = (rival.read(at) or {}).get("metadata", {})
    if "deletionTimestamp" in metadata and metadata.get("finalizers") == [FINALIZER]:
        _is_taken(rival, at, [lambda item: item["metadata"].pop("finalizers", None)])


def _is_taken(rival: Rival, at: Address, edits: Iterable[Edit]) -> bool:
    try:
        rival.write(at, lambda item: _all_edited(item, edits))
    except EditRefused:
        return False
    return True


def _all_edited(item: Json, edits: Iterable[Edit]) -> Json:
    for edit in edits:
        item = edited(item, edit)
    return item
