"""Find where a text repeats an exception: in full, as a traceback, or as an excerpt.

An excerpt is just the code or the reason, as in "Update failed: 409".
"""

import re

from kconflict._clients.base import ErrorAnswer
from kconflict._clients.registry import answer_of
from kconflict._recognise.chains import FoundConflict
from kconflict._recognise.quotes import MAX_TEXT, find_quotes
from kconflict._recognise.text import TRACEBACK

_LONG = 40  # Characters. A text of this length does not turn up in another by chance.
EXCERPT = re.compile(r"(?<![\w./-])(?:409|Conflict)(?![\w/-]|\.\w)")
_ONLY_EXCERPTS = re.compile(r"(?:\W*+(?:409|conflict|http|status|code|reason))++\W*+", re.I)


def quotes(text: str, error: BaseException) -> bool:
    """Return whether `text` contains the `str`, the `repr` or the traceback of `error`."""
    if not text or len(text) > MAX_TEXT:
        return False
    if TRACEBACK in text:
        return before_traceback(text, error) != text
    own = str(error).strip()
    # A few words can turn up in an unrelated message by chance, unless they are all of its end.
    exact = own and (own in text if len(own) > _LONG else f": {text.strip()}".endswith(f": {own}"))
    return bool(exact) or (type(error).__name__ + "(" in text and repr(error) in text)


def mentions(text: str, error: BaseException) -> bool:
    """Return whether `text` contains the error's text. Unlike `quotes`, a short one counts."""
    own = str(error)
    return len(own) > 3 and own in text


def before_traceback(text: str, error: BaseException) -> str:
    """Return `text` without a printed traceback of `error`, whose source could hold any word."""
    head, _, printed = text.partition(TRACEBACK)
    if not printed:
        return text
    own = str(error).strip()
    last = f"{type(error).__name__}: {own}" if own else type(error).__name__
    if isinstance(error, BaseExceptionGroup):
        is_own = last in printed and printed.rstrip().endswith("---")
    else:
        is_own = printed.rstrip().endswith(last)
    return head if is_own else text


def shortened(text: str, found: list[FoundConflict]) -> str:
    """Return `text` with the first conflict's body replaced by "409".

    A body has words such as "Failure" in it, which the rules would take for the user's own. The
    exception's whole text is left in, if `find_quotes` can read it.
    """
    conflict, error, _ = found[0]
    if error is None or len(text) > MAX_TEXT or (answer := answer_of(error)) is None:
        return text
    whole = str(error).strip()
    # The text of a requests or httpx error has only the code and a URL, so it is no quote.
    if len(whole) > _LONG and whole in text and find_quotes(whole) == ([], [whole]):
        text = text.replace(whole, "409")
    for form in (*_printed_bodies(error, answer), conflict.message.strip()):
        if len(form) > _LONG and not (form in whole and whole in text):
            text = text.replace(form, "409")
    if whole not in text:  # "409\nReason:" would read as the start of the official client's text.
        text = text.replace("409\nReason:", "409, Reason:")
    return text


def _printed_bodies(error: BaseException, answer: ErrorAnswer) -> list[str]:
    """Return the ways in which log calls print a body. A form comes before any that it contains."""
    body = getattr(error, "body", "")
    decoded = body.decode(errors="replace") if isinstance(body, bytes) else body
    return [
        str(answer.status),  # f"{json.loads(e.body)}"
        str(getattr(error, "status", "")),  # f"{e.status}", which is a model in lightkube
        repr(body),  # f"{e.body!r}", or f"{e.body}" if that is bytes
        repr(decoded),  # f"{e.body.decode()!r}"
        str(decoded).strip(),  # f"{e.body}"
    ]


def is_only_excerpt(text: str) -> bool:
    """Return whether `text` is nothing but a conflict's code or reason, such as "HTTP 409"."""
    return _ONLY_EXCERPTS.fullmatch(text) is not None
