"""JSON pointers (RFC 6901)."""

import functools
from typing import Any

Path = tuple[str, ...]

ABSENT: Any = type("Absent", (), {})()  # Unlike None, which is a null.


def steps(pointer: str) -> Path:
    return tuple(key.replace("~1", "/").replace("~0", "~") for key in pointer.split("/")[1:])


def child(pointer: str, key: str) -> str:
    return f"{pointer}/{key.replace('~', '~0').replace('/', '~1')}"


def pointer_to(path: Path) -> str:
    return functools.reduce(child, path, "")


def walk(document: Any, path: Path) -> tuple[Path, Any]:
    """How far `path` leads through objects, and what is there.

    It ends at a missing key, and at a list, since an index does not stay with its element.
    """
    for depth, key in enumerate(path):
        if not isinstance(document, dict):
            return path[:depth], document
        if key not in document:
            return path[: depth + 1], ABSENT
        document = document[key]
    return path, document


def value_at(document: Any, path: Path) -> Any:
    reached, value = walk(document, path)
    return value if reached == path else ABSENT


def resolve(document: Any, path: Path) -> Any:
    """The value at `path`, through lists too."""
    for key in path:
        if isinstance(document, list) and key.isdecimal() and int(key) < len(document):
            document = document[int(key)]
        else:
            document = document.get(key, ABSENT) if isinstance(document, dict) else ABSENT
    return document
