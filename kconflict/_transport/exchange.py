"""Send one request, look its answer up in the table, and keep objects out of its errors."""

import asyncio
import json
import re
from dataclasses import dataclass

from kconflict._address import Address
from kconflict._errors import OutcomeUnknown
from kconflict._json.encode import Json
from kconflict._recognise.client_errors import Answer
from kconflict._transport.answers import Meaning, meaning
from kconflict._transport.clients.base import Adapter, Reply, Request

# Other warnings, a webhook's for one, may quote the object.
_UNKNOWN_FIELD = re.compile(r'unknown field \\"((?:[^"\\]|\\\\)*+)\\"')
_ECHO = re.compile(r'Invalid value: "(?:[^"\\]|\\.)*+": (?P<reason>.{1,300})')
_VALUE = re.compile(r", got .*")
_QUOTED = re.compile(r'".*')


@dataclass(frozen=True, slots=True, repr=False)
class Exchange:
    """A request, its reply, and what that means."""

    adapter: Adapter
    address: Address | None
    request: Request
    reply: Reply
    body: Json  # Empty if the reply holds no JSON object.
    meaning: Meaning

    @property
    def retry_after(self) -> float:
        seconds = self.reply.headers.get("Retry-After", "").strip()
        return float(seconds) if seconds.replace(".", "", 1).isdecimal() else 1

    @property
    def unknown_fields(self) -> list[str]:
        """Those that the server says it has dropped."""
        warnings = (text for name, text in self.reply.headers.items() if name.lower() == "warning")
        return _UNKNOWN_FIELD.findall(", ".join(warnings))

    def error(self) -> Exception:
        """A new exception for any meaning but `DONE`: the client's own, or `OutcomeUnknown`."""
        error: Exception
        if self.reply.status < 300:
            error = ValueError(
                "The answer is no Kubernetes object. Is a proxy or a login page in the way?"
            )
        else:
            error = self.adapter.error(self.request, _without_echo(self.reply, self.body))
        if self.meaning is Meaning.UNKNOWN:
            return _unknown(self.request, self.address, f"HTTP {self.reply.status}", error)
        return error


async def exchange(adapter: Adapter, address: Address | None, request: Request) -> Exchange:
    """Raises only if no answer came: `OutcomeUnknown` for a write, else the client's error."""
    try:
        reply = await _send(adapter, _as_the_client_is_set(adapter, request))
    except Exception as error:
        if request.is_read:
            raise
        raise _unknown(request, address, type(error).__name__, error) from error
    try:
        body = json.loads(reply.content)
    except ValueError:
        body = None
    body = body if isinstance(body, dict) else {}
    means = meaning(request.method, reply.status, body, address)
    return Exchange(adapter, address, request, reply, body, means)


def _as_the_client_is_set(adapter: Adapter, request: Request) -> Request:
    if adapter.own_timeout and adapter.own_timeout < request.timeout:
        request = request._replace(timeout=float(adapter.own_timeout))
    if not adapter.dry_run or request.is_read:
        return request
    if request.method == "DELETE":  # With a body, its query is ignored.
        return request._replace(body=request.body | {"dryRun": ["All"]})
    return request._replace(query={**request.query, "dryRun": "All"})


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


def _unknown(
    request: Request, address: Address | None, why: str, cause: Exception
) -> OutcomeUnknown:
    error = OutcomeUnknown(
        f"The {request.method} of {address} got no usable answer ({why}), so it may or may not "
        "have been applied. Read the object before you write it again."
    )
    error.__cause__ = cause
    return error


def _without_echo(reply: Reply, body: Json) -> Reply:
    """The server quotes a value of the wrong type, or all of an object that it cannot decode."""
    status, message = Answer(reply.status, body), str(body.get("message"))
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
