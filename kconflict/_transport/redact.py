"""Keep objects out of errors, as the server and its webhooks quote what they refuse.

One rule serves for every message. Its words, the paths of fields and short scalars stay. An object,
a list, a diff, a text that is long or has several lines, and any value of a Secret are removed.
A short list that holds nothing of the object is a rule that is being cited, and stays.
"""

import base64
import itertools
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from kconflict._address import Address
from kconflict._clients.base import ErrorAnswer, Reply
from kconflict._json.diff import steps
from kconflict._json.encode import Json

_REMOVED = "(removed by kconflict)"
_SHORT = 80
_TEXT = r'"(?:[^"\\]|\\.)*+"?'  # A double-quoted text. If it was cut off, it runs to the end.
# A pattern that a schema or a CEL rule cites. The server does not escape the quotes in it.
_PATTERN = (
    r"(?<=\ in\ body\ should\ match\ )'[^\n]*?'(?=\]?\Z|,\ \S+:\ )|(?<=matches\()'[^\n]*?'(?=\))"
)
# The start of a quote. Single quotes mostly enclose a pattern, whose brackets open nothing.
_QUOTE = re.compile(
    rf"""(?P<text>{_TEXT})
    | (?P<pattern>{_PATTERN})
    | (?<!\w)'(?!\{{)[^'"\n]{{0,200}}+'(?![,:]\ ?')
    | (?P<diff>\n(?:@@|---)\ .*)
    | (?P<data>\{{|\bmap\[|(?<![\w\]])\[(?=\s*+(?:["'{{\[]|-?\d|map\[)))
    | (?<![\w\]])\[(?P<first_word>[^\s\[\]]++)
    """,
    re.VERBOSE | re.DOTALL,
)
_BRACKETS = re.compile(rf"{_TEXT}|(?P<opens>[{{\[])|(?P<closes>[}}\]])", re.DOTALL)
_IS_NO_SCALAR = re.compile(r"""\\[nr]|\n|[{\[]\s*\\*["']|map\[|^"\{""")
_CLOSES = re.compile(r"[}\]]")
_FLAT_LIST = re.compile(rf"[{{\[](?:(?![\"']: ?)[^{{}}\[\]\n]){{1,{_SHORT}}}[}}\]]")
# Matches the text before a printed value: a word such as "got", or the name of a Go type.
_ANNOUNCES_A_VALUE = re.compile(r"(?:value:|got) \S*\Z|\w\Z")
_LISTS_A_FIELD = re.compile(r"(?:- |  )\.|conflicts with ")
# The beginnings of the messages that the server words itself.
_SERVERS_MESSAGE = re.compile(
    r'[\w.-]* ?"[^"]*" is (?:invalid|forbidden): |\w+ in version "[^"]*" cannot be handled '
    r"|Apply failed with |failed to create typed "
)
# The server's words that introduce those of a webhook or a policy.
_DENIAL = re.compile(r'(?:admission webhook |[\w.]+ "[^"]*" is \w+: ).*? denied (?:the )?request')
_MAY_BE_A_WORD = 7  # In characters. A longer value does not occur in the server's words by chance.
# Where the server prints a value: between quotes, or after a word that announces it.
_PRINTED = re.compile(rf"(?<!\w)'[^'\s]*'|{_TEXT}|(?:[vV]alue: ?|got |number )[^\s\"']+")


