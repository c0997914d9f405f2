"""The edits that kconflict makes itself: those of finalizers and of conditions."""

from kconflict import _checks
from kconflict._address import Address
from kconflict._errors import BadEdit
from kconflict._json.encode import Json
from kconflict._writes import conditions
from kconflict._writes.call import Call, ServerObject
from kconflict._writes.editor import EditMethod


def set_finalizer(finalizer: str, *, present: bool) -> EditMethod:
    _checks.text("The finalizer", finalizer)

    async def edit(call: Call, stored: ServerObject) -> Json:
        if not present and call.address.resource == "namespaces":
            _refuse_finalizer_in_spec(finalizer, stored, call.address)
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
    if generation is not None:
        condition["observedGeneration"] = generation

    async def edit(call: Call, stored: ServerObject) -> Json:
        return conditions.with_condition(condition, stored.json, call.address)

    return EditMethod("set_condition", edit, "status", sets_a_condition=True)


def _refuse_finalizer_in_spec(finalizer: str, namespace: ServerObject, address: Address) -> None:
    """A Namespace has a second list of finalizers, which only /finalize writes."""
    is_in_spec = finalizer in (namespace.json.get("spec", {}).get("finalizers") or ())
    if is_in_spec and finalizer not in (namespace.metadata.get("finalizers") or ()):
        raise BadEdit(
            f'The finalizer "{finalizer}" of {address} is in spec.finalizers, not in '
            "metadata.finalizers. Remove it with the client's replace_namespace_finalize. Nothing "
            "was written."
        )


def _with_finalizer(finalizer: str, present: bool, item: Json) -> Json:
    old = item["metadata"].get("finalizers") or []
    if (finalizer in old) == present:
        return item
    new = [*old, finalizer] if present else [other for other in old if other != finalizer]
    return {**item, "metadata": {**item["metadata"], "finalizers": new}}
