"""kopf's own client. Users do not write through it, but they do meet its errors."""

from typing import Any

from kconflict._clients.base import ClientLibrary, ErrorAnswer


class KopfClient(ClientLibrary):
    """This is how to read kopf's errors. Its own requests retry nothing, so none is watched."""

    packages = ("kopf",)
    http_libraries = ("aiohttp",)

    def answer_in(self, error: Any) -> ErrorAnswer | None:
        if not self.is_a(error, "APIError"):
            return None
        return ErrorAnswer.of(error.status, error.args[-1] if error.args else None)
