"""What `mutate` returns: a new version of the object, a by-product, or an edit that would be lost.

A lambda returns whatever its last call did. After `pop` or `setdefault` that is a part of the
object, and harmless. After `|` or `+` it is an edited copy of a part, which belongs nowhere.
"""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from kconflict._json.diff import same
from kconflict._json.encode import Json, canonical, fields_of, to_json

_SECTIONS = {"metadata", "spec", "status", "data", "stringData"}
_ADVICE = (
    "Edit the object that it is given in place, or return a copy of the whole object. Nothing was "
    "written."
)


def version_in(given: Any, before: Json, returned: Any) -> Any:
    """The object as `mutate` has left it, in JSON."""
    if returned is None or returned is given:
        return to_json(given)
    if isinstance(returned, type(given)) and _identity(returned) == _identity(before):
        return to_json(returned)
    if inspect.isgenerator(returned) or inspect.isasyncgen(returned):
        raise TypeError("mutate returned a generator, whose edits never ran. Nothing was written.")
    after = to_json(given)
    if isinstance(returned, Mapping | list) or fields_of(returned) is not None:
        _refuse_lost_edit(returned, before, after)
    return after


def _refuse_lost_edit(returned: Any, before: Json, after: Json) -> None:
    try:
        value = to_json(returned)
    except (TypeError, ValueError):
        return  # It was never meant for the server.
    parts = [*_containers(before), *_containers(after)]
    if not value or any(same(value, part) for part in parts):
        return
    if _is_manifest(returned, before):
        raise TypeError(
            f"mutate returned a manifest that is no version of the object it was given. {_ADVICE}"
        )
    if _is_copy_of_a_part(value, parts) or (same(before, after) and _could_be_a_part(value)):
        raise TypeError(
            f"mutate returned a new {type(returned).__name__}, which is not in the object, so "
            f"that edit would be lost. {_ADVICE}"
        )


def _containers(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list):
        yield value
        for member in value.values() if isinstance(value, dict) else value:
            yield from _containers(member)


def _is_manifest(value: Any, before: Json) -> bool:
    if isinstance(value, Mapping):
        # A condition has a "status" too, but there it is a string.
        sections = {key for key, item in value.items() if isinstance(item, Mapping | list)}
        return "apiVersion" in value or not (_SECTIONS | before.keys()).isdisjoint(sections)
    return fields_of(value) is not None


def _is_copy_of_a_part(value: Any, parts: list[Any]) -> bool:
    if isinstance(value, dict):
        return any(isinstance(p, dict) and p and p.keys() <= value.keys() for p in parts)
    elements = {canonical(item) for part in parts if isinstance(part, list) for item in part}
    return any(item is not None and canonical(item) in elements for item in value)


def _could_be_a_part(value: Any) -> bool:
    """A list is mostly the results of calls, and helpers return the condition that they checked."""
    return isinstance(value, dict) and not {"type", "status"} <= value.keys()


def _identity(value: Any) -> object:
    metadata = _fields(_fields(value).get("metadata"))
    return metadata.get("uid") or metadata.get("name")  # No uid before it is created.


def _fields(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else fields_of(value) or {}
