"""Keep objects out of errors, as the server quotes what it refuses."""

import json
import re

from kconflict._clients.base import ErrorAnswer, Reply
from kconflict._json.encode import Json

_ECHO = re.compile(r'Invalid value: "(?:[^"\\]|\\.)*+": (?P<reason>.{1,300})')
_VALUE = re.compile(r", got .*")
_QUOTED = re.compile(r'".*')


def redacted(reply: Reply, body: Json) -> Reply:
    """The server quotes a value of the wrong type, or all of an object that it cannot decode."""
    status, message = ErrorAnswer(reply.status, body), str(body.get("message"))
    if message.startswith("failed to create typed"):
        cleaned = {**body, "message": _VALUE.sub("", message)}
        return reply._replace(content=json.dumps(cleaned).encode())
    if not any(cause.get("field") == "patch" for cause in status.causes):
        return reply
    echo = _ECHO.search(message)
    reason = _QUOTED.sub("...", echo["reason"]) if echo else "it cannot be decoded"
    message = f"Invalid value: (object removed by kconflict): {reason}"
    cause = {"reason": "FieldValueInvalid", "message": message, "field": "patch"}
    cleaned = {
        **body,
        "message": f"The patched object is invalid: patch: {message}",
        "details": {**status.details, "causes": [cause]},
    }
    return reply._replace(content=json.dumps(cleaned).encode())
