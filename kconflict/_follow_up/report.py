"""Say that a conflict was not retried, where its own record would have gone."""

import contextlib
import logging
from typing import Any, NamedTuple

from kconflict import _telemetry
from kconflict._follow_up.refusals import Place
from kconflict._own_log import log_at

_STDERR = logging.Logger("kconflict")  # It has no parent, so it writes to `logging.lastResort`.


class Origin(NamedTuple):
    """Where a record was logged. It holds nothing of what the record said."""

    logger: Any
    site: tuple[str, int, str]  # The file, the line and the function.
    k8s_ref: dict[str, Any] | None = None


class Report(NamedTuple):
    place: Place
    origin: Origin
    doubt: str | None  # Why there may have been a retry after all.

    def send(self) -> None:
        place, origin = self.place, self.origin
        fields: dict[str, object] = {
            "conflict_resource": place.resource,
            "conflict_name": place.name,
            "logged_at": f"{origin.site[0]}:{origin.site[1]}",
        }
        if place.namespace:
            fields["conflict_namespace"] = place.namespace
        level, message = logging.ERROR, "A conflict was never retried"
        if self.doubt:
            level, message = logging.WARNING, "A conflict was perhaps never retried"
            fields["reason"] = self.doubt
        unprinted: dict[str, object] = {"keep_level": True}
        if origin.k8s_ref:
            # kopf can post an Event only from its own tasks.
            unprinted |= {"k8s_ref": origin.k8s_ref, "k8s_skip": True}
        with contextlib.suppress(Exception):
            _telemetry.count_unretried(place.resource)
        # A processor or a filter may need context that only the original record had.
        for logger in (origin.logger, _STDERR):
            with contextlib.suppress(Exception):
                log_at(origin.site, logger, level, message, fields, unprinted=unprinted)
                break
