"""Log that a conflict was not retried, to the logger that made the original record."""

import contextlib
import functools
import logging
from collections.abc import Callable
from enum import Enum
from typing import Any, NamedTuple

from kconflict import _telemetry
from kconflict._address import Address
from kconflict._own_log import log_at
from kconflict._stack import Site

_STDERR = logging.Logger("kconflict")  # With no parent, it writes to `logging.lastResort`.
# Returns one copy of equal values, as thousands of conflicts can come from the same code.
shared: Callable[[Any], Any] = functools.lru_cache(maxsize=512)(lambda value: value)


class Reason(Enum):
    """What the process was seen to do after a conflict. The value is the report's `reason`."""

    # ERROR: nothing can have made up for the conflict.
    NOTHING = (
        "the process has not written, read, listed or watched the object since; "
        "retry the write, as ObjectRef and retry_on_conflict do"
    )
    NO_RERUN = (
        "a retry was announced, but no later run has succeeded; "
        "check that the handler's filter still matches, or that the key is requeued"
    )
    STUCK = (
        "every retry has met a further conflict; "
        "read the object anew before each write, or find out what else keeps writing it"
    )
    # WARNING: something may have made up for it.
    ONLY_TEXT = (
        "only its text was seen, so a retry would not be; check that the write is made again"
    )
    UNWATCHED = (
        "it came through requests or httpx, where a retry is not seen; "
        "check that the write is made again, or put it under retry_on_conflict"
    )
    OTHER_WRITE = (
        "the object was written since, but by other code, so perhaps for another reason; "
        "retry the write where it failed, or check that it was no longer needed"
    )
    READ = (
        "the object was only read again, or written through another subresource; "
        "check that the write was no longer needed"
    )
    LISTED = (
        "the process has listed the resource since, but not written the object; "
        "check that the write was no longer needed"
    )
    WATCHED = (
        "the process had a watch on the resource open, but has not written the object; "
        "check that the write was no longer needed"
    )
    POLLS = (
        "the process polls the resource, but has not listed it since; "
        "check that its next round makes the write, and set retry_within above its interval"
    )

    @property
    def is_error(self) -> bool:
        return self in (Reason.NOTHING, Reason.NO_RERUN, Reason.STUCK)


class Origin(NamedTuple):
    """Where a record was logged, so that its report can go there. It has none of the contents."""

    logger: object  # A stdlib, structlog or loguru logger.
    site: Site
    k8s_ref: dict[str, Any] | None = None  # The object that kopf was handling.
    handler: str | None = None  # The kopf handler's id, as `site` may be inside kopf.

    def within(self, handler: str | None) -> "Origin":
        """Return this origin with `handler`, and with the parts that many have in common shared."""
        return Origin(self.logger, shared(self.site), self.k8s_ref, shared(handler))


class Report(NamedTuple):
    """The log line for a downgraded conflict that has had no retry in time."""

    address: Address
    origin: Origin
    reason: Reason

    def send(self) -> None:
        """Log and count the report. Never raises."""
        address, origin, reason = self
        known = {
            "conflict_resource": address.resource,
            "conflict_name": address.name,
            "logged_at": f"{origin.site.file}:{origin.site.line}",
            "conflict_namespace": address.namespace,
            "handler": origin.handler,
            "reason": reason.value,
        }
        fields: dict[str, object] = {name: value for name, value in known.items() if value}
        level, message = logging.ERROR, "A conflict was never retried"
        if not reason.is_error:
            level, message = logging.WARNING, "A conflict was perhaps never retried"
        unprinted: dict[str, object] = {"keep_level": True}
        if origin.k8s_ref:
            # kopf can post an Event only from its own tasks.
            unprinted |= {"k8s_ref": origin.k8s_ref, "k8s_skip": True}
        with contextlib.suppress(Exception):
            _telemetry.count_unretried(address.resource, logging.getLevelName(level).lower())
        # Fall back to stderr: a processor or a filter may raise without the original's context.
        for logger in (origin.logger, _STDERR):
            with contextlib.suppress(Exception):
                log_at(origin.site, logger, level, message, fields, unprinted=unprinted)
                break
