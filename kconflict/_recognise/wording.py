"""The words and shapes of text which show that a record reports more than a conflict.

A false match leaves a record at ERROR, and a miss hides a failure, so the lists are generous.
"""

import re
from collections.abc import Container

_TRIES = r"(?:retr(?:y|ies)|attempts?|tries|requeues?|conflicts|failures|times)"
_ABANDONED = rf"""
    g[ai]v(?:e|es|en|ing)\ ?up | exhaust\w* | abandon\w* | abort\w* | bail(?:ed|ing) | quitting
    | drop(?:s|ped|ping)? | discard\w* | skip(?:ped|ping) | ignor(?:e|ed|ing) | forgetting
    | permanent(?:ly)? | fatal | terminal(?:ly)? | (?:un|ir|non\ ?)recoverable | for\ good
    | dead\ ?letter\w* | dlq | lost(?!\ (?:the\ |a\ )?race) | not\ saved | data\ loss | manual\ \w+
    | (?:not|non|never|no|no\ longer|cannot|without|\w+n['\u2019]t|wont|stop\w*|done)
      \ (?:be\ |being\ |going\ to\ |more\ |further\ )?
      (?:retr[yi]\w*|re\ ?queu\w*|try\w*|tried|tries|attempts?)
    | (?:out\ of|max|maximum|too\ many|after|all|last|final|exceeded)\ (?:\w+\ ){{0,2}}{_TRIES}
    | {_TRIES}\ (?:\w+\ )?(?:limit|budget|exceeded|reached|used\ up|spent|ran\ out)|retry\ error
    | {_TRIES}\ (?:left|remaining)\ 0 | (?:retr[yi]\w*|requeue)\ (?:false|disabled|off)
    | (?:failed|tried)\ \d+\ times | (?:0|zero)\ {_TRIES}\ (?:left|remaining)
    | (?:last|final)\ (?:try|failure) | (?:from|off|out\ of)\ the\ (?:work\ ?)?queue
    | will\ (?:stop|exceed|time\ out) | timed\ out | deadline\ exceeded | timeout\ (?:error|after)
    | stopping | exiting | terminating | shutting\ down | crash\w* | panic\w*
"""
_LAST_RESORT = r"""
    never\ retrieved | uncaught | raised\ unexpected | exception\ ignored
    | un\ ?handled(?!\ errors\ in\ a\ task\ group)  # Every TaskGroup's exception says that.
    | exception\ (?:in|calling)\ (?:callback|thread|[aw]sgi|application)
    | exception\ on\ (?:get|post|put|patch|delete|head|options)
    | internal\ server\ error | error\ (?:handling|on)\ request
"""
# The server wraps a webhook's or a validator's text, conflicts included, in words like these.
_OTHER_FAILURE = r"""
    denied | forbidden | unauthori[sz]ed | is\ invalid | invalid\ value | internal\ error
    | calling\ webhook | not\ found | unreachable | connection\ (?:refused|reset)
    | roll\ ?back\ failed | also\ failed | failed\ too
"""
_GAVE_UP_OR_FAILED = re.compile(
    rf"\b(?:{_ABANDONED}|{_LAST_RESORT}|{_OTHER_FAILURE})\b", re.VERBOSE
)
_LAST_TRY = re.compile(r"(?:attempt|try|retries)\W{1,3}(\d{1,6}) ?(?:/|of) ?\1\b", re.IGNORECASE)
_FAILURE = re.compile(
    r"\b(?:fail\w*|errors?|exception|cannot|could not|unable|also|too|and|but|full|timeout)\b"
)
_PATH = re.compile(r"(?<![\w./-])[\w.-]*+/[\w./-]*+")
_WORD = re.compile(r"[A-Z]?[a-z'\u2019]++|[A-Z]+(?![a-z])|\d++")
# Shapes that show a second failure, whatever that failure is called.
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


def _words(text: str, names: tuple[str | None, ...]) -> str:
    """Reduce `text` to lower-case words, without paths and the given object names.

    `gave_up` and `GaveUp` then read alike.
    """
    for name in names:
        # A bare one-word name stays: "dropped" could as well be the verb.
        if name:
            text = text.replace(name if "-" in name else f'"{name}"', " ")
    if "/" in text:
        text = _PATH.sub(" ", text)
    return " ".join(_WORD.findall(text)).lower()


def says_gave_up_or_failed(text: str, *names: str | None) -> bool:
    """Return whether `text` says that the work was abandoned, unhandled, or failed otherwise."""
    return bool(_GAVE_UP_OR_FAILED.search(_words(text, names)) or _LAST_TRY.search(text))


def adds_failure(text: str, *names: str | None) -> bool:
    """Return whether `text`, which follows a conflict, reads as one more failure."""
    return _FAILURE.search(_words(text, names)) is not None


def shows_another(gaps: list[str], held: int, classes: Container[str]) -> bool:
    """Return whether the `gaps` around conflicts report more failures than the `held` ones.

    `classes` are the names of the exceptions that carried those conflicts.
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
    """Return whether `text` prints an exception whose class is not among `classes`."""
    return any(found["name"] not in classes for found in _EXCEPTION.finditer(text))


def is_phrase(text: str) -> bool:
    """Return whether `text` has several words, as an error's text does and a name does not."""
    return _PHRASE.search(text) is not None


def _counts_more(text: str, held: int) -> bool:
    """Return whether `text` counts more failures than `held`, as "7 of 20 writes failed" does."""
    if held == 1 and _SAMPLE.search(text):
        return True
    matches = (match for match in _COUNT.finditer(text) if not match["pace"])
    counts = (match["before"] or match["alone"] or match["after"] for match in matches)
    return any(held < int(count) != 409 for count in counts)


def _ends_a_list_of_results(before: str) -> bool:
    """Return whether a conflict follows another result, as after "db: no memory, cluster: "."""
    found = _LABELLED.search(before)
    return found is not None and not _ERROR_LABEL.search(found["label"])
