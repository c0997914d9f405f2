"""Collect the exceptions and texts that a record holds, however deep in its fields."""

import dataclasses
import functools
import re
from collections.abc import Collection, Iterable, Mapping
from types import ModuleType
from typing import Any

from kconflict._clients.registry import library_of
from kconflict._logs.entry import LogEntry, exception_in
from kconflict._recognise.chains import class_names
from kconflict._recognise.kinds import ConflictInfo, ConflictKind, from_status
from kconflict._recognise.wording import is_phrase

_ERROR_FIELDS = frozenset({"error", "err", "exception", "exc", "errors", "exceptions"})
_ERROR_KEY = re.compile(
    r"(?:^|[_.]|(?-i:(?=[EF])))(?:error|err|exception|exc|failure)s?"
    r"(?:[_.]?(?:message|msg|text|details?))?$",
    re.IGNORECASE,
)
_HOLDS_THE_ERROR = frozenset({"e", "ex", "cause", "conflict", "reason", "message", "msg"})
_NAMES_THE_OBJECT = frozenset({"name", "namespace", "key", "kind", "id", "uid", "resource"})
# What structlog puts into every event, or makes from the stack.
_NOT_THE_USERS = frozenset(
    {"event", "level", "timestamp", "stack", "_record", "_logger", "_name", "_from_structlog"}
)
_MAX_VALUES, _MAX_DEPTH = 10_000, 20
# How many plain objects in a row are opened. Without a limit, one would lead to the whole heap.
_MAX_OBJECTS = 2


class KeepLevel(Exception):
    """Raised to stop examining a record that is too large, too deep, or shows another failure."""


