"""Find the conflicts that a text quotes, in any client's format.

The scan moves left to right and stops at the first quote that it cannot read, and no pattern
backtracks over more than a word. That keeps it linear in the text.
"""

import ast
import json
import re
from typing import NamedTuple

from kconflict._clients.base import ErrorAnswer
from kconflict._recognise.kinds import ConflictInfo, from_answer, from_message, from_status

MAX_TEXT = 65_536

ADVICE = "; please apply your changes to the latest version and try again"
_START = re.compile(
    r"(?P<official>\(?\b(?P<code>\d{3})\)?\nReason:)"
    r"""|(?P<status>(?P<bytes>b')?\{(?:\s|\\n)*+"kind":\s*+"Status")"""
    r"|Operation cannot be fulfilled on "
    r"|Apply failed with \d"
    rf"|the object has been modified{ADVICE}"
    r'|(?<![\w./-])[\w./-]++ \\*+"[^"\s]*+" already exists'
)
# A stale message ends exactly where the server ends it, so that whatever follows is seen.
_MESSAGE = re.compile(
    r'(?:Operation cannot be fulfilled on \S++ \\*+"[^"\n]*+": )?'
    rf"(?:the object has been modified(?:{ADVICE})?"
    r"|the ResourceVersion in the precondition \(\w*+\) does not match the ResourceVersion"
    r" in record \(\w*+\)\. The object might have been modified"
    r"|(?:StorageError: invalid object, Code: 4, Key: \S++ ResourceVersion: \d++,"
    r" AdditionalErrorMsg: )?Precondition failed: ResourceVersion in precondition: \w*+,"
    r" ResourceVersion in object meta: \w*+"
    r"|Apply failed with \d++ conflicts: [^']*+"
    r"|[^\n']*+)"
)
# str() of kopf's errors, and repr() of most: Name('message', {the Status}, status=409)
_REPR_OPEN = re.compile(r"\w{0,64}\('\Z")
_REPR_CLOSE = re.compile(r"'(?:, \{[^\n]*?'code': (?P<code>\d+)\})?(?:, status=409)?\)")
_OFFICIAL_HEAD = re.compile(r"(?P<phrase>.*+)(?:\nHTTP response headers: .*+)?")
_BODY_LABEL = "\nHTTP response body: "
_BYTES = re.compile(r"b'(?:[^'\\\n]|\\.)*+'")
_DYNAMIC_TAIL = re.compile(r"(?:\n++Original traceback: ?(?:\n++  .*+)*+)?")


class Quotes(NamedTuple):
    """A text, split at the conflicts that it quotes.

    `gaps[i]` is the text before `conflicts[i]`, and the last gap is what follows them all.
    """

    conflicts: list[ConflictInfo]
    gaps: list[str]


def find_quotes(text: str) -> Quotes | None:
    """Split `text` at its conflicts. Return None if it is too long or quotes another API error."""
    if len(text) > MAX_TEXT:
        return None
    found = Quotes([], [])
    position = 0
    while start := _START.search(text, position):
        gap = text[position : start.start()]
        try:
            if start["official"]:
                conflict, position = _official(text, start)
            elif start["status"]:
                conflict, position = _status(text, start.start())
                if start["bytes"] and gap.rstrip(" ")[-1:] not in ":,;[\n":
                    gap += ": "  # The literal's own quotes set it apart from what comes before.
            else:
                conflict, position, gap = _message(text, start.start(), gap)
        except (ValueError, SyntaxError):
            return None
        if conflict is None:
            return None
        found.conflicts.append(conflict)
        found.gaps.append(gap)
    found.gaps.append(text[position:])
    return found


def _match(pattern: re.Pattern[str], text: str, position: int) -> re.Match[str]:
    match = pattern.match(text, position)
    if match is None:
        raise ValueError("The quote is cut short.")
    return match


def _status(text: str, position: int, code: int | None = None) -> tuple[ConflictInfo | None, int]:
    """Read a Status, as JSON or as a bytes literal. Return its conflict and where it ends."""
    if text.startswith("b'", position):
        literal = _match(_BYTES, text, position)
        status, end = json.loads(ast.literal_eval(literal[0])), literal.end()
    else:
        status, end = json.JSONDecoder().raw_decode(text, position)
    return from_status(status, code) if isinstance(status, dict) else None, end


def _official(text: str, start: re.Match[str]) -> tuple[ConflictInfo | None, int]:
    """Read the text of the official client's exception. Return its conflict and where it ends."""
    code = int(start["code"])
    head = _match(_OFFICIAL_HEAD, text, start.end())
    if text.startswith(_BODY_LABEL, head.end()):
        # Every OpenAPI-generated client prints this way, so the body has to be a Status.
        conflict, end = _status(text, head.end() + len(_BODY_LABEL), code)
    else:
        conflict, end = from_answer(ErrorAnswer.of(code, None, head["phrase"])), head.end()
    return conflict, _match(_DYNAMIC_TAIL, text, end).end()


def _message(text: str, position: int, gap: str) -> tuple[ConflictInfo | None, int, str]:
    """Read a server's message, bare or inside a `repr`.

    Returns its conflict, where it ends, and `gap` without the opening of the `repr`.
    """
    message = _match(_MESSAGE, text, position)
    conflict = from_message(message[0])
    opening = _REPR_OPEN.search(gap, max(0, len(gap) - 66))
    if opening is None:
        return conflict, message.end(), gap
    closing = _match(_REPR_CLOSE, text, message.end())
    # The class's name stays, as context: it may say that the work was abandoned.
    gap = f"{gap[:-2]}: " if len(opening[0]) > 2 else gap[:-2]
    return conflict if closing["code"] in (None, "409") else None, closing.end(), gap
