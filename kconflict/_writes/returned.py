"""What `mutate` returns: a new version of the object, a by-product, or an edit that would be lost.

A lambda returns whatever its last call did. After `pop` or `setdefault` that is a part of the
object, and harmless. After `|` or `+` it is an edited copy of a part, which belongs nowhere.
"""

import dis
import inspect
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from kconflict._clients.registry import as_mapping, fields_of
from kconflict._json.diff import same
from kconflict._json.encode import Json, canonical, to_json

_SECTIONS = {"metadata", "spec", "status", "data", "stringData"}
_ADVICE = (
    "Edit the object that it is given in place, or return a copy of the whole object. Nothing was "
    "written."
)


def version_in(mutate: object, given: Any, before: Json, returned: Any) -> Any:
    """The object in JSON, as it is left by a `mutate` that has returned something."""
    if isinstance(returned, type(given)) and _identity(returned) == _identity(before):
        return to_json(returned)
    if inspect.isgenerator(returned) or inspect.isasyncgen(returned):
        raise TypeError("mutate returned a generator, whose edits never ran. Nothing was written.")
    after = to_json(given)
    if isinstance(returned, list) or as_mapping(returned) is not None:
        _refuse_lost_edit(mutate, given, returned, before, after)
    return after


def _refuse_lost_edit(mutate: object, given: Any, returned: Any, before: Json, after: Json) -> None:
    try:
        value = to_json(returned)
    except (TypeError, ValueError):
        return  # It was never meant for the server.
    if not value or _holds(given, returned):
        return
    is_edited, parts = not same(before, after), list(_containers(after))
    # What was popped is no longer held, and some clients copy what is assigned.
    if is_edited and any(same(value, part) for part in (*parts, *_containers(before))):
        return
    if _is_manifest(returned, before):
        if same(value, after):
            return
        raise TypeError(
            f"mutate returned a manifest that is no version of the object it was given. {_ADVICE}"
        )
    if _extends_a_part(value, parts) or (
        _looks_like_a_part(value, parts) and _is_meant_as_the_edit(mutate, is_edited)
    ):
        raise TypeError(
            f"mutate returned a new {type(returned).__name__}, which is not in the object, so "
            f"that edit would be lost. {_ADVICE}"
        )


def _holds(whole: Any, part: object) -> bool:
    fields = _fields(whole)
    members = whole if isinstance(whole, list) else fields.values()
    return fields is part or any(member is part or _holds(member, part) for member in members)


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


def _extends_a_part(value: Any, parts: list[Any]) -> bool:
    """As `|` and `+` do."""
    alike = [part for part in parts if part and isinstance(part, dict) == isinstance(value, dict)]
    if any(same(value, part) for part in alike):
        return False
    if isinstance(value, dict):
        # One key in common, as "name", is chance unless its value is the same too.
        return any(
            part.keys() <= value.keys()
            if len(part) > 1 or len(value) == 1
            else part.items() <= value.items()
            for part in alike
        )
    elements = set(map(canonical, value))
    return any(elements > set(map(canonical, part)) for part in alike)


def _looks_like_a_part(value: Any, parts: list[Any]) -> bool:
    """As a filtered copy does, or new labels. Not a summary, or the condition that was checked."""
    if isinstance(value, list):
        lists = [part for part in parts if isinstance(part, list)]
        elements = {canonical(item) for part in lists for item in part if item is not None}
        return value not in lists and not elements.isdisjoint(map(canonical, value))
    if {"type", "status"} <= value.keys():
        return False
    is_filtered = any(isinstance(part, dict) and value.items() < part.items() for part in parts)
    return is_filtered or all(isinstance(item, str) for item in value.values())


def _is_meant_as_the_edit(mutate: object, is_edited: bool) -> bool:
    """Only its code tells new labels from the summary of an edit that had nothing left to do."""
    if (code := getattr(mutate, "__code__", None)) is None:
        return not is_edited
    last_steps = {
        step.argrepr if step.opname == "BINARY_OP" else step.opname
        for step, following in itertools.pairwise(dis.get_instructions(code))
        if following.opname == "RETURN_VALUE"
    }
    if last_steps & {"|", "DICT_UPDATE"}:
        return True
    if code.co_name == "<lambda>":
        names = {name for one in (code, *code.co_consts) for name in getattr(one, "co_names", ())}
        return not is_edited and names.isdisjoint(("pop", "setdefault"))
    return not is_edited and last_steps.isdisjoint(("BUILD_MAP", "BUILD_CONST_KEY_MAP"))


def _identity(value: Any) -> object:
    metadata = _fields(_fields(value).get("metadata"))
    return metadata.get("uid") or metadata.get("name")  # No uid before it is created.


def _fields(value: Any) -> Mapping[str, Any]:
    return {} if (fields := as_mapping(value)) is None else fields
