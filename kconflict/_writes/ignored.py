"""Edits that the server answers with 200 and does not apply."""

import logging
import re
from typing import Any

from kconflict._address import SUBRESOURCES, Target
from kconflict._errors import BadEdit
from kconflict._json.diff import keys_of
from kconflict._json.encode import Json
from kconflict._own_log import log
from kconflict._transport.exchange import Stored


def sections(patch: list[Json]) -> set[str]:
    """The top-level fields that a patch touches."""
    return {keys_of(operation)[0] for operation in patch}


def refuse_outside(subresource: str, patch: list[Json], target: Target) -> None:
    if others := sections(
        [op for op in patch if not re.match(SUBRESOURCES[subresource], op["path"])]
    ):
        raise BadEdit(
            f"mutate changed {', '.join(sorted(others))} of {target}, which /{subresource} "
            "ignores. Make that edit with update() on the object itself. Nothing was written."
        )


def status_needs_update_status(target: Target) -> BadEdit:
    return BadEdit(
        f"mutate changed the status of {target}, which the server ignores in this write. Make "
        "that edit with update_status(). Nothing was written."
    )


def namespace_spec(target: Target) -> BadEdit:
    return BadEdit(
        f"mutate changed the spec of {target}, which the server ignores in this write. Use the "
        "client's replace_namespace_finalize. Nothing was written."
    )


def no_status_subresource(target: Target) -> BadEdit:
    return BadEdit(
        f"{target} exists, but has no status subresource. Add `subresources: {{status: {{}}}}` "
        "to its CRD, or edit the status with update(). Nothing was written."
    )


def warn_of_dropped(patch: list[Json], before: Json, written: Stored, target: Target) -> None:
    """Warn of edits that the server's answer shows no trace of."""
    if written.warned:
        return  # The server has named the fields itself.
    dropped = sections([op for op in patch if _is_missing(op, written.json)]) - {"stringData"}
    if "status" in sections(patch) and written.json.get("status") == before.get("status"):
        dropped |= sections([op for op in patch if op.get("value", True)]) & {"status"}
    if dropped:
        warn(", ".join(sorted(dropped)), target)


def warn(fields: str, target: Target) -> None:
    log(logging.WARNING, "The server ignored an edit", target=str(target), fields=fields)


def _is_missing(operation: Json, written: Json) -> bool:
    # The server leaves out empty values, and is free to reorder lists.
    if not operation.get("value"):
        return False
    value: Any = written
    for key in keys_of(operation):
        if not isinstance(value, dict):
            return False
        if key not in value:
            return True
        value = value[key]
    return False
