"""Checks of users' arguments and return values."""

import inspect
import math


def seconds(name: str, value: object, *, zero: bool = False) -> None:
    """Raise unless `value` is a finite, positive duration. With `zero`, 0 is allowed too."""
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
    """Raise unless `value` is a callable whose body runs when it is called or awaited."""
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
