"""The edits that kconflict makes itself: those of finalizers and of conditions."""

import datetime

from kconflict import _checks
from kconflict._json.encode import Json
from kconflict._writes.call import Call, ServerObject
from kconflict._writes.editor import EditMethod

# The groups and resources whose conditions have no observedGeneration.
_WITHOUT_GENERATION = {
    *("apps", "autoscaling", "batch", "certificates.k8s.io"),
    *("namespaces", "nodes", "persistentvolumeclaims", "replicationcontrollers"),
}
_SET_BY_A_CALL = ("status", "reason", "message", "observedGeneration")


def set_finalizer(finalizer: str, *, present: bool) -> EditMethod:
    _checks.text("The finalizer", finalizer)

    async def edit(call: Call, stored: ServerObject) -> Json:
        return _with_finalizer(finalizer, present, stored.json)

    name = "add_finalizer" if present else "remove_finalizer"
    return EditMethod(name, edit, gone_is_fine=not present)


def set_condition(
    type_: str, status: bool | None, reason: str, message: str, generation: int | None
) -> EditMethod:
    _checks.text("The condition's type", type_)
    if status is not None and not isinstance(status, bool):
        raise TypeError(f"status must be True, False or None, not {type(status).__name__}.")
    if not isinstance(reason, str) or not isinstance(message, str):
        raise TypeError("reason and message must be strings.")
    if generation is not None:
        _checks.count("observed_generation", generation, least=0)
    word = "Unknown" if status is None else str(status)
    condition: Json = {"type": type_, "status": word, "reason": reason, "message": message}

    async def edit(call: Call, stored: ServerObject) -> Json:
        has_field = _WITHOUT_GENERATION.isdisjoint((call.address.group, call.address.resource))
        known = {"observedGeneration": generation} if has_field and generation is not None else {}
        return _with_condition(condition | known, stored.json)

    return EditMethod("set_condition", edit, "status", finds_the_status=True)


def _with_finalizer(finalizer: str, present: bool, item: Json) -> Json:
    old = item["metadata"].get("finalizers") or []
    if (finalizer in old) == present:
        return item
    new = [*old, finalizer] if present else [other for other in old if other != finalizer]
    return {**item, "metadata": {**item["metadata"], "finalizers": new}}


def _with_condition(condition: Json, item: Json) -> Json:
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
