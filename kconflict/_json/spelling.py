"""Write JSON as Go does. A patch's `test` compares values as they are spelt, not as they mean."""

import json
import re
from typing import Any

_ESCAPED_BY_GO = "<>&\u2028\u2029"
# Each release of Go has its own way with some of these.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f]")


def dumps(value: Any) -> bytes:
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    for character in _ESCAPED_BY_GO:
        text = text.replace(character, f"\\u{ord(character):04x}")
    return text.encode(errors="backslashreplace")  # JSON's own escape, for a lone surrogate.


def is_comparable(value: Any) -> bool:
    """Whether the server can test for `value`. A null inside it can break the connection."""
    if isinstance(value, dict):
        return all(map(is_comparable, value.values()))
    if isinstance(value, list):
        return all(map(is_comparable, value))
    if isinstance(value, str):
        return not _CONTROL_CHARACTER.search(value)
    return isinstance(value, int)
