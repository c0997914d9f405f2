"""Hand the fields that other managers own through plain writes to the one who applies.

The server removes a field that a manifest has dropped only if the applier alone has owned it.
"""

import functools
from collections.abc import Collection

from kconflict import _checks
from kconflict._json.encode import Json

_STATUS = "f:status"  # Where it has no subresource, a plain write owns it too.


def parse_managers(take_over: object) -> frozenset[str]:
    names = [take_over] if isinstance(take_over, str) else take_over
    if not isinstance(names, list | tuple | set | frozenset):
        raise TypeError(
            'take_over must be a list of field managers, such as ["OpenAPI-Generator"].'
        )
    for name in names:
        _checks.text("A manager in take_over", name)
    return frozenset(names)


def handed_over(entries: list[Json], old: Collection[str], new: str) -> list[Json] | None:
    """An object's managedFields afterwards. None if `old` own nothing to hand over."""
    applied = [entry for entry in entries if _is(entry, [new], "Apply")]
    kept, taken = [], []
    for entry in entries:
        fields = entry.get("fieldsV1") or {}
        rest = {key: value for key, value in fields.items() if key != _STATUS}
        if _is(entry, old, "Update") and rest:
            taken.append({**entry, "fieldsV1": rest})
            if _STATUS in fields:
                kept.append({**entry, "fieldsV1": {_STATUS: fields[_STATUS]}})
        elif entry not in applied:
            kept.append(entry)
    if not taken:
        return None
    # An applier has one entry. The server converts it from whichever API version it names.
    ours = [*applied, *taken]
    fields = functools.reduce(_union, filter(None, (one.get("fieldsV1") for one in ours)))
    for entry in kept:
        fields = _without_maps_around(entry.get("fieldsV1") or {}, fields)
    return [*kept, {**ours[0], "manager": new, "operation": "Apply", "fieldsV1": fields}]


def _is(entry: Json, managers: Collection[str], operation: str) -> bool:
    is_theirs = entry.get("manager") in managers and entry.get("operation") == operation
    return is_theirs and not entry.get("subresource")


def _without_maps_around(theirs: Json, ours: Json) -> Json:
    """To own a map is to remove it with all of its keys, also those of other managers."""
    kept = dict(ours)
    for key in ours.keys() & theirs.keys():
        if key != "." and (theirs[key].keys() - {"."}):
            kept[key] = _without_maps_around(theirs[key], ours[key])
            if key.startswith("f:"):  # An element of a list is not whole without our part.
                kept[key].pop(".", None)
                if not kept[key]:
                    del kept[key]
    return kept


def _union(one: Json, other: Json) -> Json:
    """In a set of fields, `{}` is a field that is owned. Beside its children, "." says so."""
    if bool(one) != bool(other):
        return {".": {}, **one, **other}
    shared = {key: _union(one[key], other[key]) for key in one.keys() & other.keys()}
    return {**one, **other, **shared}