def redacted(reply: Reply, status: Json, address: Address | None, documents: list[Any]) -> Reply:
    """Return `reply` without what it quotes of the object.

    `documents` are the body that was sent and the object as it was last seen.
    """
    if "Warning" in reply.headers:  # Drop these, as exceptions print their headers too.
        headers = {name: text for name, text in reply.headers.items() if name.lower() != "warning"}
        reply = reply._replace(headers=headers)
    if not isinstance(message := status.get("message"), str):
        return reply
    redact, answer = _Redactor(address, documents, message), ErrorAnswer(reply.status, status)
    # The message repeats its causes. Clean them one by one, so that an unclosed quote in one cannot
    # swallow the next.
    pieces, causes = [], []
    for cause in answer.causes:
        said = str(cause.get("message", ""))
        causes.append({**cause, "message": (kept := redact(said))})
        if said and said in message:
            before, _, message = message.partition(said)
            field = f"{cause.get('field')}: "
            field = field if before.endswith(field) else ""
            pieces += [redact(before.removesuffix(field)), field, kept]
    cleaned = {**status, "message": "".join([*pieces, redact(message)])}
    if isinstance(reason := status.get("reason"), str) and not reason.isalpha():
        cleaned["reason"] = redact(reason)  # A webhook may put its message here.
    if causes:
        cleaned["details"] = {**answer.details, "causes": causes}
    return reply if cleaned == status else reply._replace(content=json.dumps(cleaned).encode())


class _Redactor:
    """Cleans the texts of one error, by the rule at the top of this module.

    It finds most quotes by their punctuation, and the rest by looking for the object's values.
    """

    def __init__(self, address: Address | None, documents: list[Any], message: str) -> None:
        denial = _DENIAL.match(message)
        self._is_by_the_server = bool(_SERVERS_MESSAGE.match(message)) and not denial
        self._introduction = denial[0] if denial else ""
        self._names = {address.name, address.namespace, address.kind} if address else set()
        sections = [section for document in documents for section in _sections(document)]
        self._values = set(_scalars([value for _, value in sections])) - self._names
        is_secret = address is not None and address.resource == "secrets"
        secrets = set(_secret_values(sections)) if is_secret else set()
        self._secrets = sorted(secrets - self._names, key=len, reverse=True)
        # Values that could end a quote too early if printed bare, so they are removed first. Very
        # short ones are left out, as they could match the quote's own brackets.
        self._awkward = [
            text
            for text in sorted(self._values | secrets, key=len, reverse=True)
            if len(text.strip()) >= 8 and (len(text) > _SHORT or re.search(r'[\n"{}\[\]]', text))
        ]

    def __call__(self, text: str) -> str:
        for value in self._awkward:
            text = text.replace(value, _REMOVED)
        first, *later = "".join(self._outside_quotes(text)).split("\n")
        later = [_REMOVED if self._is_data(line) else line for line in later]
        text = "\n".join([first, *(line for line, _ in itertools.groupby(later))])
        return self._without_secrets(text) if self._secrets else text

    def _without_secrets(self, text: str) -> str:
        """Remove a Secret's values. A short one, such as `a`, may also be a word of the server's.

        In the server's own words, that is removed only where the server prints a value. To remove
        the others would garble the message, and give the value away to anyone who knows it.
        """

        def where_printed(printed: re.Match[str]) -> str:
            is_pattern = printed[0].startswith("'") and printed[0][1:-1] not in self._secrets
            return printed[0] if is_pattern else _without(self._secrets, printed[0])

        text = _without([one for one in self._secrets if len(one) > _MAY_BE_A_WORD], text)
        own = len(text) if self._is_by_the_server else 0
        # A policy's cause repeats the part after ": ", which is then cleaned apart from the first.
        if self._introduction:
            starts = (self._introduction, *self._introduction.partition(": ")[::2])
            own = next((len(start) for start in starts if text.startswith(start)), 0)
        return _PRINTED.sub(where_printed, text[:own]) + _without(self._secrets, text[own:])

    def _outside_quotes(self, text: str) -> Iterator[str]:
        """Yield `text` in pieces, with each quote that may show the object replaced."""
        position = 0
        while quote := _QUOTE.search(text, position):
            yield text[position : quote.start()]
            position = quote.end()
            if quote["pattern"]:
                yield quote[0] if self._is_a_pattern(quote[0]) else _REMOVED
            elif quote["data"] or quote["first_word"] in self._values:
                position = self._end_of_data(text, quote.start())
                is_rule = self._is_a_rule(text, quote.start(), position)
                yield text[quote.start() : position] if is_rule else _REMOVED
            elif quote["first_word"]:  # A list of the server's own complaints.
                position = quote.start("first_word")
                yield "["
            elif quote["diff"]:
                yield f" {_REMOVED}"
            else:
                yield quote[0] if not quote["text"] or self._is_scalar(quote[0]) else _REMOVED
        yield text[position:]

    def _is_a_pattern(self, quoted: str) -> bool:
        """Return False if a webhook may have put something of the object in a pattern's place."""
        return self._is_by_the_server or not any(
            len(value) > 3 and value in quoted for value in self._values
        )

    def _is_scalar(self, quoted: str) -> bool:
        is_short = len(quoted) <= _SHORT + 2 and quoted[1:].endswith('"')
        return quoted[1:-1] in self._names or (is_short and not _IS_NO_SCALAR.search(quoted))

    def _end_of_data(self, text: str, start: int) -> int:
        is_bare = text.startswith("map[", start) or text.endswith("&", 0, start)
        if is_bare and any(value in text for value in self._values if _CLOSES.search(value)):
            return len(text)  # A value has a closing bracket, so the quote's end is unknown.
        return _end_of_brackets(text, start)

    def _is_a_rule(self, text: str, start: int, end: int) -> bool:
        """Return whether a list is a cited rule, as in `must be in ["a", "b"]`.

        It has to be short and flat, and hold nothing of the object.
        """
        listed = text[start:end]
        is_announced = _ANNOUNCES_A_VALUE.search(text, max(start - 50, 0), start)
        if is_announced or not _FLAT_LIST.fullmatch(listed):
            return False
        words = set(re.split(r"""[\s,"']+""", listed[1:-1]))
        return not any(
            value in words or (len(value) > 3 and value in listed) for value in self._values
        )

    def _is_data(self, line: str) -> bool:
        """Return whether a later line of a message shows the object's values.

        A webhook may explain itself over several lines, but may also print the object as YAML.
        """
        ends = {end.strip(" ,'\"-+") for end in (line, *re.split(": |=", line, maxsplit=1)[1:])}
        if _LISTS_A_FIELD.match(line) or not (ends := ends - {""}):
            return False
        parts = (part.strip() for value in self._values for part in value.splitlines())
        # YAML folds a long text into several lines.
        return any(end == part or (len(end) > 20 and end in part) for part in parts for end in ends)


