"""Decide whether a text reports conflicts and nothing else."""

import functools
import re

from kconflict._recognise import wording
from kconflict._recognise.kinds import ConflictInfo, all_stale
from kconflict._recognise.quotes import MAX_TEXT, Quotes, find_quotes

TRACEBACK = "Traceback (most recent call last):"

_FRAMES = re.compile(re.escape(TRACEBACK) + r"(?:\n  .*+)*+\n")
_WILL_RETRY = re.compile(r"retry|requeu|try again", re.IGNORECASE)
_LABEL = re.compile(r"[\w ]{0,30}[:=] ?\Z")
_JOINS_OR_OTHER_CODE = re.compile(r"\b(?:and|but|also|too)\b|(?<![\w./-])[45]\d\d(?![\w/-])")


def conflicts_in(text: str) -> list[ConflictInfo]:
    """Return the conflicts that make up all of `text`, or [] if it says anything else.

    The text may be one conflict or a `[list]` of them, behind any `context: ` prefixes.
    """
    if len(text) <= MAX_TEXT and (frames := _FRAMES.match(text)):
        text = text[frames.end() :]
    quotes = find_quotes(text)
    if quotes is None or not quotes.conflicts or _says_gave_up_or_failed(quotes):
        return []
    first, *between, last = quotes.gaps
    if _opens_list(first):
        context, _, member = first.rpartition("[")
        members = [member, *(gap.lstrip().removeprefix(",") for gap in between)]
        # Within a list, a comma ends a member that was no conflict.
        whole = last.strip() == "]" and all(_is_context(m) and "," not in m for m in members)
    else:
        context = first
        whole = not between and last.strip() in ("", ".")
    return quotes.conflicts if whole and _is_context(context) else []


def reports_nothing_else(text: str, *names: str | None) -> bool:
    """Return whether free text that comes with a known conflict reports nothing worse.

    `names` are the names of objects, whose words must not be read as the user's own.
    """
    quotes = find_quotes(text)
    if quotes is None or not all_stale(quotes.conflicts) or _says_gave_up_or_failed(quotes, *names):
        return False
    if not quotes.conflicts or conflicts_in(text):
        return True
    first, *later = quotes.gaps
    if _opens_list(first) or _ends_with_an_error(first):
        return False
    return not any(wording.adds_failure(gap, *names) or _begins_an_error(gap) for gap in later)


def reports_nothing_around(gaps: list[str], name: str | None, *, after_body: bool) -> bool:
    """Like `reports_nothing_else`, for the `gaps` around a conflict's code, reason or body."""
    first, *later = gaps
    if not later:
        return True
    if _ends_with_an_error(first) or (after_body and wording.adds_failure(later[-1], name)):
        return False
    # Between two parts, a comma or a new line only leads to the next one's label.
    between = [_LABEL.sub("", gap) if len(gap) < 200 else gap for gap in later[:-1]]
    after_colon = later[-1].partition(":")[2]
    goes_on = _JOINS_OR_OTHER_CODE.search(" ".join(gaps)) or wording.is_phrase(after_colon)
    if goes_on and not _WILL_RETRY.search(later[-1]):
        return False
    return not any(map(_begins_an_error, [*between, later[-1]]))


def is_plain(text: str) -> bool:
    """Return whether `text` is short, and mentions neither a conflict nor another failure.

    Most log messages are plain, so they need no further look.
    """
    return len(text) <= 200 and _is_plain(text)


@functools.lru_cache(maxsize=256)
def _is_plain(text: str) -> bool:
    return (
        "409" not in text  # In the text of a requests error, only the code shows the conflict.
        and find_quotes(text) == ([], [text])
        and not wording.says_gave_up_or_failed(text)
        and not wording.shows_another([text], 1, ())
    )


def _says_gave_up_or_failed(quotes: Quotes, *names: str | None) -> bool:
    """Return whether the text around the conflicts has words of giving up or of another failure."""
    # Each gap is checked with the name next to it: all names in all gaps would be quadratic.
    own = [conflict.name for conflict in quotes.conflicts] + [None]
    return any(
        wording.says_gave_up_or_failed(gap, name, *names)
        for gap, name in zip(quotes.gaps, own, strict=True)
    )


def _opens_list(text: str) -> bool:
    return text.rfind("[") > text.rfind("]")


def _is_context(text: str) -> bool:
    """Return whether `text` is empty or only a prefix, such as "sync failed: "."""
    text = text.strip()
    return not text or (text.endswith(":") and "\n" not in text and not _ends_with_an_error(text))


# Line breaks, semicolons and commas are how separate errors get joined into one text.


def _ends_with_an_error(before: str) -> bool:
    """Return whether the text before a conflict ends as if it listed another error."""
    _, joined, tail = before.rpartition(";")
    on_own_line = before.endswith("\n") and not before.rstrip().endswith(":")
    return (
        on_own_line
        or before.rstrip().endswith(",")
        or bool(joined and not _WILL_RETRY.search(tail))
    )


def _begins_an_error(after: str) -> bool:
    """Return whether the text after a conflict goes on as if it listed another error."""
    rest = after.lstrip("\n")  # Some clients end their text with blank lines.
    on_own_line = rest != after and not rest.startswith((" ", ")", "]", ".", "'", '"'))
    joined = on_own_line or rest.lstrip(" .").startswith((";", ",", "|", "/ "))
    return joined and any(map(str.isalpha, rest)) and not _WILL_RETRY.search(rest)
