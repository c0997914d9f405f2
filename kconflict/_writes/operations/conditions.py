"""Set a status condition, and learn which kinds' conditions have no observedGeneration.

That differs by kind, by the release of the server and by a CRD's schema, so only an answer tells.
"""

import datetime
import math
import time

from kconflict import _validate
from kconflict._address import Address
from kconflict._clients.registry import answer_of
from kconflict._concurrency import BoundedMap
from kconflict._json.diff import Change
from kconflict._json.encode import Json
from kconflict._transport import discovery
from kconflict._writes.call import AttemptResult, Call, Finished, ServerObject, StartOver
from kconflict._writes.editor import EditMethod, Editor
from kconflict._writes.result import Outcome

_GENERATION = "observedGeneration"
_TRUSTED_FOR = 600  # Seconds for which a dropped field is remembered. An upgrade can add it.

# When a resource last dropped the field, by server, API version and plural.
_dropped_at = BoundedMap[tuple[str, str, str], float](1000)


def set_condition(
    type_: str, status: bool | None, reason: str, message: str, generation: int | None
) -> EditMethod:
    _validate.text("The condition's type", type_)
    if status is not None and not isinstance(status, bool):
        raise TypeError(f"status must be True, False or None, not {type(status).__name__}.")
    if not isinstance(reason, str) or not isinstance(message, str):
        raise TypeError("reason and message must be strings.")
    if generation is not None:
        _validate.count("observed_generation", generation, least=0)
    word = "Unknown" if status is None else str(status)
    condition: Json = {"type": type_, "status": word, "reason": reason, "message": message}
    if generation is not None:
        condition["observedGeneration"] = generation

    async def edit(call: Call, stored: ServerObject) -> Json:
        return _with_condition(condition, stored.json, call.address)

    return _SetCondition("set_condition", edit, "status", excuse=_learn)


class _SetCondition(EditMethod):
    """Sends the condition to /status, or with the rest of the object if its CRD has no /status."""

    _switched_in = 0  # The last attempt that changed the route. Each may do so once.

    def begin(self, editor: Editor) -> None:
        if discovery.is_known_to_lack_status(editor.call.address):
            editor.subresource = ""

    async def attempt(self, editor: Editor) -> AttemptResult:
        """Write once. A CRD can gain or lose /status, so after a miss start over the other way."""
        call, is_inline = editor.call, not editor.subresource
        if self._switched_in == call.retries.attempts:
            return await editor.edit_once()
        try:
            result = await editor.edit_once()
        except Exception as error:
            answer = answer_of(error.__cause__ or error)
            may_lack_it = not is_inline and answer is not None and answer.code in (403, 404)
            if not may_lack_it or not await discovery.lacks_status(call.requester, call.address):
                raise
        else:
            is_unchanged = isinstance(result, Finished) and result.outcome is Outcome.UNCHANGED
            is_ignored = is_inline and is_unchanged and editor.had_changes
            if not is_ignored or await discovery.lacks_status(call.requester, call.address):
                return result
        editor.subresource = "status" if is_inline else ""
        # The server dropped the whole status, so nothing is known about the generation.
        _forget(call.address)
        self._switched_in = call.retries.attempts
        return StartOver()


def _with_condition(condition: Json, item: Json, address: Address) -> Json:
    """Return `item` with `condition` set, as apimachinery's SetStatusCondition would.

    Unlike that, ignore a condition whose generation is older than the stored one's.
    """
    conditions = list(_conditions_in(item))
    types = [one.get("type") for one in conditions]
    at = types.index(condition["type"]) if condition["type"] in types else len(conditions)
    old = conditions[at] if at < len(conditions) else {}
    generation, known = condition.get(_GENERATION), old.get(_GENERATION) or 0
    # Do not write for the generation alone if the server is known to drop it.
    is_kept = known or time.monotonic() - _dropped_at.get(_key(address), -math.inf) > _TRUSTED_FOR
    compared = ("status", "reason", "message", *([_GENERATION] if is_kept else []))
    # The server leaves out an empty reason or message.
    is_repeat = all((old.get(key) or "") == (condition.get(key) or "") for key in compared)
    if is_repeat or (generation is not None and generation < known):
        return item
    new = _without_generation(old) | condition
    if old.get("status") != condition["status"]:
        new["lastTransitionTime"] = f"{datetime.datetime.now(datetime.UTC):%Y-%m-%dT%H:%M:%SZ}"
    conditions[at : at + 1] = [new]
    return _with_conditions(item, conditions)


def _learn(address: Address, change: Change, written: Json) -> tuple[Change, list[str]]:
    """Record whether the server dropped a condition's observedGeneration. This is an `Excuse`.

    The first time that a custom resource drops it, it is not excused, as the user can mend the CRD.
    """
    kept = {one.get("type"): one.get(_GENERATION) for one in _conditions_in(written)}
    conditions, paths = list(_conditions_in(change.after)), []
    for at, one in enumerate(conditions):
        if one.get(_GENERATION) is not None and kept.get(one.get("type"), 0) is None:
            conditions[at] = _without_generation(one)
            paths.append(f"status.conditions[{at}].{_GENERATION}")
            if one[_GENERATION]:  # A zero proves nothing, as the server omits it anyway.
                is_news = _key(address) not in _dropped_at
                _dropped_at.put(_key(address), time.monotonic())
                if is_news and not address.is_built_in:
                    return change, []
        elif one.get(_GENERATION) and kept.get(one.get("type")):
            _forget(address)
    if not paths:
        return change, []
    return Change.between(change.before, _with_conditions(change.after, conditions)), paths


def _forget(address: Address) -> None:
    _dropped_at.pop(_key(address), None)


def _conditions_in(item: Json) -> list[Json]:
    return (item.get("status") or {}).get("conditions") or []


def _with_conditions(item: Json, conditions: list[Json]) -> Json:
    return {**item, "status": {**(item.get("status") or {}), "conditions": conditions}}


def _without_generation(condition: Json) -> Json:
    return {key: value for key, value in condition.items() if key != _GENERATION}


def _key(address: Address) -> tuple[str, str, str]:
    return address.server, address.api_version, address.plural
