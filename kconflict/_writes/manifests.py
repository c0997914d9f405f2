"""Turn what the user wrote into the JSON that the server will take the same way."""

import base64
from typing import Any

from kconflict._address import Address
from kconflict._clients.registry import as_mapping
from kconflict._errors import BadEdit
from kconflict._json.encode import Json, to_json

SERVER_OWNED = ("resourceVersion", "generation", "creationTimestamp", "deletionTimestamp")

# Built in, but with free-form JSON inside, where a null is a value.
_FREE_FORM = ("controllerrevisions", "customresourcedefinitions")


def manifest_for(address: Address, name: str, manifest: object) -> Json:
    """A copy of the argument `name` that is ready to be created as `address`."""
    if as_mapping(manifest) is None:
        raise TypeError(
            f"{name} must be a manifest, as a dict or a model, not {type(manifest).__name__}."
        )
    body = to_json(manifest)
    metadata = body["metadata"] = body.get("metadata") or {}
    for part, key, own in (
        (body, "apiVersion", address.api_version),
        (body, "kind", address.kind),
        (metadata, "name", address.name),
        (metadata, "namespace", address.namespace),
    ):
        if own is not None and (part.get(key) or own) != own:
            raise BadEdit(f"{name} has another {key} than {address}. Correct it, or leave it out.")
        part[key] = own or part.get(key)
    if address.namespace is None:  # kopf.adopt gives a namespace to anything.
        del metadata["namespace"]
    if body["kind"] is None:
        del body["kind"]
    # They are there if it was once read from a server, which refuses them from us.
    for key in ("uid", "managedFields", "deletionGracePeriodSeconds", *SERVER_OWNED):
        metadata.pop(key, None)
    return _without_none({}, body, address)


def as_meant(old: Json, new: Json, address: Address) -> Json:
    is_secret = address.resource == "secrets"
    return _without_none(old, _string_data_as_data(new) if is_secret else new, address)


def _without_none(old: Json, new: Json, address: Address) -> Json:
    """None means "remove" wherever the server would store "" for it."""
    if address.is_built_in and address.plural not in _FREE_FORM:
        return _without_new_nulls(old, new)  # type: ignore[no-any-return]
    return {**new, "metadata": _without_new_nulls(old.get("metadata"), new["metadata"])}


def _without_new_nulls(old: Any, new: Any) -> Any:
    if not isinstance(new, dict | list) or old == new:
        return new
    if isinstance(new, list):
        olds = dict(enumerate(old)) if isinstance(old, list) else {}
        return [_without_new_nulls(olds.get(index), item) for index, item in enumerate(new)]
    old = old if isinstance(old, dict) else {}
    return {
        key: _without_new_nulls(old.get(key), item)
        for key, item in new.items()
        if item is not None or old.get(key, ...) is None
    }


def _string_data_as_data(secret: Json) -> Json:
    """As the server would. Done here, it shows whether anything changes."""
    plain, data = secret.get("stringData"), secret.get("data") or {}
    if not (plain and isinstance(plain, dict) and isinstance(data, dict)):
        return secret
    if not all(isinstance(text, str | None) for text in plain.values()):
        return secret  # The server says what is wrong with it.
    encoded = {
        key: text and base64.b64encode(text.encode()).decode() for key, text in plain.items()
    }
    rest = {key: value for key, value in secret.items() if key != "stringData"}
    return rest | {"data": data | encoded}
