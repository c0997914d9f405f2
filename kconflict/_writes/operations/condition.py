"""Set one condition, wherever the object keeps its status."""

import functools

from kconflict import _checks
from kconflict._clients.registry import answer_of
from kconflict._json.encode import Json
from kconflict._retry import Again
from kconflict._transport import discovery
from kconflict._writes.call import Call, Ending, Operation
from kconflict._writes.operations import update
from kconflict._writes.operations.edits import with_condition
from kconflict._writes.result import Outcome

# The groups and resources whose conditions have no observedGeneration.
_WITHOUT_GENERATION = {
    *("apps", "autoscaling", "batch", "certificates.k8s.io"),
    *("namespaces", "nodes", "persistentvolumeclaims", "replicationcontrollers"),
}


def set_condition(
    type_: str, status: bool | None, reason: str, message: str, generation: int | None
) -> Operation:
    _checks.text("The condition's type", type_)
    if status is not None and not isinstance(status, bool):
        raise TypeError(f"status must be True, False or None, not {type(status).__name__}.")
    if not isinstance(reason, str) or not isinstance(message, str):
        raise TypeError("reason and message must be strings.")
    if generation is not None:
        _checks.count("observed_generation", generation, least=0)
    word = "Unknown" if status is None else str(status)
    condition: Json = {"type": type_, "status": word, "reason": reason, "message": message}

    async def attempt(call: Call) -> Ending | Again:
        has_field = _WITHOUT_GENERATION.isdisjoint((call.address.group, call.address.resource))
        known = {"observedGeneration": generation} if has_field and generation is not None else {}
        return await _attempt(condition | known, call)

    return Operation("set_condition", attempt, "status", finds_the_status=True)


async def _attempt(condition: Json, call: Call) -> Ending | Again:
    """A CRD can gain or lose its status subresource, so a write that misses tries the other way."""
    edit, was_inline = (
        update.pure(functools.partial(with_condition, condition)),
        call.has_inline_status,
    )
    try:
        ending = await update.attempt(edit, call)
    except Exception as error:
        answer = answer_of(error.__cause__ or error)
        # RBAC answers before the server looks for the subresource.
        may_lack_it = not was_inline and answer is not None and answer.code in (403, 404)
        if not may_lack_it or not await discovery.lacks_status(call.requester, call.address):
            raise
    else:
        is_ignored = was_inline and _is_missing(condition, ending)
        if not is_ignored or await discovery.lacks_status(call.requester, call.address):
            return ending
    call.write_status_inline(not was_inline)
    return await update.attempt(edit, call)


def _is_missing(condition: Json, ending: Ending | Again) -> bool:
    if isinstance(ending, Again) or ending.stored is None or ending.outcome is Outcome.UPDATED:
        return False
    return with_condition(condition, ending.stored.json) is not ending.stored.json
