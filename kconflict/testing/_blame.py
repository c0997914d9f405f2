"""Describe an exception of the program under test, for a message of the test tools."""

import sysconfig
import traceback
from collections.abc import Container
from pathlib import Path
from types import FrameType

from kconflict._stack import top_package

_NOT_THE_USERS = (f"{sysconfig.get_path('stdlib')}/", f"{Path(__file__).parents[1]}/")


def is_users(file: str) -> bool:
    is_installed = "/site-packages/" in file or "/dist-packages/" in file
    return not (is_installed or file.startswith(_NOT_THE_USERS))


def is_own(frame: FrameType, packages: Container[str]) -> bool:
    """Tell whether a frame is the user's own. That of one of `packages` is, even if installed."""
    package = top_package(frame)
    return is_users(frame.f_code.co_filename) or (bool(package) and package in packages)


def describe_error(error: BaseException, package: str = "") -> str:
    """Return its class and the user's own line. Its message is left out, as it can quote an object.

    Code in `package` counts as the user's own.
    """
    own = [
        f" at {frame.f_code.co_filename}:{line}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if is_own(frame, [package])
    ]
    return type(error).__name__ + (own[-1] if own else "")
