"""Delete the very version that was read."""

from kconflict import _checks
from kconflict._json.encode import Json
from kconflict._retry import Again
from kconflict._transport.answers import Meaning
from kconflict._writes.call import Call, Ending, Operation
from kconflict._writes.mutate import Callback, call_back
from kconflict._writes.result import Outcome

_POLICIES = ("Background", "Foreground", "Orphan")


def delete(only_if: Callback | None, propagation: str | None, grace: int | None) -> Operation:
    options: Json = {}
    if propagation is not None:
        if propagation not in _POLICIES:
            raise ValueError(f"propagation_policy must be one of {', '.join(_POLICIES)}.")
        options["propagationPolicy"] = propagation
    if grace is not None:
        _checks.count("grace_period_seconds", grace, least=0)
        options["gracePeriodSeconds"] = grace
    if only_if is not None:
        _checks.function("only_if", only_if)

    async def attempt(call: Call) -> Ending | Again:
        stored = await call.read()
        if only_if is not None:
            current = call.client.decode(stored.content)
            if not await call_back(call, "only_if", only_if, current):
                return Ending(Outcome.UNCHANGED, stored)
        body = options | {"preconditions": {"uid": stored.uid, "resourceVersion": stored.version}}
        done = await call.requester.write(call.address, "DELETE", call.address.path(), body)
        if done.meaning is Meaning.READ_AGAIN:
            return Again(done.error())
        answer = call.stored(done)
        # Some resources answer with a Status, others with the object even when it is gone.
        if answer.uid is None:
            return Ending(Outcome.DELETED, stored)
        return Ending(Outcome.DELETING if answer.holds else Outcome.DELETED, answer)

    return Operation("delete", attempt, gone_is_fine=True)
