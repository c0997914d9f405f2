"""Prepare a client's object for `mutate`, so that each way of editing it is written or refused.

Some clients copy what is assigned to their objects, or hand out copies of what is in them. They
report that to the `OBSERVER`, which knows the object that `mutate` is running on.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NoReturn, Protocol, Self
from weakref import WeakSet

from kconflict._clients.base import EditContext, cached_by_class
from kconflict._errors import BadEdit

MAPS = ("labels", "annotations")


class Observer(Protocol):
    """Tracks which values belong to the object that is being edited."""

    def note_part(self, part: object) -> None:
        """Count `part` as belonging to the object."""

    def note_copy(self, original: object, copy: object) -> None:
        """Record that the client was given `original`, and has stored `copy`."""


OBSERVER: ContextVar[Observer | None] = ContextVar("kconflict.observer", default=None)
_hooked = WeakSet[type]()  # The classes that `after_assignments` has wrapped.


def report_copy(original: object, copy: object) -> None:
    if (observer := OBSERVER.get()) is not None:
        observer.note_copy(original, copy)


def after_assignments(cls: Any, hook: Callable[[Any, str, Any], None]) -> None:
    """Call `hook(instance, name, value)` after each assignment to a `cls` inside a `mutate`.

    This wraps the class for good. A subclass would not do: pydantic takes milliseconds to build
    one, and kr8s would pick it for the user's other objects of that kind.
    """
    if cls in _hooked:
        return
    assign = cls.__setattr__

    def __setattr__(instance: object, name: str, value: object) -> None:
        assign(instance, name, value)
        if OBSERVER.get() is not None:
            hook(instance, name, value)

    cls.__setattr__ = __setattr__
    _hooked.add(cls)


@cached_by_class
def observe_model(cls: Any) -> None:
    """Report the assignments to a pydantic model, which copies each dict and list it is given."""
    if hasattr(cls, "__pydantic_validator__"):
        after_assignments(cls, lambda it, name, value: report_copy(value, getattr(it, name, value)))


def not_stored(cls: type, name: str, cure: str) -> TypeError:
    """Return the error for an attribute that a client's object accepts and then drops."""
    return TypeError(
        f"{cls.__name__} does not store the attribute {name}, so that edit would be lost. {cure}. "
        "Nothing was written."
    )


class WrapperEditContext(EditContext):
    """Keeps an object that wraps a dict from writing to the server by itself.

    `contents` is the attribute that holds the dict, and `writes` are the methods that would write.
    """

    def __init__(self, given: Any, contents: str, writes: tuple[str, ...]) -> None:
        self._given, self._contents = given, contents
        self._writes = [name for name in writes if hasattr(type(given), name)]
        self._absent = [key for key in MAPS if key not in given.metadata]
        self._attributes = {*vars(given), *writes}

    def __enter__(self) -> Self:
        vars(self._given).update(dict.fromkeys(self._writes, _refuse))
        return self

    def __exit__(self, *exc_info: object) -> None:
        for name in self._writes:
            vars(self._given).pop(name, None)

    def collect_edits(self, edited: Any) -> None:
        cls = type(self._given)
        for item in (self._given, edited) if isinstance(edited, cls) else (self._given,):
            for name in vars(item).keys() - self._attributes:
                if name[0] != "_" and not hasattr(cls, name):
                    raise not_stored(cls, name, f'Write obj.{self._contents}["{name}"] = ..')
            metadata = getattr(item, self._contents).get("metadata") or {}
            for key in self._absent:
                if metadata.get(key) == {}:  # `mutate` only looked at the missing map.
                    del metadata[key]


def _refuse(*args: object, **kwargs: object) -> NoReturn:
    """Stand in for a method that writes. It is never async, so it raises even if not awaited."""
    raise BadEdit(
        "mutate called a method that writes the object by itself, such as annotate(), label(), "
        "scale() or patch(). Edit its fields instead, as in obj.labels[key] = value. Nothing was "
        "written."
    )
