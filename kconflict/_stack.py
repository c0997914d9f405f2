"""Everything in kconflict that looks at the stack, or at the frames of a traceback."""

import gc
import inspect
import os
import sys
import threading
import traceback
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import dropwhile, islice
from types import AsyncGeneratorType, CodeType, CoroutineType, FrameType
from typing import Any, NamedTuple

# Frames, outermost first, each with the line that it was at.
Stack = list[tuple[FrameType, int]]
# A file, a line number and a function's qualified name. Unlike a frame, it keeps nothing alive.
CodeLine = tuple[str, int, str]
# The lines of a stack, innermost first. `TASK_START` follows those of each task or thread.
CallPath = tuple[CodeLine, ...]
TASK_START: CodeLine = ("", 0, "")
_GENERATOR = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR
_pausing_gc = threading.RLock()
if hasattr(os, "register_at_fork"):  # A child must not start with the collector paused.
    os.register_at_fork(
        before=_pausing_gc.acquire,
        after_in_parent=_pausing_gc.release,
        after_in_child=_pausing_gc.release,
    )


class Site(NamedTuple):
    """A line of code, as a log record names it."""

    file: str
    line: int
    function: str


class Frame:
    """A wrapper for a frame, so that no other module touches its attributes."""

    __slots__ = ("raw",)

    def __init__(self, raw: FrameType) -> None:
        self.raw = raw

    @property
    def site(self) -> Site:
        return Site(self.raw.f_code.co_filename, self.raw.f_lineno, self.raw.f_code.co_name)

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
        """Yield this frame, its caller, and so on."""
        return (Frame(raw) for raw, _ in traceback.walk_stack(self.raw))


def caller() -> Frame:
    """Return the frame that called the function which is calling this one."""
    return Frame(sys._getframe(2))


def running(
    code: CodeType | None, within: int, *, marker: CodeType | None
) -> tuple[Frame | None, bool]:
    """Search the nearest `within` frames for a call of `code`.

    Returns its frame or None, and whether a call of `marker` was passed on the way.
    """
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
    """Return the nearest line from `frame` outwards that is in none of `packages`.

    If every line is in them, return the outermost.
    """
    while frame.package in packages and (outer := frame.caller):
        frame = outer
    return frame.site


def site_that_called(file: str, *, through: str) -> Site | None:
    """Return the line that called into `file`, directly or `through` another file."""
    sites = (frame.site for frame in caller().outwards())
    from_file = dropwhile(lambda site: site.file != file, sites)
    return next(dropwhile(lambda site: site.file in (file, through), from_file), None)


def call_path(frame: Frame, skipped_packages: Container[str]) -> CallPath:
    """Return the lines that are running, from `frame` outwards, without those of some packages."""
    path = []
    raw: FrameType | None = frame.raw
    while raw is not None:
        if raw.f_globals.get("__name__") == "asyncio.events":
            path.append(TASK_START)
        elif top_package(raw) not in skipped_packages:
            path.append((raw.f_code.co_filename, raw.f_lineno, raw.f_code.co_qualname))
        raw = raw.f_back
    return *path, TASK_START


def path_to_catcher(
    path: CallPath, error: BaseException, skipped_packages: Container[str]
) -> CallPath:
    """Cut `path`, which led to `error`, at the outermost function in the error's traceback.

    If that function is in another thread or task, return the lines of the path's own. Return an
    empty path if the traceback has only skipped packages.
    """
    entry = error.__traceback__
    while entry is not None:
        raw, entry = entry.tb_frame, entry.tb_next
        code = raw.f_code
        for depth, (file, _, function) in enumerate(path, 1):
            if function == code.co_qualname and file == code.co_filename:
                return path[:depth]
        # A generator is a @contextmanager, which catches on behalf of the next frame.
        if top_package(raw) not in skipped_packages and not code.co_flags & _GENERATOR:
            return path[: path.index(TASK_START) + 1]
    return ()


def innermost_line(error: BaseException, skipped_packages: Container[str]) -> CallPath:
    """Return the last line of the traceback that is not in a skipped package, as a path."""
    for raw, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if top_package(raw) not in skipped_packages:
            return ((raw.f_code.co_filename, line, raw.f_code.co_qualname),)
    return ()


