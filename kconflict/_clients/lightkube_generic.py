"""Write edits of `obj.metadata` back to one of lightkube's generic resources.

Such a resource is a dict, whose `metadata` property returns a new ObjectMeta each time. Users edit
both that and `obj["metadata"]`, so the edits are carried from the one to the other.
"""

import copy
import functools
from typing import Any, Self

from kconflict._clients.base import EditContext
from kconflict._clients.edit_context import OBSERVER, not_stored


class GenericEditContext(EditContext):
    """Makes a generic resource an instance of a subclass that keeps its metadata's copies."""

    def __init__(self, given: Any) -> None:
        self._given = given
        self._class: type = type(given)

    def __enter__(self) -> Self:
        self._given.__class__ = _keeping_copies(self._class)
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._given.__class__ = self._class

    def collect_edits(self, edited: Any) -> None:
        for item in (self._given, edited):
            _write_back(item)


class _MetadataCopy:
    """An ObjectMeta that was handed out, and the dict that it was made from."""

    def __init__(self, model: Any, source: dict[str, Any]) -> None:
        self.model, self.source = model, source
        # Copies of the model's fields and of the dict, from when the two last agreed.
        self._fields, self._source_then = copy.deepcopy(model.to_dict()), copy.deepcopy(source)

    def is_current(self, source: object) -> bool:
        return source is self.source and source == self._source_then

    def write_back(self) -> None:
        """Copy the fields that were edited in the model to the dict."""
        cls = type(self.model)
        # Before lightkube 1.0, a model takes any attribute.
        for name in getattr(self.model, "__dict__", ()):
            if name[0] != "_" and name not in cls.__dataclass_fields__:
                raise not_stored(cls, name, "Check its spelling")
        fields = copy.deepcopy(self.model.to_dict())
        for name in fields.keys() | self._fields.keys():
            if fields.get(name) != self._fields.get(name):
                self._write_field(name, fields.get(name))
        self._fields = fields

    def _write_field(self, name: str, value: object) -> None:
        stored = self.source.get(name)
        if stored not in (value, self._source_then.get(name)):
            raise TypeError(
                f'mutate edited both obj["metadata"]["{name}"] and an earlier copy of it from '
                "obj.metadata, so one edit would be lost. Use one of the two. Nothing was written."
            )
        if stored != value:
            self.source[name] = copy.deepcopy(value)
        self._source_then[name] = copy.deepcopy(value)
        if value is None:
            del self._source_then[name]
            self.source.pop(name, None)


def _write_back(item: Any) -> None:
    for handed_out in getattr(item, "_metadata_copies", ()):
        handed_out.write_back()


@functools.cache
def _keeping_copies(resource: Any) -> type:
    """Return a subclass of `resource` that keeps each ObjectMeta and writes its edits back."""

    def get_item(self: Any, key: object) -> Any:
        _write_back(self)
        return resource.__getitem__(self, key)

    def get(self: Any, key: object, default: object = None) -> Any:
        _write_back(self)
        return resource.get(self, key, default)

    def metadata(self: Any) -> Any:
        source, copies = self.get("metadata"), vars(self).setdefault("_metadata_copies", [])
        if not isinstance(source, dict):
            return source  # The user has put an ObjectMeta there.
        if not (copies and copies[-1].is_current(source)):
            copies.append(_MetadataCopy(resource.metadata.fget(self), source))
            if (observer := OBSERVER.get()) is not None:
                observer.note_part(copies[-1].model)
        return copies[-1].model

    members = {"__getitem__": get_item, "get": get, "metadata": property(metadata)}
    return type(resource.__name__, (resource,), members | {"__module__": resource.__module__})
