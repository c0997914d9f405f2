"""Tell whether a write can be the same edit as a refused one, without keeping any contents.

A key is a path through a body's maps, and a list counts as one value. A write can be the same edit
if it has every key that the refused write had, or is a patch whose values the refused one had too.
"""

import copy
import json
import re
from array import array
from collections.abc import Iterable
from functools import reduce
from operator import xor
from typing import Any, NamedTuple

from kconflict._address import Address
from kconflict._json.diff import steps
from kconflict._json.encode import Json
from kconflict._json.server_fields import SERVER_SET, with_string_data_as_data

MAX_KEYS = 200  # Of a write with more keys, only a checksum of each of `_GROUPS` groups is kept.
_GROUPS = 400
_CLEARED = 0  # Stands for any value that the server stores by leaving the key out.
_BITS = 2**32 - 1
_NO_EDIT = {*SERVER_SET, "managedFields", "name", "namespace"}
_INTO_A_LIST = re.compile(r"(?<!/data)/(?:\d+|-)(?:/.*)?$")  # The end of a JSON patch's path.
_encode = json.JSONEncoder(sort_keys=True, default=repr).encode


class Edit:
    """What one request writes. It refers to the body, so it lives only as long as the request."""

    def __init__(self, address: Address, method: str, body: object) -> None:
        self.is_patch = method == "PATCH"
        if isinstance(body, list):
            body = _as_merge_patch(body)
        if not isinstance(body, dict):  # A deletion, or YAML. Only another of these matches it.
            body = {method: True}
        self.leaves: dict[int, Any] = {}  # The values, by the hashes of their keys.
        self.maps: set[int] = set()  # The keys that have a map, which may have been empty before.
        # The server leaves an empty value out of a built-in type, but keeps it in a custom one.
        body = self._writable(address, with_string_data_as_data(body))
        waiting = [(0, body, address.is_built_in)]
        while waiting:
            parent, mapping, drops_empty = waiting.pop()
            for name, value in mapping.items():
                key, is_typed = hash((parent, name)) & _BITS, drops_empty or name == "metadata"
                if isinstance(value, dict) and (value or is_typed or not parent):
                    self.maps.add(key)
                    waiting.append((key, value, is_typed))
                elif value is not None or self.is_patch:
                    is_dropped = drops_empty and (value is False or value == [])
                    self.leaves[key] = None if is_dropped else value

    def _writable(self, address: Address, body: Json) -> Json:
        """Return the part of `body` that a request to `address` can write."""
        if address.subresource in ("status", "approval"):
            return {"status": body.get("status", {})}
        metadata = body.get("metadata") or {}
        # A custom resource may have no status subresource. Its managed fields then show that, or a
        # patch that was written by hand has the status in it.
        has_own_status = not address.is_built_in and (
            (self.is_patch and "uid" not in metadata)
            or any(
                "f:status" in (entry.get("fieldsV1") or ()) and not entry.get("subresource")
                for entry in metadata.get("managedFields") or ()
            )
        )
        part = body | {"metadata": {k: v for k, v in metadata.items() if k not in _NO_EDIT}}
        return part | {"apiVersion": {}, "kind": {}} | ({} if has_own_status else {"status": {}})

    def fingerprint(self) -> "Fingerprint":
        if len(self.leaves) > MAX_KEYS:
            checksums = (reduce(xor, group, 0) for group in _grouped(self.leaves))
            return Fingerprint(self.is_patch, array("I", checksums).tobytes(), None)
        keys, values = array("I", self.leaves), array("I", map(_hash_of, self.leaves.values()))
        return Fingerprint(self.is_patch, keys.tobytes(), values.tobytes())


class Fingerprint(NamedTuple):
    """The hashes that are kept of a refused write."""

    is_patch: bool
    keys: bytes
    values: bytes | None  # None if `keys` holds checksums.

    def can_be(self, later: Edit) -> bool:
        """Return whether `later` can be the same edit."""
        if self.values is None:
            return all(map(_has_those_of, _grouped(later.leaves), array("I", self.keys)))
        refused = dict(zip(array("I", self.keys), array("I", self.values), strict=True))
        # A whole object clears a key by leaving it out.
        if all(
            key in later.leaves or key in later.maps or (value == _CLEARED and not later.is_patch)
            for key, value in refused.items()
        ):
            return True
        absent = None if self.is_patch else _CLEARED
        same = (refused.get(key, absent) == _hash_of(v) for key, v in later.leaves.items())
        return later.is_patch and bool(later.leaves) and all(same)


def _hash_of(value: object) -> int:
    return _CLEARED if value is None else hash(_encode(value)) & _BITS


def _grouped(keys: Iterable[int]) -> list[set[int]]:
    groups = [set[int]() for _ in range(_GROUPS)]
    for key in keys:
        groups[key % _GROUPS].add(key)
    return groups


def _has_those_of(keys: set[int], checksum: int) -> bool:
    """Return whether `keys` are the ones that gave `checksum`, with at most two more."""
    extra = reduce(xor, keys, checksum)
    return extra == 0 or extra in keys or any(extra ^ key in keys for key in keys)


def _as_merge_patch(operations: list[Json]) -> Json:
    """Return the keys that a JSON patch writes as nested maps, with their values."""
    patch: Json = {}
    for operation in operations:
        pointer, is_in_list = _INTO_A_LIST.subn("", operation["path"])
        if operation["op"] != "test" and pointer:
            *parents, last = steps(pointer)
            mapping = reduce(lambda outer, name: outer.setdefault(name, {}), parents, patch)
            # A copy, as a later operation may add to it.
            mapping[last] = [operation] if is_in_list else copy.deepcopy(operation.get("value"))
    return patch
