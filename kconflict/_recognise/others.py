"""Shapes of text that show a second failure beside a conflict, whatever that failure is called."""

import re
from collections.abc import Container

_EXCEPTION = re.compile(
    r"""\[Errno\ -?\d
    | \b(?P<name>[A-Z]\w*+)
      (?: (?:(?<=\wError)|(?<=\wException)|(?<=\wTimeout)) [(:]
        | (?:(?<=Error)|(?<=Exception)) \(['"]
        | \(['"]\w++\ \w )  # Any class that is made from a sentence.
    """,
    re.VERBOSE,
)
_COUNT = re.compile(
    r"""(?P<pace>\b(?:attempt|try|retry|retries|to|in)\W{1,3})?
      (?<![\w./#=-])(?P<before>\d{1,9}+)
      (?: \ ?(?:/|of|of\ the|out\ of)\ ?\d | %\ of
        | \ (?!seconds|secs|ms|minutes)(?:[a-z]++\ )?[a-z]++(?:(?<=[^aisu]s)|\(s\)) )
    | (?:^|[,:;(]\ ?)(?P<alone>\d{1,9}+)\ failed
    | (?:failed|failures|errors)[=:]\ ?(?P<after>\d{1,9}+)\b
    """,
    re.VERBOSE | re.IGNORECASE,
)
_SAMPLE = re.compile(
    r"\b(?:(?:first|last|latest|recent) (?:error|exception|one)|\d++ (?:more|other)|one of"
    r"|(?:several|multiple|many|some|two|three) [a-z]++(?<=s))",
    re.IGNORECASE,
)
_LABELLED = re.compile(r"[:=][^:=]+?(?:[,|]|\. | / | and ) ?(?P<label>[\w -]+)[:=] ?\Z")
_ERROR_LABEL = re.compile(
    r"err|exc|reason|detail|cause|message|body|response|status|code|retry|requeu", re.IGNORECASE
)
_LABEL_AT_END = re.compile(r"[\w.]{1,200}: ?\Z")
_PHRASE = re.compile(r"[A-Za-z] [A-Za-z]")


def shows_another(gaps: list[str], held: int, classes: Container[str]) -> bool:
    """Whether the text around some conflicts reports more than the `held` ones that are known.

    `classes` are the names of the exceptions that those came in.
    """
    *before, last = gaps
    if any(_ends_a_list_of_results(gap[-200:]) for gap in before):
        return True
    # A class's name right before a conflict is that conflict's.
    around = [*(gap[:-200] + _LABEL_AT_END.sub("", gap[-200:]) for gap in before), last]
    return any(names_exception(gap, classes) for gap in around) or any(
        _counts_more(gap, held) for gap in gaps
    )


def names_exception(text: str, classes: Container[str]) -> bool:
    """As `repr()` or a traceback prints one."""
    return any(found["name"] not in classes for found in _EXCEPTION.finditer(text))


def is_phrase(text: str) -> bool:
    """Several words, as an error's text has and a name has not."""
    return _PHRASE.search(text) is not None


def _counts_more(text: str, held: int) -> bool:
    """As in "7 of 20 writes failed. Last error: "."""
    if held == 1 and _SAMPLE.search(text):
        return True
    matches = (match for match in _COUNT.finditer(text) if not match["pace"])
    counts = (match["before"] or match["alone"] or match["after"] for match in matches)
    return any(held < int(count) != 409 for count in counts)


def _ends_a_list_of_results(before: str) -> bool:
    """As in "db: out of memory, cluster: "."""
    found = _LABELLED.search(before)
    return found is not None and not _ERROR_LABEL.search(found["label"])
