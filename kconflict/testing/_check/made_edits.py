"""Make the edits of a rival, and keep what they did."""

from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from kconflict._address import Address
from kconflict._json.diff import same
from kconflict._json.encode import Json
from kconflict._json.rebase import rebase
from kconflict.testing._check.edits import FINALIZER, FieldEdit
from kconflict.testing._rival import Edit, EditRefused, Rival, edited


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
        # A user's rival that takes a free lock would do nothing now, but in the run it has acted.
        if same(wanted, item) and not isinstance(self.edits[0], FieldEdit):
            result = rebase(item, self.before, self.after)
        return result


def make_edits(rival: Rival, at: Address, edits: tuple[Edit, ...]) -> MadeEdits | None:
    """Make those of the edits that the server takes. Return None if it takes none."""
    if (before := rival.read(at)) is None:
        return None
    in_status: list[Edit] = [e for e in edits if isinstance(e, FieldEdit) and e.is_in_status]
    taken: list[Edit] = []
    # The status takes a request of its own, which can be refused by itself.
    for group in ([edit for edit in edits if edit not in in_status], in_status):
        if group and _is_taken(rival, at, group):
            taken += group
        elif len(group) > 1:
            taken += [edit for edit in group if _is_taken(rival, at, [edit])]
    if not (taken if edits else _is_taken(rival, at, [])):
        return None
    # Every run keeps both versions, so let them share the parts that the edits have left alone.
    return MadeEdits(tuple(taken), before, rebase(before, before, rival.read(at) or before))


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
