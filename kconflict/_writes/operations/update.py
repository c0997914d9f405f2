"""The operations that edit an object which exists."""

import functools
from collections.abc import Callable, Mapping

from kconflict import _checks
from kconflict._json.encode import Json, fields_of
from kconflict._recognise.client_errors import answer_of
from kconflict._retry import Again
from kconflict._transport import discovery
from kconflict._writes import seen
from kconflict._writes.call import Call, Ending, Operation
from kconflict._writes.mutate import Callback, mutated
from kconflict._writes.operations import combine, edits
from kconflict._writes.operations.patch import Edit, Patch, plan
from kconflict._writes.stored import Stored

# The conditions of Deployments, Jobs and their like have no observedGeneration.
_WITHOUT_GENERATION = ("apps", "autoscaling", "batch")


def update(mutate: Callback) -> Operation:
    return Operation("update", functools.partial(_attempt, mutating(mutate)), subresource=None)


def update_status(mutate: Callback) -> Operation:
    return Operation("update_status", functools.partial(_attempt, mutating(mutate)), "status")


def set_finalizer(finalizer: str, *, present: bool) -> Operation:
    _checks.text("The finalizer", finalizer)
    edit = _pure(functools.partial(edits.with_finalizer, finalizer, present))
    name = "add_finalizer" if present else "remove_finalizer"
    return Operation(name, functools.partial(_attempt, edit), gone_is_fine=not present)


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
        is_stored = generation is not None and call.target.group not in _WITHOUT_GENERATION
        wanted = condition | ({"observedGeneration": generation} if is_stored else {})
        return await _wherever_the_status_is(
            _pure(functools.partial(edits.with_condition, wanted)), call
        )

    return Operation("set_condition", attempt, "status")


async def _wherever_the_status_is(edit: Edit, call: Call) -> Ending | Again:
    try:
        return await _attempt(edit, call)
    except Exception as error:
        # RBAC answers before the server looks for the subresource.
        answer = answer_of(error.__cause__ or error)
        may_lack_it = (
            call.subresource and not call.target.is_built_in and not call.target.subresource
        )
        if not (may_lack_it and answer and answer.code in (403, 404)):
            raise
        if answer.code == 403 and await discovery.has_status(call.requests, call.target):
            raise
    call.subresource = ""
    return await _attempt(edit, call)


def mutating(mutate: Callback) -> Edit:
    if isinstance(mutate, Mapping) or fields_of(mutate) is not None:
        raise TypeError(
            f"mutate takes a function, not {type(mutate).__name__}. To write a manifest, use "
            "apply(manifest, field_manager=...)."
        )
    _checks.function("mutate", mutate)
    return functools.partial(mutated, mutate)


def _pure(function: Callable[[Json], Json]) -> Edit:
    async def edit(call: Call, stored: Stored) -> Json:
        return function(stored.json)

    return edit


async def _attempt(edit: Edit, call: Call) -> Ending | Again:
    while True:
        ending = None
        if call.seat and call.seat.is_open:
            ending = await combine.as_guest(call, edit, call.seat)
        elif call.turn.is_first:
            ending = await _from_seen(edit, call) or await _from_a_read(edit, call)
        if ending is not None:
            return ending
        if call.deadline.remaining <= 0:
            raise call.retries.exhausted("the time ran out before its edit could be sent")
        await call.wait_for_turn()


async def _from_seen(edit: Edit, call: Call) -> Ending | Again | None:
    """None unless a write came of it. Any other verdict may rest on what is no longer true."""
    stored, call.seen = call.seen, None
    if stored is None or combine.has_guests(call):  # They share one read.
        return None
    try:
        change = seen.plain(await plan(call, edit, stored))
    except Exception:
        return None
    return (
        await Patch(call, stored, change, call.scope).write()
        if change and change.operations
        else None
    )


async def _from_a_read(edit: Edit, call: Call) -> Ending | Again | None:
    stored = await call.read()
    change = await plan(call, edit, stored)
    # A terminating object goes with its last finalizer, and any edit after that one with it.
    if combine.has_guests(call) and not stored.is_terminating:
        return await combine.Batch(call, stored).run(change)
    return await Patch(call, stored, change, call.scope).write()
