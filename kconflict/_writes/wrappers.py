"""kr8s and pykube wrap a dict in an object that has more ways to be edited than reach the dict."""

import functools
from contextlib import nullcontext
from typing import Any, NoReturn, Self

from kconflict._checks import lineage
from kconflict._errors import BadEdit

# The attribute that holds the dict, and the methods through which the object writes itself.
_WRAPPERS: dict[tuple[str, str], tuple[str, tuple[str, ...]]] = {
    ("kr8s", "APIObject"): ("raw", ("async_patch", "async_delete")),
    ("pykube", "APIObject"): ("obj", ("patch", "delete")),
}
_MAPS = ("labels", "annotations")


def lend(given: Any) -> "Lent | nullcontext[None]":
    """For the time that `mutate` has `given`."""
    found = next((_WRAPPERS[name] for name in lineage(given) if name in _WRAPPERS), None)
    return Lent(given, *found) if found else nullcontext()


class Lent:
    def __init__(self, given: Any, contents: str, writes: tuple[str, ...]) -> None:
        self._given, self._contents, self._writes = given, contents, writes
        self._metadata = given.metadata
        self._class: type = type(self._metadata)
        self._absent = [key for key in _MAPS if key not in self._metadata]
        self._attributes = {*vars(given), *writes}

    def __enter__(self) -> Self:
        if self._class is not dict:
            object.__setattr__(self._metadata, "__class__", _making_maps(self._class))
        for name in self._writes:
            vars(self._given)[name] = _refuse_async if name.startswith("async_") else _refuse
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self._class is not dict:
            object.__setattr__(self._metadata, "__class__", self._class)
        for name in self._writes:
            vars(self._given).pop(name, None)
        for key in self._absent:
            if self._metadata.get(key) == {}:  # It was only looked at.
                del self._metadata[key]

    def refuse_stray_attributes(self, returned: object) -> None:
        cls = type(self._given)
        names = {*vars(self._given), *(vars(returned) if type(returned) is cls else ())}
        for name in names - self._attributes:
            if name[0] != "_" and not hasattr(cls, name):
                raise TypeError(
                    f"{cls.__name__} does not store the attribute {name}, so that edit would be "
                    f'lost. Write obj.{self._contents}["{name}"] = ... Nothing was written.'
                )


@functools.cache
def _making_maps(box: Any) -> type:
    """Where `labels` is missing, kr8s hands out a dict that belongs to nothing."""

    def get_item(self: Any, key: object, *args: Any, **kwargs: Any) -> Any:
        if key in _MAPS and key not in self:
            self[key] = {}
        return box.__getitem__(self, key, *args, **kwargs)

    return type(box.__name__, (box,), {"__getitem__": get_item})


def _refuse(*args: object, **kwargs: object) -> NoReturn:
    raise BadEdit(
        "mutate called a method that writes the object by itself, such as annotate(), label(), "
        "scale() or patch(). Edit its fields instead, as in obj.labels[key] = value. Nothing was "
        "written."
    )


async def _refuse_async(*args: object, **kwargs: object) -> NoReturn:
    _refuse()
