"""Read kopf's failure lines. The exception is the same whether kopf retries or gives up."""

import logging
import os
import re
import sys
from types import FrameType
from typing import NamedTuple

from kconflict._clients.base import lineage
from kconflict._follow_up.table import Retry
from kconflict._follow_up.watch import handler_run
from kconflict._logs.chains import Found, exceptions_among, explain
from kconflict._logs.entry import Entry, exception_in
from kconflict._recognise.kinds import all_stale
from kconflict._recognise.text import conflicts_in
from kconflict._streaks import Escalation, Tally

_ABOUT_A_HANDLER = re.compile(r"(?:Handler|Timer|Daemon|Activity|Indexer|Webhook) ['\"]")
# Indexers and webhooks use the same words, but kopf does not run them again.
_WILL_RETRY = re.compile(
    r"(?P<handler>(?P<kind>Handler|Timer|Daemon|Activity) '[^']*+') failed "
    r"(?:temporarily|with an exception and will try again in (?P<delay>[\d.]++) seconds): "
)


class Counted(Exception):
    """A requeue, whose raiser keeps a streak of its own. Its cause is the conflict."""

    streak: tuple[Tally, Escalation | None]


class Line(NamedTuple):
    found: list[Found]
    retry: Retry
    streak: tuple[Tally | None, Escalation | None] = (None, None)


def is_from_kopf(entry: Entry) -> bool:
    """A handler's `logger` is one of kopf's too, but what the user says through it is not."""
    if not entry.logger.startswith("kopf") or not f"{entry.logger}.".startswith("kopf."):
        return False
    if not entry.file or _ABOUT_A_HANDLER.match(str(entry.message)):
        return True
    return _is_kopfs(entry.file) and users_site(entry.file) is None


def users_site(file: str) -> tuple[str, int, str] | None:
    """The caller of kopf's adapter, which for some handlers gives its own file as the record's."""
    if not _is_kopfs(file) or not file.endswith("loggers.py"):
        return None
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_filename != file:
        frame = frame.f_back
    while frame and frame.f_code.co_filename in (file, logging.log.__code__.co_filename):
        frame = frame.f_back
    if frame is None or _is_kopfs(frame.f_code.co_filename):
        return None
    return frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name


def _is_kopfs(file: str) -> bool:
    folders = getattr(sys.modules.get("kopf"), "__path__", ())
    return any(file.startswith(folder + os.sep) for folder in folders)


def read(entry: Entry, *, match_text: bool) -> Line | None:
    """The conflicts that kopf says it will retry. None for a line that announces no retry."""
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
    run = handler_run(line["handler"], entry.fields.get("k8s_ref", {}).get("uid"))
    retry = Retry(run, float(line["delay"] or getattr(error, "delay", 0) or 0))
    if error is None:
        return Line(_in_text(line.string[line.end() :], match_text), retry)
    if ("kopf", "TemporaryError") not in lineage(error):
        return Line(explain(error), retry)
    found = _behind_temporary_error(error, match_text)
    return Line(found, retry, error.streak) if isinstance(error, Counted) else Line(found, retry)


def _is_being_stopped(error: BaseException) -> bool:
    """kopf announces a retry even for a daemon or timer that it has just told to stop."""
    catcher = error.__traceback__.tb_frame.f_locals if error.__traceback__ else {}
    stopper = getattr(catcher.get("cause"), "stopper", None)
    return stopper is not None and bool(stopper.is_set())


def _behind_temporary_error(error: BaseException, match_text: bool) -> list[Found]:
    """It asks for a retry, whatever its text says. `from None` leaves its context in place."""
    earlier = exceptions_among((error.__cause__, error.__context__, *error.args))
    explained = [explain(one) for one in earlier]
    if not explained:
        return _in_text(str(error), match_text)
    return [found for conflicts in explained for found in conflicts] if all(explained) else []


def _in_text(text: str, match_text: bool) -> list[Found]:
    conflicts = conflicts_in(text) if match_text else []
    return [Found(one, None) for one in conflicts if one.message] if all_stale(conflicts) else []
