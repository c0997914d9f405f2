"""The errors that kconflict raises. No message holds an object's contents."""


class KConflictError(Exception):
    """All of kconflict's errors extend this one. None of them is retried or downgraded."""


class RetriesExhausted(KConflictError):
    """The conflicts outlasted `timeout` or `attempts`. `__cause__` is the last conflict.

    Attributes:
        attempts: How many were made. 0 if the time ran out in the object's queue.
        rivals: The field managers that an `ObjectRef` saw change the object between its reads.
    """

    def __init__(self, message: str, *, attempts: int = 0, rivals: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.attempts = attempts
        self.rivals = rivals


class ObjectReplaced(KConflictError):
    """The object was deleted and created again under the same name. Nothing was written."""


class OutcomeUnknown(KConflictError):
    """A write got no usable answer, so it may have been applied. `__cause__` says why."""


class BadEdit(KConflictError, ValueError):
    """An edit or manifest that the server would ignore or cannot take. Nothing was written."""


class Reentry(KConflictError, RuntimeError):
    """A write began inside the `mutate` of another write to the same object."""
