"""Turn a client's object into plain JSON, strictly.

The clients' own encoders are too forgiving: one sends any unknown object as its `__dict__`.
"""

import dataclasses
import datetime
import decimal
import enum
import functools
import json
import math
import re
import uuid
from collections.abc import Container, Mapping
from typing import Any

from kconflict._checks import lineage
from kconflict._errors import BadEdit

Json = dict[str, Any]

_DYNAMIC_OBJECTS = {
    (package, name)
    for package in ("kubernetes", "kubernetes_asyncio")
    for name in ("ResourceInstance", "ResourceField")
}
_SCALARS = frozenset({str, int, bool, type(None)})
_NOT_FIELDS = ("discriminator", "local_vars_configuration")
# Python's own limit usually comes first. But 3.13.0 stops checking it once a function is hot,
# and recurses until the memory is gone.
_MAX_DEPTH = 1000


class ModelJson(Json):
    """The JSON of a typed model, which remembers that model."""

    __slots__ = ("origin",)
    origin: object


def fields_of(value: Any) -> Mapping[str, Any] | None:
    """A model's fields by their JSON names; None if `value` is no client's model."""
    cls: type = type(value)
    if (names := _json_names(cls)) is not None:
        return {name: getattr(value, attribute) for attribute, name in names.items()}
    classes = lineage(value)
    if ("kr8s", "APIObject") in classes:
        return value.raw  # type: ignore[no-any-return]
    if ("pykube", "APIObject") in classes:
        return value.obj  # type: ignore[no-any-return]
    if not _DYNAMIC_OBJECTS.isdisjoint(classes):
        return value.to_dict()  # type: ignore[no-any-return]
    return None


def as_mapping(value: Any) -> Mapping[str, Any] | None:
    """A mapping as it is, or the fields of a client's object. None for anything else."""
    return value if isinstance(value, Mapping) else fields_of(value)


def canonical(value: Any) -> str:
    """A hashable form of a JSON value."""
    return json.dumps(value, sort_keys=True)


def complaint(error: Exception) -> str:
    """What a client's validation found, without the values that its own text quotes."""
    if not hasattr(error, "errors"):
        named = re.search(r"`(\w+)`", str(error))
        return f"{named[1] if named else 'a field'} is missing or has the wrong type."
    problems = error.errors(include_input=False)  # pydantic
    return " ".join(f"{next(iter(p['loc']), 'input')}: {p['msg']}." for p in problems[:3])


@functools.lru_cache(maxsize=1024)
def _json_names(cls: Any) -> Mapping[str, str] | None:
    """A model class's JSON names by attribute."""
    if names := getattr(cls, "attribute_map", None):  # kubernetes, kubernetes_asyncio
        return names  # type: ignore[no-any-return]
    if attributes := getattr(cls, "__struct_fields__", None):  # lightkube
        return dict(zip(attributes, cls.__struct_encode_fields__, strict=True))
    if dataclasses.is_dataclass(cls) and hasattr(cls, "to_dict"):  # lightkube 0.x
        return {f.name: f.metadata.get("json", f.name) for f in dataclasses.fields(cls)}
    return None


def _refuse_stray_attributes(model: object, known: Container[str]) -> None:
    """Some models take any attribute, such as a misspelt field, and would drop it unseen."""
    cls: type = type(model)
    if hasattr(cls, "__pydantic_validator__"):
        return  # pydantic has refused it already.
    for name in getattr(model, "__dict__", ()):
        if name[0] != "_" and name not in known and name not in _NOT_FIELDS:
            cure = f'Write obj["{name}"] = ...' if isinstance(model, dict) else "Check its spelling"
            raise TypeError(
                f"{cls.__name__} does not store the attribute {name}, so that edit would "
                f"be lost. {cure}. Nothing was written."
            )


def to_json(value: Any) -> Any:
    """A deep copy in JSON's types. Errors name the top-level section, never a key or a value."""
    try:
        return _encode(value, "", 0)
    except RecursionError:
        pass  # Its traceback is a thousand frames of the object's contents.
    raise BadEdit(
        "An object cannot contain itself, or be nested hundreds of levels deep. Nothing was "
        "written."
    )


def _encode(value: Any, section: str, depth: int, in_model: bool = False) -> Any:
    cls: type = type(value)
    if cls in _SCALARS:
        return value
    if (depth := depth + 1) > _MAX_DEPTH:
        raise RecursionError
    if cls is list or cls is tuple:
        return [_encode(item, section, depth) for item in value]
    if cls is not dict and (names := _json_names(cls)) is not None:
        return _model(value, names, section, depth)
    if cls is dict or isinstance(value, Mapping):
        if cls is not dict and ("lightkube", "Generic") in lineage(value):
            _refuse_stray_attributes(value, ())
        return {
            key if type(key) is str else _key(key, section): (
                item if type(item) is str else _encode(item, section or key, depth)
            )
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return _encode(list(value), section, depth)
    if (fields := fields_of(value)) is not None:
        return _encode(fields, section, depth)  # A wrapper, in which a null is a null.
    if isinstance(value, enum.Enum):
        return _encode(value.value, section, depth)
    return _scalar(value, section, in_model)


def _model(model: object, names: Mapping[str, str], section: str, depth: int) -> ModelJson:
    _refuse_stray_attributes(model, names)
    encoded = ModelJson()
    encoded.origin = model
    for attribute, name in names.items():
        if (item := getattr(model, attribute)) is not None:
            encoded[name] = (
                item if type(item) is str else _encode(item, section or name, depth, True)
            )
    return encoded


def _key(key: object, section: str) -> str:
    if not isinstance(key, str):
        raise TypeError(
            f"A key in {section or 'the object'} is of type {type(key).__name__}, but JSON keys "
            "are strings. Convert it with str(). Nothing was written."
        )
    return str.__str__(key)


def _scalar(value: object, section: str, in_model: bool) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"JSON cannot hold the NaN or infinity in {section}. Nothing was written.")
    if isinstance(value, str | int | float):
        return value
    if isinstance(value, datetime.datetime) and in_model:
        if value.tzinfo is None:
            raise ValueError(
                f"A time in {section} has no time zone. Use datetime.now(UTC). Nothing was written."
            )
        # The server rejects a MicroTime without a fraction, and accepts a Time with one.
        return value.isoformat(timespec="microseconds")
    if isinstance(value, datetime.date):
        return value.isoformat()
    if isinstance(value, decimal.Decimal | uuid.UUID):
        return str(value)
    cure = "Encode it as a base64 string" if isinstance(value, bytes) else "Convert it"
    raise TypeError(
        f"A value in {section or 'the object'} is of type {type(value).__name__}, which cannot be "
        f"serialised as JSON. {cure} first. Nothing was written."
    )
