"""Support for requests and httpx, used directly or through a client such as easykube."""

from typing import Any

from kconflict._clients.base import ClientLibrary, ErrorAnswer, lineage

_ERRORS = {("requests", "HTTPError"), ("httpx", "HTTPStatusError"), ("httpx2", "HTTPStatusError")}


class PlainHttp(ClientLibrary):
    """Reads the errors of `raise_for_status()`.

    It has no seam, as that would have to look at all of a program's traffic to any service.
    """

    packages = ("requests", "httpx", "httpx2")

    def answer_in(self, error: Any) -> ErrorAnswer | None:
        """Return the answer only if its body is a Status, as any service can send a 409."""
        if _ERRORS.isdisjoint(lineage(error)):
            return None
        # Avoid the public `content`, which would wait for the network if the response is streamed.
        content = getattr(error.response, "_content", None)
        if not isinstance(content, bytes) or b'"Status"' not in content:
            return None
        answer = ErrorAnswer.of(error.response.status_code, content)
        is_status = answer.status.get("kind") == "Status"
        return answer if is_status and answer.status.get("apiVersion", "v1") == "v1" else None

    def unwatched_url_in(self, error: Any) -> str:
        try:
            return str(error.request.url)
        except (AttributeError, RuntimeError):  # An error that a test has built has no request.
            return ""
