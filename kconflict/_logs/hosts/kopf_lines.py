"""Read kopf's failure lines. The exception is the same whether kopf retries or gives up."""

import re
import sys

from kconflict._checks import lineage
from kconflict._logs.chains import explain
from kconflict._logs.entry import Entry, exception_in
from kconflict._recognise.kinds import ConflictInfo, all_stale
from kconflict._recognise.text import conflicts_in

# Indexers and webhooks use the same words, but kopf does not run them again.
_WILL_RETRY = re.compile(
    r"(?P<kind>Handler|Timer|Daemon|Activity) '[^']*+' failed "
    r"(?:temporarily|with an exception and will try again in [\d.]++ seconds): "
)


def is_from_kopf(entry: Entry) -> bool:
    return f"{entry.logger}.".startswith("kopf.")


def retried_failure(entry: Entry) -> BaseException | str | None:
    """The exception, else its text, that kopf says it will retry. None for any other line."""
    line = _WILL_RETRY.match(str(entry.message))
    # on.event handlers are never retried. Of all "Handler"s, they alone log with k8s_skip.
    if line is None or (line["kind"] == "Handler" and entry.fields.get("k8s_skip")):
        return None
    # A TemporaryError is logged without exc_info, while it is still being handled.
    error = exception_in(entry.fields.get("exc_info"))
    if error is None:
        error = sys.exception()
    if error is not None and _is_being_stopped(error):
        return None
    return line.string[line.end() :] if error is None else error


def _is_being_stopped(error: BaseException) -> bool:
    """kopf announces a retry even for a daemon or timer that it has just told to stop."""
    catcher = error.__traceback__.tb_frame.f_locals if error.__traceback__ else {}
    stopper = getattr(catcher.get("cause"), "stopper", None)
    return stopper is not None and bool(stopper.is_set())


def conflicts_behind(failure: BaseException | str, *, match_text: bool) -> list[ConflictInfo]:
    if isinstance(failure, BaseException):
        if conflicts := explain(failure):
            return conflicts
        # What is left to accept is TemporaryError(str(conflict)), raised without a `from`.
        earlier = (one for one in (failure.__cause__, failure.__context__) if one is not None)
        if ("kopf", "TemporaryError") not in lineage(failure) or not all(map(explain, earlier)):
            return []
    conflicts = conflicts_in(str(failure)) if match_text else []
    return conflicts if all_stale(conflicts) else []
