"""The operations that edit an object which exists."""

import functools
from collections.abc import Callable

from kconflict import _checks
from kconflict._json.encode import Json
from kconflict._retry import Again
from kconflict._writes.call import Call, Ending, Operation
from kconflict._writes.mutate import Callback, mutated
from kconflict._writes.operations import edits
from kconflict._writes.operations.patch import Edit, patch
from kconflict._writes.stored import Stored


def update(mutate: Callback) -> Operation:
    return Operation("update", functools.partial(_attempt, mutating(mutate)), subresource=None)


def update_status(mutate: Callback) -> Operation:
    return Operation("update_status", functools.partial(_attempt, mutating(mutate)), "status")


def set_finalizer(finalizer: str, *, present: bool) -> Operation:
    _checks.text("The finalizer", finalizer)
    edit = _pure(functools.partial(edits.with_finalizer, finalizer, present))
    name = "add_finalizer" if present else "remove_finalizer"
    return Operation(name, functools.partial(_attempt, edit), gone_is_fine=not present)


def mutating(mutate: Callback) -> Edit:
    _checks.function("mutate", mutate)
    return functools.partial(mutated, mutate)


def _pure(function: Callable[[Json], Json]) -> Edit:
    async def edit(call: Call, stored: Stored) -> Json:
        return function(stored.json)

    return edit


async def _attempt(edit: Edit, call: Call) -> Ending | Again:
    return await patch(call, edit, await call.read())
