"""Support for kopf's own client. Users do not write through it, but they do meet its errors."""

from typing import Any

from kconflict._clients.base import ClientLibrary, ErrorAnswer


class KopfClient(ClientLibrary):
    """Reads kopf's errors. It has no seam, as kopf's own requests never retry a user's write."""

    packages = ("kopf",)
    http_libraries = ("aiohttp",)

    def answer_in(self, error: Any) -> ErrorAnswer | None:
        if not self.is_a(error, "APIError"):
            return None
        return ErrorAnswer.of(error.status, error.args[-1] if error.args else None)
