"""Turn a client's object into plain JSON, strictly.

The clients' own encoders are too forgiving: one sends any unknown object as its `__dict__`.
"""

import datetime
import decimal
import enum
import math
import uuid
from collections.abc import Mapping
from typing import Any

from kconflict._checks import lineage

Json = dict[str, Any]


class ModelJson(Json):
    """The JSON of a typed model, which remembers that model."""

    __slots__ = ("origin",)
    origin: object


def fields_of(value: Any) -> Mapping[str, Any] | None:
    """A model's fields by their JSON names; None if `value` is no client's model."""
    cls = type(value)
    if names := getattr(cls, "attribute_map", None):  # kubernetes, kubernetes_asyncio
        return {name: getattr(value, attribute) for attribute, name in names.items()}
    if attributes := getattr(cls, "__struct_fields__", None):  # lightkube
        names = zip(attributes, cls.__struct_encode_fields__, strict=True)
        return {name: getattr(value, attribute) for attribute, name in names}
    package = {package for package, _ in lineage(value)}
    if ("kr8s", "APIObject") in lineage(value):
        return value.raw  # type: ignore[no-any-return]
    # The dynamic client's ResourceInstance, and the models of lightkube 0.x.
    if package & {"kubernetes", "kubernetes_asyncio", "lightkube"} and hasattr(cls, "to_dict"):
        return value.to_dict()  # type: ignore[no-any-return]
    return None


def to_json(value: Any, section: str = "", in_model: bool = False) -> Any:
    """A deep copy in JSON's types. Errors name the top-level `section`, never a key or a value."""
    cls = type(value)
    if cls is str or cls is int or cls is bool or value is None:
        return value
    if cls is dict or isinstance(value, Mapping):
        return {_key(key, section): to_json(item, section or key) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json(item, section) for item in value]
    if (fields := fields_of(value)) is None:
        return _scalar(value, section, in_model)
    if ("kr8s", "APIObject") in lineage(value):
        return to_json(fields, section)  # Not a model but a wrapper, in which a null is a null.
    encoded = ModelJson()
    encoded.origin = value
    for name, item in fields.items():
        if item is not None:
            encoded[name] = to_json(item, section or name, in_model=True)
    return encoded


def _key(key: object, section: str) -> str:
    if not isinstance(key, str):
        raise TypeError(
            f"A key in {section or 'the object'} is of type {type(key).__name__}, but JSON keys "
            "are strings. Convert it with str(). Nothing was written."
        )
    return str.__str__(key)


def _scalar(value: object, section: str, in_model: bool) -> Any:
    if isinstance(value, enum.Enum):
        return to_json(value.value, section)
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"JSON cannot hold the NaN or infinity in {section}. Nothing was written.")
    if isinstance(value, str | int | float):
        return value
    if isinstance(value, datetime.datetime) and in_model:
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
