"""Add or remove a finalizer."""

from kconflict import _validate
from kconflict._address import Address
from kconflict._errors import BadEdit
from kconflict._json.encode import Json
from kconflict._writes.call import Call, ServerObject
from kconflict._writes.editor import EditMethod


def set_finalizer(finalizer: str, *, present: bool) -> EditMethod:
    _validate.text("The finalizer", finalizer)

    async def edit(call: Call, stored: ServerObject) -> Json:
        if not present and call.address.resource == "namespaces":
            _refuse_finalizer_in_spec(finalizer, stored, call.address)
        old = stored.metadata.get("finalizers") or []
        if (finalizer in old) == present:
            return stored.json
        new = [*old, finalizer] if present else [other for other in old if other != finalizer]
        return {**stored.json, "metadata": {**stored.metadata, "finalizers": new}}

    name = "add_finalizer" if present else "remove_finalizer"
    return EditMethod(name, edit, gone_is_fine=not present)


def _refuse_finalizer_in_spec(finalizer: str, namespace: ServerObject, address: Address) -> None:
    """Raise if the finalizer is in a Namespace's second list, which only /finalize can write."""
    is_in_spec = finalizer in (namespace.json.get("spec", {}).get("finalizers") or ())
    if is_in_spec and finalizer not in (namespace.metadata.get("finalizers") or ()):
        raise BadEdit(
            f'The finalizer "{finalizer}" of {address} is in spec.finalizers, not in '
            "metadata.finalizers. Remove it with the client's replace_namespace_finalize. Nothing "
            "was written."
        )
