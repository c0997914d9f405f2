"""Write JSON as Go does. A patch's `test` compares values as they are spelt, not as they mean."""

import json
import re
from datetime import UTC, datetime
from typing import Any

# An apply is parsed as YAML, which takes these only as escapes. Go does not escape them.
_NOT_IN_YAML = r"\x7f-\x9f\ufeff\ufffe\uffff"
_ESCAPED = re.compile(rf"[\u2028\u2029\ud800-\udfff{_NOT_IN_YAML}]")
# Releases of Go also differ in how they write control characters.
_SPELT_OTHERWISE = re.compile(rf"[\x00-\x08\x0b\x0c\x0e-\x1f{_NOT_IN_YAML}]")


def dumps(value: Any) -> bytes:
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return _ESCAPED.sub(lambda found: f"\\u{ord(found[0]):04x}", text).encode()


def for_test(value: Any) -> bytes:
    """Go escapes HTML too. That is done only where it matters, as it takes six times the room."""
    return re.sub(rb"[<>&]", lambda found: b"\\u%04x" % found[0][0], dumps(value))


def patch(operations: list[Any]) -> bytes:
    return b"[%s]" % b",".join(
        for_test(op) if op["op"] == "test" else dumps(op) for op in operations
    )


def time(value: datetime) -> str:
    """Only a MicroTime has a fraction."""
    return value.astimezone(UTC).isoformat().replace("+00:00", "Z")


def is_comparable(value: Any) -> bool:
    """Whether the server can test for `value`."""
    if isinstance(value, dict):
        return all(map(is_comparable, value.values()))
    if isinstance(value, list):
        return None not in value and all(map(is_comparable, value))  # It would hang up on us.
    if isinstance(value, str):
        return not _SPELT_OTHERWISE.search(value)
    if isinstance(value, float):  # Go writes 1e-7 for 1e-07, and 1 for 1.0.
        return "e" not in repr(value) and not value.is_integer()
    return True
