"""Read a YAML or a JSON file as kubectl does.

kubectl's YAML library and PyYAML disagree on what an unquoted value means. To kubectl, `22:30` is
a text, `1e-4` and `0o644` are numbers, and `y` is true.
"""

import base64
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from yaml.composer import Composer
from yaml.constructor import SafeConstructor
from yaml.parser import ParserError
from yaml.resolver import BaseResolver
from yaml.scanner import ScannerError

_NOT_BLANK = re.compile(r"\S")
_TAG = "tag:yaml.org,2002:"
_TRUE = "y|Y|yes|Yes|YES|true|True|TRUE|on|On|ON"
_UNQUOTED = {
    "null": r"~|null|Null|NULL|",
    "bool": rf"{_TRUE}|n|N|no|No|NO|false|False|FALSE|off|Off|OFF",
    "int": r"[-+]?(0[xX][0-9a-fA-F_]+|0[oO][0-7_]+|0[bB][01_]+|0[0-7_]*|[1-9][0-9_]*)",
    "float": r"[-+]?(\.[0-9][0-9_]*|[0-9][0-9_]*(\.[0-9_]*)?)([eE][-+]?[0-9]+)?",
    "merge": "<<",
}


def documents_in(file: Path) -> list[object]:
    """Return the documents of a file. An error gives a line, but never quotes it."""
    content, is_json = file.read_bytes(), file.suffix == ".json"
    try:
        text = content.decode(json.detect_encoding(content))
        try:
            if is_json or text.lstrip().startswith("{"):
                return list(_json_values(text))
        except json.JSONDecodeError:  # YAML can begin with a brace too.
            if is_json:
                raise
        # kubectl ends the last line, which a `|` block then keeps.
        documents = yaml.load_all(text.removesuffix("\n") + "\n", _Loader)
        # By way of JSON, which makes a text of each key, and a copy of each alias.
        return [json.loads(json.dumps(one)) for one in documents if one is not None]
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        mark = getattr(error, "problem_mark", None)
        line = mark.line + 1 if mark else getattr(error, "lineno", None)
        # These three describe a fault in fixed words. The others can quote a value.
        is_safe = isinstance(error, ScannerError | ParserError | json.JSONDecodeError)
        why = (getattr(error, "problem", None) or getattr(error, "msg", "")) if is_safe else ""
    where = f" See line {line}{why and ': '}{why}." if line else ""
    raise ValueError(f"{file} is not valid {'JSON' if is_json else 'YAML'}.{where}")


def _json_values(text: str) -> Iterator[object]:
    """Yield the values of a text that may hold several in a row, as the output of jq does."""
    decoder, end = json.JSONDecoder(parse_float=_number), 0
    while start := _NOT_BLANK.search(text, end):
        value, end = decoder.raw_decode(text, start.start())
        yield value


# kubectl's parser is a port of libyaml's. PyYAML's own refuses a tab between tokens, and says so.
_Parser: Any = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


class _Loader(Composer, SafeConstructor, BaseResolver):  # type: ignore[misc]
    """Builds objects from the parser's events by kubectl's rules."""

    def __init__(self, text: str) -> None:
        for base in (Composer, SafeConstructor, BaseResolver):
            base.__init__(self)
        parser = _Parser(text)
        self.check_event, self.peek_event = parser.check_event, parser.peek_event
        self.get_event, self.dispose = parser.get_event, parser.dispose

    def flatten_mapping(self, node: Any) -> None:
        """Merge each `<<` where it stands, so that it overrides the keys before it."""
        pairs: dict[object, object] = {}
        for pair in node.value:
            super().flatten_mapping(part := yaml.MappingNode(node.tag, [pair]))
            pairs |= {(key.tag, str(key.value)): (key, value) for key, value in part.value}
        node.value = list(pairs.values())

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        if not isinstance(event, yaml.AliasEvent):
            self.anchors.pop(event.anchor, None)  # An anchor's name may be used again.
        return super().compose_node(parent, index)


def _whole_number(loader: _Loader, node: Any) -> int:
    digits = node.value.replace("_", "")
    return int(digits, 8 if re.fullmatch("[-+]?0[0-7]+", digits) else 0)


def _number(text: str) -> float | str:
    """Return a number as kubectl sends it, which is without a point if it is whole."""
    number = float(text.replace("_", ""))
    if math.isinf(number):  # Such as a short commit hash with one `e` in it.
        return text
    return int(number) if number.is_integer() and abs(number) < 2**63 else number


for _name, _pattern in _UNQUOTED.items():
    _Loader.add_implicit_resolver(_TAG + _name, re.compile(rf"({_pattern})\Z"), None)
_Loader.add_constructor(_TAG + "bool", lambda _, node: bool(re.fullmatch(_TRUE, node.value)))
_Loader.add_constructor(_TAG + "int", _whole_number)
_Loader.add_constructor(_TAG + "float", lambda _, node: _number(node.value))
_Loader.add_constructor(_TAG + "binary", lambda _, node: base64.b64decode(node.value).decode())
for _name in ("timestamp", "merge"):
    _Loader.add_constructor(_TAG + _name, SafeConstructor.construct_yaml_str)
