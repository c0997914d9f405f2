"""Refuse, or warn of, the edits that the server answers with 200 and does not apply."""

import logging
import re
from collections.abc import Container, Iterable
from typing import Any

from kconflict._address import SUBRESOURCES, Address
from kconflict._errors import BadEdit
from kconflict._json.diff import Change, steps
from kconflict._json.encode import Json, canonical
from kconflict._json.rebase import pair_up
from kconflict._own_log import log
from kconflict._transport.requester import Exchange


def sections(patch: list[Json]) -> set[str]:
    """Return the top-level fields that a patch touches."""
    return {steps(operation["path"])[0] for operation in patch}


def refuse_outside(subresource: str, patch: list[Json], address: Address) -> None:
    outside = [op for op in patch if not re.match(SUBRESOURCES[subresource], op["path"])]
    if others := sections(outside):
        # Do not say "ignores" of metadata, as some kinds, such as Pods, do take labels that way.
        verb = "is not meant for" if "metadata" in others else "ignores"
        raise BadEdit(
            f"mutate changed {', '.join(sorted(others))} of {address}, which /{subresource} "
            f"{verb}. Make that edit with update() on the object itself. Nothing was written."
        )


def refusal(section: str, address: Address, cure: str) -> BadEdit:
    return BadEdit(
        f"mutate changed the {section} of {address}, which the server ignores in this write. "
        f"{cure}. Nothing was written."
    )


def no_status_subresource(address: Address) -> BadEdit:
    return BadEdit(
        f"{address} exists, but has no status subresource. Add `subresources: {{status: {{}}}}` "
        "to its CRD, or edit the status with update(). Nothing was written."
    )


def warn_of_dropped(
    done: Exchange,
    wanted: Json,
    address: Address,
    also: Iterable[str] = (),
    excused: Container[str] = (),
) -> None:
    """Log a warning if the server's answer lacks anything that is in `wanted`.

    `also` are further fields to report, and `excused` are unknown fields not to report.
    """
    # Prefer the fields that the server has named itself.
    if fields := [field for field in done.unknown_fields if field not in excused]:
        message = "The server dropped an unknown field"
    else:
        message = "The server ignored an edit"
        lacking = {key for key in wanted if _lacks({key: wanted[key]}, done.body)}
        fields = sorted(lacking.union(also))
    if fields:
        log(logging.WARNING, message, target=str(address), fields=", ".join(fields))


def warn_of_dropped_change(
    done: Exchange, change: Change, address: Address, excused: Container[str]
) -> None:
    wanted = change.wanted
    is_status_ignored = done.body.get("status") == change.before.get("status")
    also = ["status"] if is_status_ignored and not is_blank(wanted.get("status")) else []
    warn_of_dropped(done, wanted, address, also, excused)


def _lacks(wanted: Any, written: Any) -> bool:
    """Return whether `written` lacks a key or an element of `wanted`.

    Values are not compared, as the server rewrites some. Empty ones are skipped, as it omits those.
    """
    if isinstance(wanted, dict) and isinstance(written, dict):
        return any(
            _lacks(item, written[key]) if key in written else not is_blank(item)
            for key, item in wanted.items()
        )
    if isinstance(wanted, list) and isinstance(written, list):
        pairs = pair_up(written, wanted)  # The server may reorder a list, and add to it.
        return any(_lacks(wanted[at], written[index]) for at, index in pairs.items()) or (
            len(written) < len(wanted) and len(pairs) < len(set(map(canonical, wanted)))
        )
    return False


def is_blank(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(is_blank, value.values()))
    return not value
