"""All that looks at the stack or at the frames of a traceback."""

import gc
import sys
import traceback
from collections.abc import Container, Iterator, Mapping
from contextlib import suppress
from itertools import dropwhile, islice
from types import CodeType, FrameType
from typing import Any, NamedTuple

# A stack is its frames, outermost first, each with the line that it was at.
Stack = list[tuple[FrameType, int]]


class Site(NamedTuple):
    """A site is a line of code."""

    file: str
    line: int
    function: str


class Frame:
    """A frame is one call of a function, which is running or which an exception has left."""

    __slots__ = ("raw",)

    def __init__(self, raw: FrameType) -> None:
        self.raw = raw

    @property
    def site(self) -> Site:
        return Site(self.raw.f_code.co_filename, self.raw.f_lineno, self.raw.f_code.co_name)

    @property
    def function(self) -> str:
        """Far quicker than `site`, which has to work out the line."""
        return self.raw.f_code.co_name

    @property
    def module(self) -> str:
        return self.raw.f_globals.get("__name__") or ""

    @property
    def package(self) -> str:
        return self.raw.f_globals.get("__package__") or ""

    @property
    def variables(self) -> Mapping[str, Any]:
        return self.raw.f_locals

    @property
    def caller(self) -> "Frame | None":
        return self.raw.f_back and Frame(self.raw.f_back)

    def outwards(self) -> Iterator["Frame"]:
        """This frame, its caller, and so on."""
        return (Frame(raw) for raw, _ in traceback.walk_stack(self.raw))


def caller() -> Frame:
    """The caller of the function that asks."""
    return Frame(sys._getframe(2))


def running(
    code: CodeType | None, within: int, *, marker: CodeType | None
) -> tuple[Frame | None, bool]:
    """Any call of `code` `within` so many frames, and whether `marker` runs below that."""
    raw: FrameType | None = sys._getframe(2)
    is_marked = False
    for _ in range(within):
        if raw is None:
            break
        if raw.f_code is code:
            return Frame(raw), is_marked
        is_marked = is_marked or raw.f_code is marker
        raw = raw.f_back
    return None, False


def site_outside(packages: Container[str], frame: Frame) -> Site:
    """The nearest line from `frame` outwards that is in none of `packages`, else the outermost."""
    while frame.package in packages and (outer := frame.caller):
        frame = outer
    return frame.site


def site_that_called(file: str, *, through: str) -> Site | None:
    """The line that has called into `file`, which is running, perhaps `through` another file."""
    sites = (frame.site for frame in caller().outwards())
    from_file = dropwhile(lambda site: site.file != file, sites)
    return next(dropwhile(lambda site: site.file in (file, through), from_file), None)


def catcher_of(error: BaseException) -> Frame | None:
    """The frame that `error` has risen to. None if it was never raised."""
    return error.__traceback__ and Frame(error.__traceback__.tb_frame)


def site_below_catcher(error: BaseException) -> Site:
    """The line from which `error` rose to the frame that has caught it."""
    raw, line = list(islice(traceback.walk_tb(error.__traceback__), 2))[-1]
    return Frame(raw).site._replace(line=line)


def of_threads() -> dict[int, Stack]:
    frames = sys._current_frames().items()
    return {ident: list(traceback.walk_stack(raw))[::-1] for ident, raw in frames}


def of_coroutine(coroutine: Any) -> Stack:
    """Where it waits. `Task.get_stack()` would give only its outermost frame."""
    stack = []
    while (raw := getattr(coroutine, "cr_frame", None)) is not None:
        stack.append((raw, raw.f_lineno))
        coroutine = coroutine.cr_await
    return stack


def clear_locals(error: BaseException, *, but_not: BaseException | None) -> None:
    """Empty the frames of `error`, and of all that is chained to it up to `but_not`."""
    spared = {id(but_not)}
    waiting: list[object] = [error]
    while waiting:
        one = waiting.pop()
        if not isinstance(one, BaseException) or id(one) in spared:
            continue
        spared.add(id(one))
        for frame, _ in traceback.walk_tb(one.__traceback__):
            # Only a finished frame is tracked. Clearing a suspended one would end its coroutine.
            if gc.is_tracked(frame):
                with suppress(RuntimeError):
                    frame.clear()
        members = one.exceptions if isinstance(one, BaseExceptionGroup) else ()
        waiting += [one.__cause__, one.__context__, *members]