def _without(values: list[str], text: str) -> str:
    """Remove each of `values` where it stands as a word in `text`, bare or escaped as in JSON."""
    forms = (form for one in values for form in (json.dumps(one, ensure_ascii=False)[1:-1], one))
    if not (found := "|".join(re.escape(form) for form in forms if form in text)):
        return text
    # Match an earlier removal as a whole, so that a value such as "by" is not cut out of it.
    return re.sub(rf"{re.escape(_REMOVED)}|(?<![^\W_])(?:{found})(?![^\W_])", _REMOVED, text)


def _end_of_brackets(text: str, start: int) -> int:
    """Return the position after the bracket that closes the one at `start`, or the text's end."""
    depth = 0
    for token in _BRACKETS.finditer(text, start):
        depth += bool(token["opens"]) - bool(token["closes"])
        if token["closes"] and depth == 0:
            return token.end()
    return len(text)


def _scalars(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _scalars(member)
    elif value not in (None, ""):
        yield str(value)


def _sections(document: Any) -> list[tuple[str, Any]]:
    """Return the values in an object or a JSON patch, each with the top-level field it is in."""
    if isinstance(document, list):
        return [(steps(operation["path"])[0], operation.get("value")) for operation in document]
    return list((document or {}).items())


def _secret_values(sections: list[tuple[str, Any]]) -> Iterator[str]:
    """Yield each value of a Secret, both as it is stored and decoded from base64."""
    for text in _scalars([value for key, value in sections if key in ("data", "stringData")]):
        yield text
        with suppress(ValueError):
            yield from filter(None, [base64.b64decode(text, validate=True).decode().strip()])