def top_package(raw: FrameType) -> str:
    """Return the top-level package of the module that a frame runs in."""
    return str(raw.f_globals.get("__name__")).partition(".")[0]


def chained(error: BaseException | None, but_not: object = None) -> Iterator[BaseException]:
    """Yield `error` with its causes, contexts and group members, stopping at `but_not`."""
    seen = {id(but_not)}
    waiting = [error]
    while waiting:
        if (one := waiting.pop()) is not None and id(one) not in seen:
            seen.add(id(one))
            yield one
            members = one.exceptions if isinstance(one, BaseExceptionGroup) else ()
            waiting += [one.__cause__, one.__context__, *members]


def handled_within(error: BaseException) -> Iterator[BaseException]:
    """Yield what was being handled in the code that `error` has come out of, and its causes.

    That leaves out whatever a caller further up is handling.
    """
    frames = {raw for raw, _ in traceback.walk_tb(error.__traceback__)}
    for one in islice(chained(error), 1, None):
        if one.__traceback__ is not None and one.__traceback__.tb_frame in frames:
            frames.update(raw for raw, _ in traceback.walk_tb(one.__traceback__))
            yield one


def catcher_of(error: BaseException) -> Frame | None:
    """Return the frame that has caught `error`, or None if it was never raised."""
    return error.__traceback__ and Frame(error.__traceback__.tb_frame)


def catching_function(error: BaseException | None) -> tuple[str, str]:
    """Return the top-level package and the name of the function that caught `error`, if any."""
    if error is None or error.__traceback__ is None:
        return "", ""
    raw = error.__traceback__.tb_frame
    return (raw.f_globals.get("__package__") or "").partition(".")[0], raw.f_code.co_name


def variables_at_raise(error: BaseException) -> Mapping[str, Any]:
    """Return the variables of the frame that first raised `error`."""
    entry = error.__traceback__
    while entry is not None and entry.tb_next is not None:
        entry = entry.tb_next
    return entry.tb_frame.f_locals if entry else {}


def site_below_catcher(error: BaseException) -> Site:
    """Return the line from which `error` rose into the frame that has caught it."""
    raw, line = list(islice(traceback.walk_tb(error.__traceback__), 2))[-1]
    return Frame(raw).site._replace(line=line)


@contextmanager
def gc_paused() -> Iterator[None]:
    """Keep the garbage collector off while the block reads the frames of other threads.

    On Python 3.11, a collection can start in the middle of such a read and let that thread run on.
    The process may then deadlock, or crash on a frame that has ended.
    """
    with _pausing_gc:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_enabled:
                gc.enable()


def of_threads() -> dict[int, Stack]:
    """Return the current stack of every thread, by the thread's id."""
    with gc_paused():
        # Leave this frame out. It would hold itself, and so its callers' variables, in a cycle.
        frames = sys._current_frames() | {threading.get_ident(): sys._getframe(1)}
        return {ident: list(traceback.walk_stack(raw))[::-1] for ident, raw in frames.items()}


@gc_paused()
def of_coroutine(waiter: Any) -> Stack:
    """Return the stack of a waiting coroutine. `Task.get_stack()` gives only its first frame."""
    stack = []
    while waiter is not None:
        if raw := getattr(waiter, "cr_frame", None) or getattr(waiter, "ag_frame", None):
            stack.append((raw, raw.f_lineno))
            waiter = getattr(waiter, "cr_await", None) or getattr(waiter, "ag_await", None)
        else:  # `async with` and aiohttp's requests wait on a wrapper that has no attributes.
            held = gc.get_referents(waiter)
            waiter = next((x for x in held if type(x) in (CoroutineType, AsyncGeneratorType)), None)
    return stack


def clear_locals(error: BaseException, *, but_not: BaseException | None) -> None:
    """Clear the variables in the frames of `error` and its chain, stopping at `but_not`."""
    for one in chained(error, but_not):
        for frame, _ in traceback.walk_tb(one.__traceback__):
            # Only a finished frame is tracked. Clearing a suspended one would end its coroutine.
            if gc.is_tracked(frame):
                with suppress(RuntimeError):
                    frame.clear()
