"""Read a YAML or a JSON file as kubectl does.

kubectl's YAML library and PyYAML disagree on what an unquoted value means. To kubectl, `22:30` is
a text, `1e-4` and `0o644` are numbers, and `y` is true.
"""

import base64
import json
import math
import re
from pathlib import Path
from typing import Any

import yaml
from yaml.composer import Composer
from yaml.constructor import SafeConstructor
from yaml.cyaml import CParser
from yaml.parser import ParserError
from yaml.resolver import BaseResolver
from yaml.scanner import ScannerError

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
    is_json = file.suffix == ".json"
    try:
        if is_json:
            return [json.loads(file.read_bytes(), parse_float=_number)]
        documents = yaml.load_all(file.read_bytes(), _Loader)
        # By way of JSON, which makes a text of each key, and a copy of each alias.
        return [json.loads(json.dumps(one)) for one in documents if one is not None]
    except (ValueError, yaml.YAMLError) as error:
        mark = getattr(error, "problem_mark", None)
        line = mark.line + 1 if mark else getattr(error, "lineno", None)
        # These three describe a fault in fixed words. The others can quote a value.
        is_safe = isinstance(error, ScannerError | ParserError | json.JSONDecodeError)
        why = (getattr(error, "problem", None) or getattr(error, "msg", "")) if is_safe else ""
    where = f" See line {line}{why and ': '}{why}." if line else ""
    raise ValueError(f"{file} is not valid {'JSON' if is_json else 'YAML'}.{where}")


class _Loader(Composer, CParser, SafeConstructor, BaseResolver):  # type: ignore[misc]
    """PyYAML on libyaml's parser, of which kubectl's is a port."""

    def __init__(self, content: bytes) -> None:
        CParser.__init__(self, content)
        for base in (Composer, SafeConstructor, BaseResolver):
            base.__init__(self)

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