class Evidence:
    """Everything that a record holds, sorted by how likely it is to report a failure.

    The rules in `harmless` read it. The constructor raises `KeepLevel` if they need not be asked.
    """

    def __init__(self, entry: LogEntry) -> None:
        self.logger = entry.logger
        self.errors: list[BaseException] = []
        self.error_texts: list[str] = []  # The texts in fields such as `error=`.
        self.statuses: list[ConflictInfo] = []  # The stale Statuses in such fields.
        self.possible_errors: list[str] = []  # Other texts that stand where an error could.
        self.other_fields: list[tuple[str, object]] = []  # Every other text, number and flag.
        # Set by `harmless` if the record has only the code, reason or body of the active conflict.
        self.has_only_excerpts = False
        self._holders: set[str] = set()  # The keys that an exception was found under.
        self._budget = _MAX_VALUES  # How many more values may be looked at.
        if isinstance(entry.message, str):
            self.message = entry.message
        else:
            self._visit("event", entry.message, 0, _MAX_OBJECTS)
            self.message = "" if isinstance(entry.message, BaseException) else str(entry.message)
        self._visit_fields(entry.fields)
        if len(self.errors) > 1:  # The rules compare each text with each exception.
            texts = len(self.error_texts) + len(self.possible_errors) + len(self.other_fields)
            self._spend(len(self.errors) * texts // 10)

    @functools.cached_property
    def classes(self) -> set[str]:
        """The class names of the record's exceptions, which its texts may print."""
        return class_names(self.errors)

    def _visit_fields(self, fields: Mapping[str, Any]) -> None:
        for key, value in fields.items():
            if key == "exc_info":
                if (error := exception_in(value)) is not None:
                    self.errors.append(error)
            # kopf attaches its own `settings` to every record about an object.
            elif key in _NOT_THE_USERS or (key == "settings" and "k8s_ref" in fields):
                continue
            elif key in _ERROR_FIELDS:
                self._visit_error_field(key, value)
            elif key in ("args", "positional_args") and isinstance(value, tuple):
                self._visit_arguments(value)
            else:
                self._visit(str(key), value, 0, _MAX_OBJECTS)
        if self._holders:
            self._count_neighbours_as_errors(fields)

    def _visit_error_field(self, key: str, value: Any) -> None:
        """Sort the value of a field such as `error=`, where all but a conflict is a failure."""
        if isinstance(value, dict) and all(isinstance(v, BaseException) for v in value.values()):
            value = list(value.values())
        members = value if isinstance(value, (list, tuple, set, frozenset)) else (value,)
        self._spend(len(members))
        for member in members:
            if isinstance(member, BaseException):
                self.errors.append(member)
            # A flag, a status code, or the None that gather() leaves for a success.
            elif member in (None, "", True, False, 409):
                self.other_fields.append((key, member))
            elif isinstance(member, str | bytes):
                self._spend(len(member) // 100)
                self.error_texts.append(member if isinstance(member, str) else str(member))
            else:
                self.statuses.append(_stale_status(member))

    def _visit_arguments(self, arguments: tuple[object, ...]) -> None:
        """Sort the `%` arguments. An argument of several words could be the text of an error."""
        for position, value in enumerate(arguments):
            if not isinstance(value, str):
                self._visit(f"%{position}", value, 0, _MAX_OBJECTS)
            # An argument before a colon only says what was being done.
            elif is_phrase(value) and value != self.message and f"{value}:" not in self.message:
                self._spend(1 + len(self.message) // 1000)
                self.possible_errors.append(value)

    def _visit(self, key: str, value: object, depth: int, objects: int) -> None:
        """Sort any value, and whatever it contains.

        `objects` is how many more plain objects may be opened on this path.
        """
        if isinstance(value, bytes | bytearray) and is_error_key(key):  # Such as a stderr.
            value = value.decode(errors="replace")
        if isinstance(value, str):
            if len(value) > 100:
                self._spend(len(value) // 100)
            self.other_fields.append((key, value))
            if value and is_error_key(key):
                self.possible_errors.append(value)
        elif isinstance(value, (int, float)):
            self.other_fields.append((key, value))
        elif isinstance(value, BaseException):
            self.errors.append(value)
            self._holders.add(key)
        elif depth > _MAX_DEPTH:
            raise KeepLevel
        elif isinstance(value, Mapping):
            self._spend(len(value))
            self.errors += [name for name in value if isinstance(name, BaseException)]
            self._visit_named(key, value.items(), depth + 1, objects)
        elif isinstance(value, tuple) and hasattr(value, "_fields"):
            self._spend(len(value))
            self._visit_named(key, zip(value._fields, value, strict=True), depth + 1, objects)
        elif isinstance(value, Collection) and not isinstance(value, bytes | bytearray):
            self._spend(len(value))
            self.other_fields.append((key, len(value)))  # `failed=[...]` counts as `failed=7` does.
            for member in value:
                self._visit(key, member, depth + 1, objects)
        elif value is not None and (objects or dataclasses.is_dataclass(value)):
            attributes = _attributes(value)
            self._spend(len(attributes))
            objects -= not dataclasses.is_dataclass(value)
            self._visit_named(key, attributes.items(), depth + 1, objects)

    def _visit_named(
        self, key: str, members: Iterable[tuple[object, object]], depth: int, objects: int
    ) -> None:
        """Visit the members of a mapping, a named tuple or an object.

        Normally each member goes by its own name. In a collection of results, such as `{"db": "disk
        full", "cluster": conflict}`, a name says only whose result it is. There the members go by
        the collection's key, so that a text beside a conflict counts as a failure.
        """
        named = [(name[-60:] if isinstance(name, str) else "", member) for name, member in members]
        are_results = is_error_key(key) or any(
            _is_a_failure(member) and not _is_label(name) for name, member in named
        )
        raised = any(isinstance(member, BaseException) for _, member in named)
        if not raised and any(_has_failed(name, member) for name, member in named):
            raise KeepLevel
        for name, member in named:
            keeps_name = not are_results or name in _NAMES_THE_OBJECT
            self._visit(name if keeps_name else key, member, depth, objects)
            if not keeps_name and _is_a_failure(member):
                self._holders.update((name, key))

    def _count_neighbours_as_errors(self, fields: Mapping[str, Any]) -> None:
        """Treat a text as a possible error if it stands where another value is an exception.

        In `results=[conflict, "disk full"]`, the text shares the exception's key. In
        `cluster=conflict, db="disk full"`, the exception's key does not label it as the error, so
        any other field of several words could be a result too.
        """
        texts = [(key, text) for key, text in self.other_fields if text and isinstance(text, str)]
        self.possible_errors += [text for key, text in texts if key in self._holders]
        unlabelled = (fields.get(key) for key in self._holders if not _is_label(key))
        if any(isinstance(value, BaseException) for value in unlabelled):
            own = (text for key, text in texts if key in fields and key != "message")
            self.possible_errors += filter(is_phrase, own)

    def _spend(self, values: int) -> None:
        """Count values against the budget, which bounds the time that one record can take."""
        self._budget -= values
        if self._budget < 0:
            raise KeepLevel


def _stale_status(value: Any) -> ConflictInfo:
    """Return the stale conflict in a Status. Raise `KeepLevel` for any other value."""
    status = library_of(value).as_status(value)
    conflict = from_status(status) if isinstance(status, Mapping) else None
    if conflict is None or conflict.kind is not ConflictKind.STALE:
        raise KeepLevel
    return conflict


def _is_a_failure(value: object) -> bool:
    """Return whether `value` is an exception, or the text of a conflict."""
    is_text = isinstance(value, str) and "the object has been modified" in value
    return is_text or isinstance(value, BaseException)


def _has_failed(name: str, value: object) -> bool:
    """Return whether a member marks its parent as failed, as `ok=False` does."""
    if name in ("ok", "success", "succeeded"):
        return value is False
    if is_error_key(name) and isinstance(value, Mapping):  # Such as {"code": 28}, with no text.
        return bool(value) and not any(map(_is_a_failure, value.values()))
    is_outcome = name in ("status", "state", "outcome", "result") and isinstance(value, str)
    return is_outcome and str(value).lower() in ("failed", "error")


@functools.lru_cache(maxsize=1024)
def is_error_key(key: str) -> bool:
    """Return whether a key such as `rollback_error` or `errorMessage` names an error."""
    return _ERROR_KEY.search(key) is not None


def _is_label(key: str) -> bool:
    """Return whether `key` says that its value is the error, so its neighbours are only context."""
    return key in _HOLDS_THE_ERROR or is_error_key(key)


def _attributes(value: object) -> dict[str, object]:
    """Return an object's stored attributes, without running any property."""
    if isinstance(value, type | ModuleType):
        return {}
    slots = (name for cls in type(value).__mro__ for name in vars(cls).get("__slots__", ()))
    stored = {name: getattr(value, name, None) for name in slots if not name.startswith("__")}
    return stored | dict(getattr(value, "__dict__", ()))
