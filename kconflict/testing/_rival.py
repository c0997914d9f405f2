"""The other writer, who gets in just before a request of the code under test."""

import copy
from collections.abc import Callable
from typing import TypeVar

from kconflict._address import Address
from kconflict._clients.registry import refuse_pending
from kconflict._json.diff import same
from kconflict._json.encode import Json
from kconflict.testing._http import Backdoor, Send, blamed_fields

T = TypeVar("T")
Edit = Callable[[Json], object]

NAME = "rival"
_ATTEMPTS = 100


class EditRefused(ValueError):
    """The server has refused the rival's edit."""


class _LostRace(Exception):
    """Another writer got in between the rival's own read and its write."""


class Rival:
    """Reads and writes objects behind the faults, so that its own writes meet none.

    `touch` moves the version of an object as it was read, and changes nothing else.
    """

    def __init__(self, send: Send, touch: Callable[["Rival", Address, Json], None]) -> None:
        self._ask = Backdoor(send, NAME).ask
        self._touch = touch

    def read(self, at: Address) -> Json | None:
        code, item = self._ask("GET", at.path())
        return item if code == 200 else None

    def write(self, at: Address, edit: Edit | None) -> None:
        """Edit an object, if it exists. It gets a new version even if the edit changes nothing."""
        if not (edit and self._change(at, lambda item: self._edit(at, item, edit))):
            self._change(at, lambda item: self._touch(self, at, item))

    def put(self, path: str, item: Json) -> Json:
        code, answer = self._ask("PUT", path, item)
        if code == 409 or (code == 404 and not path.endswith("/status")):
            raise _LostRace
        if code >= 300:
            raise EditRefused(
                f"The server refused the rival's edit of {path} with {code}.{blamed_fields(answer)}"
            )
        return answer

    def _change(self, at: Address, write: Callable[[Json], T]) -> T | None:
        """Read the object and call `write`, again after a conflict. Return None if it is gone."""
        for _ in range(_ATTEMPTS):
            item = self.read(at)
            try:
                return write(item) if item else None
            except _LostRace:
                continue
        raise RuntimeError(
            f"The rival's own write of {at.path()} kept conflicting. Let it edit the dict "
            "that it is given, and not also write through a client."
        )

    def _edit(self, at: Address, old: Json, edit: Edit) -> bool:
        """Write an edit, and tell whether that has moved the object's version."""
        new = edited(old, edit)
        if same(old, new):
            return False
        saved = self.put(at.path(), new)
        status = new.get("status")
        # A status subresource makes the first write ignore the status.
        if not same(status, old.get("status")) and same(saved.get("status"), old.get("status")):
            path = at.path("status")
            later = self._change(at, lambda item: self.put(path, item | {"status": status}))
            saved = later or saved
        return not same(saved["metadata"]["resourceVersion"], old["metadata"]["resourceVersion"])


def edited(old: Json, edit: Edit) -> Json:
    """Return what an edit makes of an object, which itself stays as it is."""
    new = copy.deepcopy(old)
    returned = edit(new)
    refuse_pending(returned, "rival returned an awaitable. Make it a plain def.")
    # The result of `lambda o: o | {...}` is the edit, and that of `lambda o: o.pop(...)` is not.
    is_whole = isinstance(returned, dict) and returned.get("kind") == old["kind"]
    return returned if isinstance(returned, dict) and is_whole else new
