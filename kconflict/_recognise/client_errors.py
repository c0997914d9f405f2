"""Read the server's answer out of each client's exception, without importing the client."""

import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from kconflict._checks import lineage


class Answer(NamedTuple):
    """An HTTP error as a Kubernetes client saw it."""

    code: int | None
    status: Mapping[str, Any]  # Empty if the body was no Status.
    text: str = ""  # All that there is to go by in that case.

    @property
    def details(self) -> Mapping[str, Any]:
        details = self.status.get("details")
        return details if isinstance(details, dict) else {}

    @property
    def causes(self) -> list[Mapping[str, Any]]:
        return [cause for cause in self.details.get("causes") or () if isinstance(cause, Mapping)]


def from_body(code: object, body: object, phrase: object = "") -> Answer:
    if isinstance(body, bytes):
        body = body.decode(errors="replace")
    if isinstance(code, str) and code.isdecimal():
        code = int(code)
    text = phrase if isinstance(phrase, str) else ""
    if isinstance(body, str) and body:
        try:
            body = json.loads(body)
        except ValueError:
            text = body
    status = body if isinstance(body, (dict, Mapping)) else {}
    return Answer(code if isinstance(code, int) else None, status, text)


def _official(error: Any) -> Answer:
    return from_body(error.status, error.body, error.reason)


def _lightkube(error: Any) -> Answer:
    status = error.status if isinstance(error.status, Mapping) else error.status.to_dict()
    return from_body(status.get("code") or getattr(error.response, "status_code", None), status)


def _kr8s(error: Any) -> Answer:
    stated = error.status.get("code") if isinstance(error.status, Mapping) else error.status
    return from_body(getattr(error.response, "status_code", stated), error.status, str(error))


def _kr8s_not_found(error: Any) -> Answer:
    return (error.__cause__ and answer_of(error.__cause__)) or Answer(404, {})


def _kopf(error: Any) -> Answer:
    return from_body(error.status, error.args[-1] if error.args else None)


_READERS: dict[tuple[str, str], Callable[[Any], Answer]] = {
    ("kubernetes", "ApiException"): _official,
    ("kubernetes_asyncio", "ApiException"): _official,
    ("lightkube", "ApiError"): _lightkube,
    ("kr8s", "ServerError"): _kr8s,
    ("kr8s", "NotFoundError"): _kr8s_not_found,
    ("pykube", "HTTPError"): lambda error: from_body(error.code, {"message": str(error)}),
    ("pykube", "ObjectDoesNotExist"): lambda error: Answer(404, {}),
    ("kopf", "APIError"): _kopf,
}


def answer_of(error: BaseException) -> Answer | None:
    """The answer that `error` itself reports; None if no Kubernetes client raised it."""
    for ancestor in lineage(error):
        if ancestor in _READERS:
            return _READERS[ancestor](error)
    return None


def headers_of(error: BaseException) -> object:
    """The very object that held the headers of the response behind `error`, else None."""
    if (headers := getattr(error, "headers", None)) is not None:
        return headers
    # pykube's error has no response, but that of requests, which it was handling, has.
    holder = error if hasattr(error, "response") else error.__context__
    return getattr(getattr(holder, "response", None), "headers", None)


def batch_of(error: BaseException) -> list[BaseException]:
    """The errors that the official `create_from_yaml` and `create_from_dict` collect in one."""
    if type(error).__name__ == "FailToCreateError":
        return list(getattr(error, "api_exceptions", ()))
    return []
