"""Say that a conflict was not retried, where its own record would have gone."""

import contextlib
import logging
from typing import Any, NamedTuple

from kconflict import _telemetry
from kconflict._address import Address
from kconflict._own_log import log_at
from kconflict._stack import Site

_STDERR = logging.Logger("kconflict")  # It has no parent, so it writes to `logging.lastResort`.


class Origin(NamedTuple):
    """The origin is where a record was logged. It holds nothing of what the record said."""

    logger: object  # Of the stdlib, structlog or loguru.
    site: Site
    k8s_ref: dict[str, Any] | None = None  # The object that kopf was handling.


class Report(NamedTuple):
    """A report tells the user that a downgraded conflict has had no retry in time."""

    address: Address
    origin: Origin
    doubt: str | None  # Why there may have been a retry after all.

    def send(self) -> None:
        address, origin = self.address, self.origin
        fields: dict[str, object] = {
            "conflict_resource": address.resource,
            "conflict_name": address.name,
            "logged_at": f"{origin.site.file}:{origin.site.line}",
        }
        if address.namespace:
            fields["conflict_namespace"] = address.namespace
        level, message = logging.ERROR, "A conflict was never retried"
        if self.doubt:
            level, message = logging.WARNING, "A conflict was perhaps never retried"
            fields["reason"] = self.doubt
        unprinted: dict[str, object] = {"keep_level": True}
        if origin.k8s_ref:
            # kopf can post an Event only from its own tasks.
            unprinted |= {"k8s_ref": origin.k8s_ref, "k8s_skip": True}
        with contextlib.suppress(Exception):
            _telemetry.count_unretried(address.resource)
        # A processor or a filter may need context that only the original record had.
        for logger in (origin.logger, _STDERR):
            with contextlib.suppress(Exception):
                log_at(origin.site, logger, level, message, fields, unprinted=unprinted)
                break
