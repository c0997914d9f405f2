"""Hide a write until the rival has edited its result, so that the program sees the two as one."""

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from kconflict._json.encode import Json
from kconflict.testing._http import HttpResponse

_LONGEST_WAIT = 10  # A webhook or a rival may itself read through the server.


class Gate:
    """While it is closed, the program's reads and the events of its watches are held back."""

    def __init__(self) -> None:
        self._open = threading.Event()
        self._open.set()
        self._first_shown: dict[str, int] = {}  # By uid, the oldest version that a watch gets.

    @contextmanager
    def closed(self) -> Iterator[None]:
        self._open.clear()
        try:
            yield
        finally:
            self._open.set()

    def wait_until_open(self) -> None:
        self._open.wait(_LONGEST_WAIT)

    def hide_versions_before(self, item: Json) -> None:
        self._first_shown[item["metadata"]["uid"]] = int(item["metadata"]["resourceVersion"])

    def in_front_of(self, watch: HttpResponse) -> HttpResponse:
        """Return the answer to a watch, with its events passing this gate."""
        headers = {name.lower(): value for name, value in watch.headers}
        is_json = "json" in headers.get("content-type", "") and "content-encoding" not in headers
        if isinstance(watch.body, bytes) or not is_json:
            return watch
        return watch._replace(body=self._shown(_lines(watch.body)))

    def _shown(self, lines: Iterator[bytes]) -> Iterator[bytes]:
        not_announced = set()  # The uids of objects whose ADDED event was hidden.
        for line in lines:
            self.wait_until_open()
            event = json.loads(line)
            metadata = event["object"].get("metadata") or {}
            uid = metadata.get("uid", "")
            if int(metadata.get("resourceVersion") or 0) < self._first_shown.get(uid, 0):
                if event["type"] == "ADDED":
                    not_announced.add(uid)
            elif uid in not_announced and event["type"] == "MODIFIED":
                not_announced.remove(uid)
                yield json.dumps(event | {"type": "ADDED"}).encode() + b"\n"
            else:
                yield line + b"\n"


def _lines(chunks: Iterator[bytes]) -> Iterator[bytes]:
    rest = b""
    for chunk in chunks:
        *lines, rest = (rest + chunk).split(b"\n")
        yield from filter(None, lines)
