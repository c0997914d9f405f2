"""Turn a client's object into plain JSON, strictly, and JSON into bytes as Go would.

The clients' own encoders are too forgiving: one sends any unknown object as its `__dict__`. And
the spelling matters, as a patch's `test` compares values as they are spelt, not as they mean.
"""

import datetime
import decimal
import enum
import json
import math
import re
import uuid
from collections.abc import Container, Iterable, Mapping
from typing import Any

from kconflict._clients.edit_context import not_stored
from kconflict._clients.registry import json_names, library_of
from kconflict._errors import BadEdit

Json = dict[str, Any]

_SCALARS = frozenset({str, int, bool, type(None)})
_NOT_FIELDS = ("discriminator", "local_vars_configuration")
# A write takes up to three frames for each level of nesting, so this stays well inside Python's
# limit of 1,000. Near that limit, any finalizer that the garbage collector runs would fail.
_MAX_DEPTH = 200
# Characters that YAML accepts only as escapes, though Go does not escape them. The server parses an
# apply as YAML.
_NOT_IN_YAML = r"\x7f-\x9f\ufeff\ufffe\uffff"
_ESCAPED = re.compile(rf"[\u2028\u2029\ud800-\udfff{_NOT_IN_YAML}]")
# Characters that we may not spell as the server does. Releases of Go differ on control characters.
_SPELT_OTHERWISE = re.compile(rf"[\x00-\x08\x0b\x0c\x0e-\x1f{_NOT_IN_YAML}]")
_COMPACT = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"))


class ModelJson(Json):
    """The JSON of a typed model, which remembers that model as its `origin`."""

    __slots__ = ("origin",)
    origin: object


def canonical(value: Any) -> str:
    """Return a hashable form of a JSON value."""
    return json.dumps(value, sort_keys=True)


def _refuse_stray_attributes(model: object, known: Container[str]) -> None:
    """Raise if `model` has an attribute that is not a field, such as a misspelt one.

    Some models accept any attribute, and would drop it silently.
    """
    for name in getattr(model, "__dict__", ()):
        if name[0] != "_" and name not in known and name not in _NOT_FIELDS:
            cure = f'Write obj["{name}"] = ..' if isinstance(model, dict) else "Check its spelling"
            raise not_stored(type(model), name, cure)


def to_json(value: Any) -> Any:
    """Return a deep copy in JSON's types. Errors name only the top-level field."""
    return Encoder().to_json(value)


class Encoder:
    """Does the work of `to_json`, and notes each dict, list and model that it meets in `parts`.

    The `fieldsV1` in managedFields are most of a usual object, and are hardly ever edited. So one
    that equals that of an entry in `owners` is not copied: the result shares the entry's.
    """

    def __init__(self, owners: Iterable[Json] = ()) -> None:
        self.parts: list[Any] = []
        self._owned = [entry.get("fieldsV1") for entry in owners]

    def to_json(self, value: Any) -> Any:
        try:
            return self._encode(value, "", 0)
        except RecursionError:
            # Drop this error: its traceback has hundreds of frames that hold the object's contents.
            pass
        raise BadEdit(
            f"An object cannot contain itself, or be nested over {_MAX_DEPTH} levels deep. Nothing "
            "was written."
        )

    def _encode(self, value: Any, section: str, depth: int, name: str = "") -> Any:
        cls: type = type(value)
        if cls in _SCALARS:
            return value
        if (depth := depth + 1) > _MAX_DEPTH:
            raise RecursionError
        self.parts.append(value)
        if name == "fieldsV1":
            for owned in self._owned:
                if owned == value:
                    return owned
        if cls is not dict and cls is not list and (names := json_names(cls)) is not None:
            return self._model(value, names, section, depth)
        if isinstance(value, (list, tuple)):
            return [self._encode(item, section, depth) for item in value]
        if cls is dict or isinstance(value, Mapping):
            if cls is not dict and library_of(value).drops_attributes(value):
                _refuse_stray_attributes(value, ())
            return {
                key if type(key) is str else _key(key, section): (
                    item if type(item) is str else self._encode(item, section or key, depth, key)
                )
                for key, item in value.items()
            }
        if (fields := library_of(value).contents_of(value)) is not None:
            return self._encode(fields, section, depth)  # Unlike a model, a wrapper keeps a None.
        if isinstance(value, enum.Enum):
            return self._encode(value.value, section, depth)
        return _scalar(value, section)

    def _model(self, model: object, names: Mapping[str, str], section: str, depth: int) -> Json:
        if not hasattr(model, "__pydantic_validator__"):  # pydantic has refused them already.
            _refuse_stray_attributes(model, names)
        encoded = ModelJson()
        encoded.origin = model
        for attribute, name in names.items():
            if (item := getattr(model, attribute)) is None:
                continue
            if isinstance(item, datetime.datetime):
                item = _time_in_model(item, section or name)
            encoded[name] = (
                item if type(item) is str else self._encode(item, section or name, depth, name)
            )
        return encoded


