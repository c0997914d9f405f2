"""kr8s and pykube wrap a dict in an object that has more ways to be edited than reach the dict."""

from typing import Any, NoReturn, Self

from kconflict._checks import lineage
from kconflict._errors import BadEdit

# The attribute that holds the dict, and the methods through which the object writes itself.
_WRAPPERS: dict[tuple[str, str], tuple[str, tuple[str, ...]]] = {
    ("kr8s", "APIObject"): ("raw", ("async_patch", "async_delete")),
    ("pykube", "APIObject"): ("obj", ("patch", "delete")),
}


class Lent:
    """For the time that `mutate` has an object. It does nothing to one that is no wrapper."""

    def __init__(self, given: Any) -> None:
        self._given = given
        found = (_WRAPPERS[name] for name in lineage(given) if name in _WRAPPERS)
        self._contents, self._writes = next(found, None) or ("", ())

    def __enter__(self) -> Self:
        if self._contents:
            # Or kr8s hands out an empty dict that belongs to nothing. Left empty, they are no edit.
            for key in ("labels", "annotations"):
                self._given.metadata.setdefault(key, {})
            for name in self._writes:
                vars(self._given)[name] = _refuse_async if name.startswith("async_") else _refuse
            self._attributes = set(vars(self._given))
        return self

    def __exit__(self, *exc_info: object) -> None:
        for name in self._writes:
            vars(self._given).pop(name, None)

    def refuse_stray_attributes(self, returned: object) -> None:
        cls = type(self._given)
        for version in (self._given, returned) if self._contents else ():
            for name in vars(version).keys() - self._attributes if type(version) is cls else ():
                if name[0] != "_" and not hasattr(cls, name):
                    raise TypeError(
                        f"{cls.__name__} does not store the attribute {name}, so that edit would "
                        f'be lost. Write obj.{self._contents}["{name}"] = ... Nothing was written.'
                    )


def _refuse(*args: object, **kwargs: object) -> NoReturn:
    raise BadEdit(
        "mutate called a method that writes the object by itself, such as annotate(), label(), "
        "scale() or patch(). Edit its fields instead, as in obj.labels[key] = value. Nothing was "
        "written."
    )


async def _refuse_async(*args: object, **kwargs: object) -> NoReturn:
    _refuse()
