"""Checks of users' arguments and return values."""

import functools
import inspect
import math
from collections.abc import Mapping


def seconds(name: str, value: object, *, zero: bool = False) -> None:
    """Accept a finite duration that is positive, or with `zero` not negative."""
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} must be a number of seconds, not {type(value).__name__}.")
    if not math.isfinite(value) or value < 0 or (value == 0 and not zero):
        least = "0 or more" if zero else "more than 0"
        raise ValueError(f"{name} must be a finite number of seconds, {least}; got {value}.")


def count(name: str, value: object, *, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be a whole number, not {type(value).__name__}.")
    if value < least:
        raise ValueError(f"{name} must be at least {least}; got {value}.")


def text(name: str, value: object) -> None:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {type(value).__name__}.")
    if not value:
        raise ValueError(f"{name} must not be empty.")


def function(name: str, value: object) -> None:
    """Accept a callable whose body runs when it is called or awaited."""
    if isinstance(value, staticmethod | classmethod):
        raise TypeError(f"Put {name} below @{type(value).__name__}, next to the def.")
    if not callable(value):
        raise TypeError(
            f"{name} takes a function, not {type(value).__name__}. Pass options by keyword."
        )
    if inspect.isgeneratorfunction(value) or inspect.isasyncgenfunction(value):
        raise TypeError(
            f"{name} cannot take a generator: its body runs only after the call has returned. "
            "Move the read and the write into a plain function."
        )


def lineage(value: object) -> Mapping[tuple[str, str], type]:
    """The classes of `value` by (top-level package, name): isinstance without the import."""
    cls: type = type(value)
    return _lineage(cls)


@functools.lru_cache(maxsize=256)
def _lineage(cls: type) -> Mapping[tuple[str, str], type]:
    return {(one.__module__.partition(".")[0], one.__name__): one for one in cls.__mro__}


def is_pending(value: object) -> bool:
    """Whether `value` is work that still has to be awaited."""
    # Every kr8s object has an __await__, the sync ones too.
    return inspect.isawaitable(value) and ("kr8s", "APIObject") not in lineage(value)


def refuse_pending(value: object, advice: str) -> None:
    """Raise if sync code was handed an awaitable, which nothing would ever run."""
    if is_pending(value):
        if inspect.iscoroutine(value):
            value.close()  # Spares the user a second, vaguer "never awaited" warning.
        raise TypeError(advice)
