"""What may differ between two runs of a sound program."""

import base64
import datetime
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from kconflict._json.diff import steps
from kconflict._json.encode import Json
from kconflict.testing._rival import RivalEdit

# The default rival adds this label. It disturbs least: an annotation moves some generations.
RIVAL_LABEL = "kconflict-rival"
CRDS = "customresourcedefinitions.apiextensions.k8s.io"

_LEFT_OUT = (
    "/apiVersion",
    "/kind",
    "/metadata/creationTimestamp",
    "/metadata/deletionGracePeriodSeconds",
    "/metadata/generation",
    "/metadata/managedFields",
    "/metadata/ownerReferences/*/uid",
    "/metadata/resourceVersion",
    "/metadata/selfLink",
    "/metadata/uid",
    "/status/kopf",
    "/status/*/dummy",
)
_ALLOCATED = re.compile(r"/spec/(clusterIP|clusterIPs/\d+|healthCheckNodePort|ports/\d+/nodePort)")
# An operator can choose another prefix for these.
_KOPF_KEY = re.compile(
    r"(.+\.)?kopf\.zalando\.org/.+|(.+/)?(last-handled-configuration.*|touch-dummy|kopf-managed)"
)
_KOPF_PROGRESS = re.compile(r'\{"started": ?".*"retries": ?\d')

# These say nothing of where a part came from, even if the rival was the first to write them.
_PLAIN_WORDS = {"annotations", "data", "finalizers", "labels", "spec", "status", "true", "yes"}

_ZONE = r"(?:Z|[+-]\d\d:?\d\d)?"
_TIME = re.compile(
    # As in 2030-01-31T23:59:59.5Z, and in 20300131-2359 where a name must do without colons.
    rf"(?<!\d)20\d\d-?[01]\d-?[0-3]\d[Tt _-]?[0-2]\d(?:[:.-]?[0-5]\d){{1,2}}(?:[.,]?\d+)?{_ZONE}"
    # A time of day, in any other form of date. A MAC address has more colons.
    rf"|(?<!\d)(?<![\da-f]{{2}}:)[0-2]?\d:[0-5]\d:[0-5]\d(?![\d:])(?:[.,]\d+)?{_ZONE}"
)
# As in 31.01.2030 23:59 and 2030_01_31_23_59_59. A version can look the same, so this is taken
# for a time only if its date is about today.
_LOOSE_TIME = re.compile(
    r"(?<!\d)(\d{1,4})[-/._](\d\d?)[-/._](\d{1,4}),?[Tt _.-][0-2]?\d(?:[:._-]?[0-5]\d){1,2}(?!\d)"
)
# Seconds since 1970, or thousandths, millionths or billionths of them.
_EPOCH = re.compile(r"(?<!\d)(?<!\d\.)(\d{10})(?:\d{3}){0,3}(?:\.\d+)?(?!\d)")
_NEAR_NOW = 400 * 24 * 3600
_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def without_times(text: str) -> str:
    """Two runs can fall into one second, so they do not always show that a time varies."""

    def mask_if_near(match: re.Match[str]) -> str:
        return "<time>" if abs(int(match[1]) - time.time()) < _NEAR_NOW else match[0]

    return _LOOSE_TIME.sub(_mask_if_today, _TIME.sub("<time>", _EPOCH.sub(mask_if_near, text)))


def _mask_if_today(match: re.Match[str]) -> str:
    today = datetime.datetime.now(datetime.UTC)
    days = [today + datetime.timedelta(days=away) for away in (-1, 0, 1)]  # In any time zone.
    dates = [sorted([year, d.month, d.day]) for d in days for year in (d.year, d.year % 100)]
    return "<time>" if sorted(map(int, match.groups())) in dates else match[0]


def without_uids(text: str, uids: set[str]) -> str:
    return _UUID.sub(lambda match: "<uid>" if match[0] in uids else match[0], text)


def is_from_the_server(resource: str, pointer: str) -> bool:
    """Whether a field holds an address that the server allocates, or a copy of a version."""
    is_allocated = resource == "services" and _ALLOCATED.fullmatch(pointer)
    return bool(is_allocated or re.search("resource.?version$", pointer, re.IGNORECASE))


def comparable(resource: str, item: Json, ignore: Iterable[str]) -> Json:
    """An object without the fields that the server or kopf keeps, and without those ignored."""
    result = _without_kopfs_keys(item)
    if resource == "secrets":  # So that a time, or a copy of the rival's label, shows as one.
        result["data"] = {k: _decoded(v) for k, v in (result.get("data") or {}).items()} or None
    for pointer in (*_LEFT_OUT, *ignore, *(["/status"] if resource == CRDS else [])):
        result = _without(result, steps(pointer))
    return {key: value for key, value in result.items() if value != {}}


def _decoded(value: Any) -> Any:
    with suppress(TypeError, ValueError):  # The fake takes any value.
        return base64.b64decode(value, validate=True).decode("latin-1")
    return value


def _without_kopfs_keys(value: Any) -> Any:
    """At any depth, as an operator may copy its object's annotations."""
    if isinstance(value, list):
        return [_without_kopfs_keys(element) for element in value]
    if not isinstance(value, dict):
        return value
    kept = {
        key: _without_kopfs_keys(child)
        for key, child in value.items()
        if not _KOPF_KEY.fullmatch(key)
        and not (isinstance(child, str) and _KOPF_PROGRESS.match(child))
    }
    return _without_emptied(kept, value)


def _without(value: Any, path: tuple[str, ...]) -> Any:
    def kept(pairs: Iterable[tuple[Any, Any]]) -> Iterator[tuple[Any, Any]]:
        for key, child in pairs:
            if path[0] not in ("*", str(key)):
                yield key, child
            elif path[1:]:
                yield key, _without(child, path[1:])

    if isinstance(value, dict):
        return _without_emptied(dict(kept(value.items())), value)
    return [child for _, child in kept(enumerate(value))] if isinstance(value, list) else value


def _without_emptied(new: Json, old: Json) -> Json:
    """A map or a list that held only what is left out is itself no difference."""
    return {key: child for key, child in new.items() if child or not old[key]}


def words_of_rival(edit: RivalEdit, undisturbed: list[Json]) -> list[re.Pattern[str]]:
    """Patterns for the keys and strings that only the rival has brought in.

    A program that copies one may change its case and its punctuation, as for a variable's name.
    """

    def words(*items: Json) -> set[str]:
        return {word for item in items for word in _words_in(comparable("", item, ()))}

    known = words(edit.before, *undisturbed) | _PLAIN_WORDS
    patterns = [
        re.compile(rf"(?<![a-z0-9]){'[^a-z0-9]+'.join(pieces)}(?![a-z0-9])", re.IGNORECASE)
        for word in words(edit.after) - known
        if (pieces := re.findall("[A-Za-z0-9]+", word)) and re.search("[A-Za-z]", word)
    ]
    return [pattern for pattern in patterns if not any(map(pattern.search, known))]


def _words_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for child in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _words_in(child)
