"""Delete an object, but only in the version that was read."""

from kconflict import _validate
from kconflict._json.encode import Json
from kconflict._retry import RetryNeeded
from kconflict._transport.answers import Meaning
from kconflict._writes.call import AttemptResult, Finished, Operation
from kconflict._writes.mutate import Callback, call_back
from kconflict._writes.result import Outcome

_POLICIES = ("Background", "Foreground", "Orphan")


class Delete(Operation):
    """Deletes the object, on condition that it is still as it was read."""

    name = "delete"
    gone_is_fine = True

    def __init__(
        self, only_if: Callback | None, propagation: str | None, grace: int | None
    ) -> None:
        self._only_if = only_if
        self._options: Json = {}
        if propagation is not None:
            if propagation not in _POLICIES:
                raise ValueError(f"propagation_policy must be one of {', '.join(_POLICIES)}.")
            self._options["propagationPolicy"] = propagation
        if grace is not None:
            _validate.count("grace_period_seconds", grace, least=0)
            self._options["gracePeriodSeconds"] = grace
        if only_if is not None:
            _validate.function("only_if", only_if)

    async def attempt(self) -> AttemptResult:
        call = self.call
        stored = await call.read()
        if self._only_if is not None:
            current = call.client.decode(stored.content)
            if not await call_back(call, "only_if", self._only_if, current):
                return Finished(Outcome.UNCHANGED, stored)
        as_read = {"uid": stored.uid, "resourceVersion": stored.version}
        body = self._options | {"preconditions": as_read}
        done = await call.requester.write(call.address, "DELETE", call.address.path(), body)
        if done.meaning is Meaning.READ_AGAIN:
            return RetryNeeded(done.error())
        answer = call.object_in(done)
        # Some resources answer with a Status, others with the object even when it is gone.
        if answer.uid is None:
            return Finished(Outcome.DELETED, stored)
        return Finished(Outcome.DELETING if answer.holds else Outcome.DELETED, answer)
