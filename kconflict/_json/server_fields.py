"""The fields of an object that the server sets or converts."""

import base64

from kconflict._json.encode import Json

# The fields of `metadata` that only the server sets. It keeps `managedFields` too, but a client
# may edit those.
SERVER_SET = (
    "uid",
    "resourceVersion",
    "generation",
    "creationTimestamp",
    "deletionTimestamp",
    "deletionGracePeriodSeconds",
)


def without_server_fields(metadata: Json) -> Json:
    """Return `metadata` without what it gained from being stored, so that it can be created."""
    gained = (*SERVER_SET, "managedFields")
    return {key: value for key, value in metadata.items() if key not in gained}


def with_string_data_as_data(secret: Json) -> Json:
    """Return a Secret with its `stringData` encoded and moved into `data`, as the server does.

    A None stays a None. Anything else that is no text is left for the server to refuse.
    """
    plain, data = secret.get("stringData"), secret.get("data") or {}
    if not (plain and isinstance(plain, dict) and isinstance(data, dict)):
        return secret
    if not all(isinstance(text, str | None) for text in plain.values()):
        return secret
    encoded = {
        key: text and base64.b64encode(text.encode()).decode() for key, text in plain.items()
    }
    rest = {key: value for key, value in secret.items() if key != "stringData"}
    return rest | {"data": data | encoded}
