"""The operations that edit an object which exists."""

import functools
from collections.abc import Callable

from kconflict import _checks
from kconflict._clients.registry import as_mapping
from kconflict._json.encode import Json
from kconflict._retry import Again
from kconflict._writes import seen
from kconflict._writes.call import Call, Ending, Operation
from kconflict._writes.mutate import Callback, mutated
from kconflict._writes.operations import combine, edits
from kconflict._writes.operations.patch import Edit, Patch, plan
from kconflict._writes.stored import Stored


def update(mutate: Callback) -> Operation:
    return Operation("update", functools.partial(attempt, mutating(mutate)), subresource=None)


def update_status(mutate: Callback) -> Operation:
    return Operation("update_status", functools.partial(attempt, mutating(mutate)), "status")


def set_finalizer(finalizer: str, *, present: bool) -> Operation:
    _checks.text("The finalizer", finalizer)
    edit = pure(functools.partial(edits.with_finalizer, finalizer, present))
    name = "add_finalizer" if present else "remove_finalizer"
    return Operation(name, functools.partial(attempt, edit), gone_is_fine=not present)


def mutating(mutate: Callback) -> Edit:
    if as_mapping(mutate) is not None:
        raise TypeError(
            f"mutate takes a function, not {type(mutate).__name__}. To write a manifest, use "
            "apply(manifest, field_manager=...)."
        )
    _checks.function("mutate", mutate)
    return functools.partial(mutated, mutate)


def pure(function: Callable[[Json], Json]) -> Edit:
    async def edit(call: Call, stored: Stored) -> Json:
        return function(stored.json)

    return edit


async def attempt(edit: Edit, call: Call) -> Ending | Again:
    while True:
        ending = None
        if call.seat and call.seat.is_open:
            ending = await combine.as_guest(call, edit, call.seat)
        elif call.turn.is_first:
            known, call.seen = call.seen, None
            if known and not combine.has_guests(call):  # A batch shares one read.
                ending = await _from_seen(edit, call, known)
            else:
                ending = await _from_a_read(edit, call, await call.read())
        if ending is not None:
            return ending
        if call.deadline.remaining <= 0:
            raise call.retries.exhausted("the time ran out before its edit could be sent")
        await call.wait_for_turn()


async def _from_seen(edit: Edit, call: Call, stored: Stored) -> Ending | Again | None:
    """Only a write is final. Any other verdict may rest on what is no longer true."""
    failure = None
    try:
        change = seen.plain(await plan(call, edit, stored))
    except Exception as error:
        change, failure = None, error
    if change and change.operations:
        return await Patch(call, stored, change, call.scope).write()
    current = await call.read()
    if failure is not None and current.version == stored.version and not seen.is_lossy(stored):
        raise failure
    return await _from_a_read(edit, call, current)


async def _from_a_read(edit: Edit, call: Call, stored: Stored) -> Ending | Again | None:
    change = await plan(call, edit, stored)
    # A terminating object goes with its last finalizer, and any edit after that one with it.
    if combine.has_guests(call) and not stored.is_terminating:
        return await combine.Batch(call, stored).run(change)
    return await Patch(call, stored, change, call.scope).write()
