"""The edits that kconflict makes itself. Each returns a new object, and does no I/O."""

import datetime

from kconflict._json.encode import Json

_SET_BY_A_CALL = ("status", "reason", "message", "observedGeneration")


def with_finalizer(finalizer: str, present: bool, item: Json) -> Json:
    old = item["metadata"].get("finalizers") or []
    if (finalizer in old) == present:
        return item
    new = [*old, finalizer] if present else [other for other in old if other != finalizer]
    return {**item, "metadata": {**item["metadata"], "finalizers": new}}


def with_condition(condition: Json, item: Json) -> Json:
    """As apimachinery's SetStatusCondition, except that news of an older generation is ignored."""
    status = item.get("status") or {}
    conditions = list(status.get("conditions") or [])
    types = [one.get("type") for one in conditions]
    at = types.index(condition["type"]) if condition["type"] in types else len(conditions)
    old = conditions[at] if at < len(conditions) else {}
    generation, known = condition.get("observedGeneration"), old.get("observedGeneration") or 0
    # The server leaves out an empty reason or message.
    is_repeat = all((old.get(key) or "") == (condition.get(key) or "") for key in _SET_BY_A_CALL)
    if is_repeat or (generation is not None and generation < known):
        return item
    new = {key: value for key, value in old.items() if key not in _SET_BY_A_CALL} | condition
    if old.get("status") != condition["status"]:
        new["lastTransitionTime"] = f"{datetime.datetime.now(datetime.UTC):%Y-%m-%dT%H:%M:%SZ}"
    conditions[at : at + 1] = [new]
    return {**item, "status": {**status, "conditions": conditions}}
