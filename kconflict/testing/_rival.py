"""The other writer, who gets in just before a request of the code under test."""

import copy
import json
from collections.abc import Callable
from email.message import Message

from kconflict._address import Address
from kconflict._clients.registry import refuse_pending
from kconflict._json.diff import same
from kconflict._json.encode import Json
from kconflict.testing._http import HttpRequest, HttpResponse

Edit = Callable[[Json], object]

NAME = "rival"
_ATTEMPTS = 100


class _LostRace(Exception):
    """Another writer got in between the rival's own read and its write."""


class Rival:
    """The rival reads and writes objects behind the faults, so its writes meet none.

    `touch` moves the version of an object as it was read, and changes nothing else.
    """

    def __init__(
        self,
        send: Callable[[HttpRequest], HttpResponse],
        touch: Callable[["Rival", Address, Json], None],
    ) -> None:
        self._send = send
        self._touch = touch

    def finds(self, at: Address) -> bool:
        return self._ask("GET", at.path())[0] == 200

    def write(self, at: Address, edit: Edit | None) -> None:
        """Afterwards the object has a new version, or is gone."""
        if edit is None or not self._change(at, lambda item: self._edit(at, item, edit)):
            self._change(at, lambda item: self._touch(self, at, item))

    def put(self, path: str, item: Json) -> Json:
        code, answer = self._ask("PUT", path, item)
        if code == 409 or (code == 404 and not path.endswith("/status")):
            raise _LostRace
        if code >= 300:
            # Not the message, which can quote the object.
            fields = {cause.get("field") for cause in answer.get("details", {}).get("causes", ())}
            blame = "".join(f" Check {field}." for field in sorted(filter(None, fields)))
            raise ValueError(f"The server refused the rival's edit of {path} with {code}.{blame}")
        return answer

    def _change(self, at: Address, write: Callable[[Json], object]) -> object:
        for _ in range(_ATTEMPTS):
            code, item = self._ask("GET", at.path())
            try:
                return code == 200 and write(item)
            except _LostRace:
                continue
        raise RuntimeError(
            f"The rival's own write of {at.path()} kept conflicting. Let it edit the dict "
            "that it is given, and not also write through a client."
        )

    def _edit(self, at: Address, old: Json, edit: Edit) -> bool:
        """Whether that moved the version."""
        new = _edited(old, edit)
        if same(old, new):
            return False
        saved = self.put(at.path(), new)
        status = new.get("status")
        # A status subresource makes the first write ignore the status.
        if not same(status, old.get("status")) and same(saved.get("status"), old.get("status")):
            self._change(at, lambda item: self._put_status(at, {**item, "status": status}))
            return False
        return bool(saved["metadata"]["resourceVersion"] != old["metadata"]["resourceVersion"])

    def _put_status(self, at: Address, item: Json) -> Json:
        return self.put(f"{at.path()}/status", item)

    def _ask(self, method: str, path: str, item: Json | None = None) -> tuple[int, Json]:
        headers = Message()
        headers["Content-Type"] = "application/json"
        headers["User-Agent"] = NAME  # The server names the field manager after it.
        body = b"" if item is None else json.dumps(item).encode()
        response = self._send(HttpRequest(method, path, headers, body))
        content = response.read()
        return response.code, json.loads(content) if content.startswith(b"{") else {}


def _edited(old: Json, edit: Edit) -> Json:
    new = copy.deepcopy(old)
    returned = edit(new)
    refuse_pending(returned, "rival returned an awaitable. Make it a plain def.")
    # `lambda o: o | {...}` means its result, and `lambda o: o.pop(...)` does not.
    is_whole = isinstance(returned, dict) and returned.get("kind") == old["kind"]
    return returned if isinstance(returned, dict) and is_whole else new
