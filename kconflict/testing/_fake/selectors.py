"""The label and field selectors of a list."""

import re
from collections.abc import Callable, Mapping

from kconflict._json.encode import Json
from kconflict.testing import _statuses

_TERM = re.compile(r"\s*(!?)([\w./-]+)\s*(?:(!=|==?)\s*([\w.-]*))?\s*")
_FIELDS = ("metadata.name", "metadata.namespace")


def selector(query: Mapping[str, str]) -> Callable[[Json], bool]:
    labels = _parse(query.get("labelSelector", ""))
    fields = _parse(query.get("fieldSelector", ""))
    if any(term[2] not in _FIELDS for term in fields):
        raise _statuses.not_modelled(f"field selectors other than {' and '.join(_FIELDS)}")

    def matches(item: Json) -> bool:
        metadata = item["metadata"]
        own = {field: metadata.get(field.removeprefix("metadata."), "") for field in _FIELDS}
        return _holds(labels, metadata.get("labels", {})) and _holds(fields, own)

    return matches


def _parse(text: str) -> list[re.Match[str]]:
    terms = [_TERM.fullmatch(term) for term in text.split(",") if term]
    if None in terms:
        raise _statuses.not_modelled("set-based selectors")
    return list(filter(None, terms))


def _holds(terms: list[re.Match[str]], values: Mapping[str, str]) -> bool:
    for negated, key, operator, value in (term.groups() for term in terms):
        found = values.get(key) == value if operator else key in values
        if found == bool(negated or operator == "!="):
            return False
    return True
