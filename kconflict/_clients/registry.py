"""The list of clients, and the questions that the rest of the library asks about their values."""

import dataclasses
import functools
import inspect
from collections.abc import Mapping
from typing import Any

from kconflict._clients.base import BoundClient, ClientLibrary, ErrorAnswer, cached_by_class
from kconflict._clients.kopf import KopfClient
from kconflict._clients.kr8s import Kr8s
from kconflict._clients.lightkube import Lightkube
from kconflict._clients.official import Official
from kconflict._clients.plain_http import PlainHttp
from kconflict._clients.pykube import Pykube
from kconflict._clients.seams import Method

LIBRARIES = (Official(), Lightkube(), Kr8s(), Pykube(), KopfClient(), PlainHttp())

_NO_CLIENT = ClientLibrary()
_MAX_WRAPPERS = 50
_READ_FORMS = (
    "Pass a client's own read method, uncalled, followed by its arguments:\n"
    + "".join(f"    ({call})\n" for library in LIBRARIES for call in library.read_examples)
    + "For any other call, put the read and the write in one function under "
    "@kconflict.retry_on_conflict. In tests, use a real client on kconflict.testing.FakeApiServer "
    "instead of a mock."
)


def library_of(value: object) -> ClientLibrary:
    """Return the client library that the class of `value` comes from, without importing any."""
    return _library_of_class(type(value))


@cached_by_class
def _library_of_class(cls: type) -> ClientLibrary:
    packages = {ancestor.__module__.partition(".")[0] for ancestor in cls.__mro__}
    return next((one for one in LIBRARIES if packages.intersection(one.packages)), _NO_CLIENT)


def answer_of(error: BaseException) -> ErrorAnswer | None:
    """Return the server's answer in `error`, or None if no Kubernetes client raised it."""
    return library_of(error).answer_in(error)


def fields_of(value: Any) -> Mapping[str, Any] | None:
    """Return the fields of a client's object by their JSON names, or None for any other value."""
    if (names := json_names(type(value))) is not None:
        return {name: getattr(value, attribute) for attribute, name in names.items()}
    return library_of(value).contents_of(value)


def as_mapping(value: Any) -> Mapping[str, Any] | None:
    """Return a mapping unchanged, the fields of a client's object, or None for anything else."""
    return value if isinstance(value, Mapping) else fields_of(value)


@cached_by_class
def json_names(cls: Any) -> Mapping[str, str] | None:
    """Return a typed model's JSON names by attribute, or None for any other class.

    This goes by the style of the class, as users generate their CRDs' models in the same styles.
    """
    if names := getattr(cls, "attribute_map", None):  # OpenAPI Generator
        return names  # type: ignore[no-any-return]
    if attributes := getattr(cls, "__struct_fields__", None):  # msgspec
        return dict(zip(attributes, cls.__struct_encode_fields__, strict=True))
    if dataclasses.is_dataclass(cls) and hasattr(cls, "to_dict"):
        return {f.name: f.metadata.get("json", f.name) for f in dataclasses.fields(cls)}
    return None


def is_pending(value: object) -> bool:
    """Return whether `value` still has to be awaited. A kr8s object only looks awaitable."""
    return inspect.isawaitable(value) and library_of(value).contents_of(value) is None


def refuse_pending(value: object, advice: str) -> None:
    """Raise if sync code was handed an awaitable, which nothing would ever run."""
    if is_pending(value):
        if inspect.iscoroutine(value):
            value.close()  # Spares the user a second, vaguer "never awaited" warning.
        raise TypeError(advice)


def bind_read(
    read: Method, args: tuple[Any, ...], kwargs: dict[str, Any], *, is_async: bool
) -> BoundClient:
    """Bind the client behind `read` to the object that `read(*args, **kwargs)` would give."""
    ref, other = ("AsyncObjectRef", "ObjectRef") if is_async else ("ObjectRef", "AsyncObjectRef")
    try:
        bound = _unwrap_and_bind(read, args, kwargs)
    except TypeError as error:
        raise TypeError(f"{ref} cannot use this read call. {error}\n{_READ_FORMS}") from None
    if bound.adapter.is_async != is_async:
        given = "a sync" if is_async else "an async"
        raise TypeError(f"{ref} cannot use a call of {given} client. Use {other}.\n{_READ_FORMS}")
    return bound


def _unwrap_and_bind(read: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> BoundClient:
    for _ in range(_MAX_WRAPPERS):
        if isinstance(read, functools.partial):
            read, args, kwargs = read.func, (*read.args, *args), {**read.keywords, **kwargs}
            continue
        if inspect.ismethod(read):
            owner = read.__self__  # For a class method, the class.
            cls: type = owner if isinstance(owner, type) else type(owner)
            if bound := _library_of_class(cls).bind_read(owner, read.__name__, args, kwargs):
                return bound
        if not hasattr(read, "__wrapped__"):
            break
        read = read.__wrapped__
    raise TypeError("The matching write calls cannot be worked out from it.")
