"""Name the field managers that changed an object between two reads."""

from kconflict._json.diff import diff, keys_of
from kconflict._json.encode import Json


def rivals_between(old: Json, new: Json) -> set[str]:
    known = old["metadata"].get("managedFields") or []
    entries = new["metadata"].get("managedFields") or []
    # An entry's time counts whole seconds, so a busy rival's entry can look untouched. But it
    # also takes ownership of each field that it changes.
    changed = [keys_of(operation) for operation in diff(old, new) if operation["op"] != "remove"]
    rivals = {
        entry.get("manager") for entry in entries if any(_owns(entry, keys) for keys in changed)
    }
    # An entry also shrinks, without a new time, when someone else takes a field from it.
    seen = {_stamp(entry) for entry in known}
    rivals |= {entry.get("manager") for entry in entries if _stamp(entry) not in seen}
    return {rival for rival in rivals if rival}


def _stamp(entry: Json) -> tuple[object, ...]:
    return tuple(entry.get(key) for key in ("manager", "operation", "subresource", "time"))


def _owns(entry: Json, keys: list[str]) -> bool:
    fields = entry.get("fieldsV1") or {}
    for key in keys:
        if f"f:{key}" not in fields:
            return False
        fields = fields[f"f:{key}"]
    return True
