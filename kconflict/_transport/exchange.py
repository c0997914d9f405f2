"""One request and its meaning. With `queue`, the only place where sync and async differ."""

import asyncio
import json
import logging
import re
import time
from typing import NamedTuple

from kconflict._address import Target
from kconflict._errors import OutcomeUnknown
from kconflict._json.encode import Json
from kconflict._own_log import log
from kconflict._recognise.client_errors import Answer, answer_of
from kconflict._transport.clients.base import Adapter, Reply, Request

# Other warnings, a webhook's for one, may quote the object.
_UNKNOWN_FIELD = re.compile(r'unknown field \\"((?:[^"\\]|\\\\)*+)\\"')
_ECHO = re.compile(r'Invalid value: "(?:[^"\\]|\\.)*+": (?P<reason>.{1,300})')
_QUOTED = re.compile(r'".*')


class Stored(NamedTuple):
    """An object as the server sent it."""

    content: bytes
    json: Json
    warned: bool = False

    @property
    def uid(self) -> str | None:
        return self.json["metadata"].get("uid")  # type: ignore[no-any-return]

    @property
    def version(self) -> str:
        return self.json["metadata"]["resourceVersion"]  # type: ignore[no-any-return]


async def sleep(adapter: Adapter, seconds: float) -> None:
    if adapter.is_async:
        await asyncio.sleep(seconds)
    else:
        time.sleep(seconds)


def is_absent(error: BaseException, target: Target) -> bool:
    """Whether `error` says that this very object is missing. A mistyped plural's 404 does not."""
    answer = answer_of(error)
    return (
        answer is not None
        and answer.status.get("reason") == "NotFound"
        and (answer.details.get("kind"), answer.details.get("name")) == (target.plural, target.name)
    )


def code_of(error: BaseException) -> int | None:
    answer = answer_of(error)
    if answer is None:  # lightkube 0.x lets httpx's error through when the body is no Status.
        return getattr(getattr(error, "response", None), "status_code", None)
    return answer.code


async def exchange(adapter: Adapter, target: Target, request: Request) -> Stored:
    """Make the request. Raises the client's own error, or `OutcomeUnknown` for a write."""
    try:
        reply = await _send(adapter, request)
        stored = Stored(reply.content, _parse(reply.content), _log_warnings(reply, target))
    except Exception as error:
        code, answer = code_of(error), answer_of(error)
        if request.method != "GET" and not (code and 400 <= code <= 499):
            why = f"HTTP {code}" if code else type(error).__name__
            raise OutcomeUnknown(
                f"The {request.method} of {target} got no usable answer ({why}), so it may or may "
                "not have been applied. Read the object before you write it again."
            ) from error
        if answer is None or not any(cause.get("field") == "patch" for cause in answer.causes):
            raise
        echoing, cleaned = error, _without_echo(answer)
    else:
        return stored
    # Out here, so that the original does not become its __context__.
    raise adapter.with_body(echoing, cleaned)


async def _send(adapter: Adapter, request: Request) -> Reply:
    if not adapter.is_async:
        return adapter.send(request)  # type: ignore[no-any-return]
    # A net under the client's own timeout, which may apply to each read or each of its retries.
    try:
        async with asyncio.timeout(request.timeout + 0.1):
            return await adapter.send(request)  # type: ignore[no-any-return]
    except TimeoutError as error:
        error.add_note(f"{request.method} {request.path} got no answer in time.")
        raise


def _parse(content: bytes) -> Json:
    try:
        body = json.loads(content)
    except ValueError:
        body = None
    if not isinstance(body, dict) or "metadata" not in body:
        raise ValueError(
            "The answer is no Kubernetes object. Is a proxy or a login page in the way?"
        )
    return body


def _log_warnings(reply: Reply, target: Target) -> bool:
    fields = _UNKNOWN_FIELD.findall(reply.warnings)
    if fields:
        log(
            logging.WARNING,
            "The server dropped an unknown field",
            target=str(target),
            fields=", ".join(fields),
        )
    return bool(fields)


def _without_echo(answer: Answer) -> str:
    """The Status of a patch whose result could not be decoded, less its copy of the object."""
    echo = _ECHO.search(str(answer.status.get("message")))
    reason = _QUOTED.sub("...", echo["reason"]) if echo else "it cannot be decoded"
    message = f"Invalid value: (object removed by kconflict): {reason}"
    cause = {"reason": "FieldValueInvalid", "message": message, "field": "patch"}
    status = {
        **answer.status,
        "message": f"The patched object is invalid: patch: {message}",
        "details": {**answer.details, "causes": [cause]},
    }
    return json.dumps(status)
