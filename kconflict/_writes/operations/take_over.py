"""Hand the fields that other managers own through plain writes to the one who applies.

The server removes a field that a manifest has dropped only if the applier alone has owned it.

That must happen at the first apply only, as later plain writes are no leftovers. The applier's own
entry in managedFields does not show which apply is the first: the server drops it once others have
taken all of its fields. So the applier gets a second entry, the marker. It owns a field that no
object has, so no write can take that away, as one could an annotation.
"""

import copy
import functools
from collections.abc import Collection

from kconflict import _validate
from kconflict._json.encode import Json
from kconflict._writes.rivals import selects

_STATUS = "f:status"  # A plain write owns the status too, if it has no subresource.
_MARKER = {
    "operation": "Apply",
    "subresource": "take_over",  # Makes it another entry than the applier's own.
    "fieldsType": "FieldsV1",
    "fieldsV1": {"f:metadata": {"f:kconflictHasApplied": {}}},
}
# An apply cannot write the marker. So a first one also claims this field, which no write can change
# either. That keeps its entry until the marker is there, even if the process dies in between.
PLACEHOLDER = "deletionGracePeriodSeconds"
_AWAITS_APPLY = "f:kconflictAwaitsApply"  # Part of a hand-over, which the apply then replaces.
# The server's name for the owner of everything, in an object whose managedFields were cleared.
_AFTER_A_RESET = "before-first-apply"


def parse_managers(take_over: object) -> frozenset[str]:
    names = [take_over] if isinstance(take_over, str) else take_over
    if not isinstance(names, list | tuple | set | frozenset):
        raise TypeError(
            'take_over must be a list of field managers, such as ["OpenAPI-Generator"].'
        )
    for name in names:
        _validate.text("A manager in take_over", name)
    return frozenset(names)


def has_placeholder(entry: Json) -> bool:
    return f"f:{PLACEHOLDER}" in (entry.get("fieldsV1") or {}).get("f:metadata", {})


def applied_by(manager: str, entries: list[Json]) -> Json:
    """Return the entry for what `manager` has applied, or an empty dict."""
    return next((entry for entry in entries if _is(entry, [manager], "Apply")), {})


def awaits_apply(manager: str, entries: list[Json]) -> bool:
    """Return whether fields were handed to `manager`, who has not applied since."""
    return _AWAITS_APPLY in applied_by(manager, entries).get("fieldsV1", {})


def marked(entries: list[Json], manager: str, api_version: str) -> list[Json]:
    """Return the managedFields with the marker of `manager`, and without its placeholder.

    The marker follows the manifest's API version, as an older one may cease to be served.
    """
    marker = {"manager": manager, "apiVersion": api_version, **_MARKER}
    if marker in entries:
        return entries
    kept = [copy.deepcopy(entry) for entry in entries if not _is_marker(entry, manager)]
    if has_placeholder(ours := applied_by(manager, kept)):
        del ours["fieldsV1"]["f:metadata"][f"f:{PLACEHOLDER}"]
        if not ours["fieldsV1"]["f:metadata"]:
            del ours["fieldsV1"]["f:metadata"]
    return [*kept, marker]


def handed_over(
    entries: list[Json], old: Collection[str], new: str, manifest: Json
) -> list[Json] | None:
    """Return the managedFields for `new` to apply to. None if it is new here, and gets nothing.

    Nothing moves once `new` has applied the object, or if a reset may have erased the marker.
    """
    ours = applied_by(new, entries)
    if awaits_apply(new, entries):  # Others may have added keys to the maps that were handed over.
        return [_sparing(entries, ours) if entry is ours else entry for entry in entries]
    if ours or any(_is_marker(entry, new) for entry in entries):
        return entries
    if any(_is(entry, {_AFTER_A_RESET}.difference(old), "Update") for entry in entries):
        return None
    kept, taken = [], []
    for entry in entries:
        if not _is(entry, old, "Update"):
            kept.append(entry)
            continue
        stays, moves = _split(entry.get("fieldsV1") or {}, manifest["metadata"])
        if stays:
            kept.append({**entry, "fieldsV1": stays})
        if moves:
            taken.append({**entry, "fieldsV1": moves})
    if not taken:
        return None
    fields = functools.reduce(_union, (entry["fieldsV1"] for entry in taken)) | {_AWAITS_APPLY: {}}
    # An applier has one entry, whose paths are read in one API version. If no old entry has the
    # manifest's version, keep theirs, and the server converts.
    base = next((one for one in taken if one["apiVersion"] == manifest["apiVersion"]), taken[-1])
    ours = {**base, "manager": new, "operation": "Apply", "fieldsV1": fields}
    return [*kept, _sparing(kept, ours)]


def _is_marker(entry: Json, manager: str) -> bool:
    return (entry.get("manager"), entry.get("subresource")) == (manager, _MARKER["subresource"])


def _sparing(entries: list[Json], ours: Json) -> Json:
    """Return the entry `ours`, without the maps in which any other of `entries` has keys."""
    fields = ours["fieldsV1"]
    for entry in entries:
        if entry is not ours:
            fields = _without_maps_around(entry.get("fieldsV1") or {}, fields)
    return {**ours, "fieldsV1": fields}


def _split(fields: Json, metadata: Json) -> tuple[Json, Json]:
    """Divide an old manager's fields into those that stay with it and those that move.

    The status stays, and so do the finalizers and owner references that `metadata` does not name.
    """
    stays, moves = {}, dict(fields)
    if _STATUS in moves:
        stays[_STATUS] = moves.pop(_STATUS)
    staying, moving = {}, dict(moves.pop("f:metadata", {}))
    for name in ("finalizers", "ownerReferences"):
        if (members := moving.pop(f"f:{name}", None)) is None:
            continue
        named = {key: members[key] for key in members if _is_named(key, metadata.get(name))}
        if named:
            moving[f"f:{name}"] = named
        if not named or members.keys() - named.keys() - {"."}:
            staying[f"f:{name}"] = {key: members[key] for key in members if key not in named}
    if staying:
        stays["f:metadata"] = staying
    if moving:
        moves["f:metadata"] = moving
    return stays, moves


def _is_named(member: str, elements: object) -> bool:
    return isinstance(elements, list) and any(selects(member, element) for element in elements)


def _is(entry: Json, managers: Collection[str], operation: str) -> bool:
    is_theirs = entry.get("manager") in managers and entry.get("operation") == operation
    return is_theirs and not entry.get("subresource")


def _without_maps_around(theirs: Json, ours: Json) -> Json:
    """Return the fields `ours`, without ownership of any map in which `theirs` has keys.

    The server removes an owned map with all of its keys, including those of other managers.
    """
    kept = dict(ours)
    for key in ours.keys() & theirs.keys():
        if key != "." and (theirs[key].keys() - {"."}):
            kept[key] = _without_maps_around(theirs[key], ours[key])
            # Keep owning a list's element, which may be invalid without our fields.
            if key.startswith("f:"):
                kept[key].pop(".", None)
                if not kept[key]:
                    del kept[key]
    return kept


def _union(one: Json, other: Json) -> Json:
    """Merge two sets of managed fields.

    An owned field is `{}` if it has no children. If it has some, the key "." marks it as owned.
    """
    if bool(one) != bool(other):
        return {".": {}, **one, **other}
    shared = {key: _union(one[key], other[key]) for key in one.keys() & other.keys()}
    return {**one, **other, **shared}
