"""Some clients wrap a dict in an object that has more ways to be edited than reach the dict."""

from typing import Any, NoReturn, Self

from kconflict._clients.base import Loan
from kconflict._errors import BadEdit

MAPS = ("labels", "annotations")


class WrapperLoan(Loan):
    """This lends such an object to `mutate`, and keeps it from writing to the server by itself.

    `contents` is the attribute that holds the dict, and `writes` are the methods that would write.
    """

    def __init__(self, given: Any, contents: str, writes: tuple[str, ...]) -> None:
        self._given, self._contents, self._writes = given, contents, writes
        self.metadata = given.metadata
        self._absent = [key for key in MAPS if key not in self.metadata]
        self._attributes = {*vars(given), *writes}

    def __enter__(self) -> Self:
        for name in self._writes:
            vars(self._given)[name] = _refuse_async if name.startswith("async_") else _refuse
        return self

    def __exit__(self, *exc_info: object) -> None:
        for name in self._writes:
            vars(self._given).pop(name, None)
        for key in self._absent:
            if self.metadata.get(key) == {}:  # It was only looked at.
                del self.metadata[key]

    def refuse_stray_attributes(self, returned: object) -> None:
        cls = type(self._given)
        names = {*vars(self._given), *(vars(returned) if type(returned) is cls else ())}
        for name in names - self._attributes:
            if name[0] != "_" and not hasattr(cls, name):
                raise TypeError(
                    f"{cls.__name__} does not store the attribute {name}, so that edit would be "
                    f'lost. Write obj.{self._contents}["{name}"] = ... Nothing was written.'
                )


def _refuse(*args: object, **kwargs: object) -> NoReturn:
    raise BadEdit(
        "mutate called a method that writes the object by itself, such as annotate(), label(), "
        "scale() or patch(). Edit its fields instead, as in obj.labels[key] = value. Nothing was "
        "written."
    )


async def _refuse_async(*args: object, **kwargs: object) -> NoReturn:
    _refuse()
