"""Where a check shows its progress, and what it keeps of its runs' output."""

import sys
from typing import Protocol

_WIDEST = 300


class Console(Protocol):
    """The pytest plugin has one that works with pytest's capture."""

    def say(self, line: str) -> None: ...

    def take_output(self) -> str:
        """Return what was printed and logged since the last call. It will not be shown."""

    def attach(self, title: str, text: str) -> None:
        """Show a text with the test's report."""


class PlainConsole:
    """Without pytest nothing is captured, so all output is shown as it comes."""

    def say(self, line: str) -> None:
        print(line, file=sys.stderr)

    def take_output(self) -> str:
        return ""

    def attach(self, title: str, text: str) -> None:
        pass


def cut_short(lines: list[str], most: int) -> list[str]:
    """Return at most so many lines of a log. Repeats, frames and INFO lines go first."""
    if len(lines) > most:
        lines = list(dict.fromkeys(one for one in lines if one[:1].strip()))
    if len(lines) > most:
        lines = [one for one in lines if not one.startswith(("DEBUG ", "INFO "))] or lines
    if len(lines) > most:
        lines = [*lines[: most // 2], "...", *lines[most // 2 + 1 - most :]]
    return [line[:_WIDEST] for line in lines]
