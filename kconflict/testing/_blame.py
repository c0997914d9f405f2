"""Describe an exception of the program under test, for a message of the test tools."""

import sysconfig
import traceback
from pathlib import Path

_LIBRARIES = tuple(
    f"{folder}/"
    for folder in (*map(sysconfig.get_path, ("stdlib", "purelib")), Path(__file__).parents[1])
)


def is_users(file: str) -> bool:
    return not file.startswith(_LIBRARIES)


def describe_error(error: BaseException, package: str = "") -> str:
    """Return its class and the user's own line. Its message is left out, as it can quote an object.

    Code in `package` counts as the user's own even if it is installed among the libraries.
    """
    own = [
        f" at {frame.f_code.co_filename}:{line}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if is_users(frame.f_code.co_filename)
        or (package and frame.f_globals.get("__name__", "").partition(".")[0] == package)
    ]
    return type(error).__name__ + (own[-1] if own else "")