def _key(key: object, section: str) -> str:
    if not isinstance(key, str):
        raise TypeError(
            f"A key in {section or 'the object'} is of type {type(key).__name__}, but JSON keys "
            "are strings. Convert it with str(). Nothing was written."
        )
    return str.__str__(key)


def _time_in_model(value: datetime.datetime, section: str) -> str:
    if value.tzinfo is None:
        raise ValueError(
            f"A time in {section} has no time zone. Use datetime.now(UTC). Nothing was written."
        )
    # The server rejects a MicroTime without a fraction, and accepts a Time with one.
    return value.isoformat(timespec="microseconds")


def _scalar(value: object, section: str) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"JSON cannot hold the NaN or infinity in {section}. Nothing was written.")
    if isinstance(value, str | int | float):
        return value
    if isinstance(value, datetime.date):
        return value.isoformat()
    if isinstance(value, decimal.Decimal | uuid.UUID):
        return str(value)
    cure = "Encode it as a base64 string" if isinstance(value, bytes) else "Convert it"
    raise TypeError(
        f"A value in {section or 'the object'} is of type {type(value).__name__}, which cannot be "
        f"serialised as JSON. {cure} first. Nothing was written."
    )


def go_json(value: Any) -> bytes:
    """Encode `value` compactly, with the characters spelt as the server spells them."""
    text = _COMPACT.encode(value)
    if text.isascii() and "\x7f" not in text:  # Far quicker than the search.
        return text.encode()
    return _ESCAPED.sub(lambda found: f"\\u{ord(found[0]):04x}", text).encode()


def go_json_for_test(value: Any) -> bytes:
    """Encode the value of a `test` operation, escaping `<`, `>` and `&` as Go does.

    Other values are sent without those escapes, which take six times the room.
    """
    return re.sub(rb"[<>&]", lambda found: b"\\u%04x" % found[0][0], go_json(value))


def go_json_patch(operations: list[Any]) -> bytes:
    return b"[%s]" % b",".join(
        go_json_for_test(op) if op["op"] == "test" else go_json(op) for op in operations
    )


def go_time(value: datetime.datetime) -> str:
    """Format a time as the server does: in UTC, and with a fraction only if it has one."""
    return value.astimezone(datetime.UTC).isoformat().replace("+00:00", "Z")


def is_comparable(value: Any) -> bool:
    """Return whether a patch's `test` operation can compare `value` reliably."""
    if isinstance(value, dict):
        return all(map(is_comparable, value.values()))
    if isinstance(value, list):
        # A null in a list makes the server drop the connection.
        return None not in value and all(map(is_comparable, value))
    if isinstance(value, str):
        return not _SPELT_OTHERWISE.search(value)
    if isinstance(value, float):  # Go writes 1e-7 for 1e-07, and 1 for 1.0.
        return "e" not in repr(value) and not value.is_integer()
    return True
