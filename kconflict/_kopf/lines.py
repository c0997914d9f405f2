"""Recognise the lines in which kopf says that it will retry a handler after a conflict.

The exception is the same whether kopf retries or gives up, so kopf's wording has to decide.
"""

import logging
import os
import re
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from kconflict import _stack
from kconflict._clients.base import lineage
from kconflict._follow_up.refusals import Rerun
from kconflict._kopf.handlers import handler_run
from kconflict._recognise.chains import FoundConflict, exceptions_among, explain
from kconflict._recognise.kinds import all_stale
from kconflict._recognise.text import conflicts_in
from kconflict._stack import Site
from kconflict._streaks import Escalation, StreakCount

_ABOUT_A_HANDLER = re.compile(r"(?:Handler|Timer|Daemon|Activity|Indexer|Webhook) ['\"]")
# Indexers and webhooks use the same words, but kopf does not run them again.
_WILL_RETRY = re.compile(
    r"(?P<handler>(?P<kind>Handler|Timer|Daemon|Activity) '(?P<id>[^']*+)') failed "
    r"(?:temporarily|with an exception and will try again in (?P<delay>[\d.]++) seconds): "
)


class CountedRequeue(Exception):
    """Base of the `TemporaryError` that `kconflict.kopf` raises in place of a conflict.

    It brings the handler's own streak and escalation to the filter that sees kopf's line.
    """

    streak: tuple[StreakCount, Escalation | None]


class RetryLine(NamedTuple):
    """A parsed line in which kopf says that it will run a handler again."""

    found: list[FoundConflict]  # Empty if the handler has failed for another reason.
    rerun: Rerun
    streak: tuple[StreakCount | None, Escalation | None] = (None, None)


def is_from_kopf(logger: str, file: str, message: object) -> bool:
    """Return whether kopf itself wrote the record, and not a handler through kopf's `logger`."""
    if not logger.startswith("kopf") or not f"{logger}.".startswith("kopf."):
        return False
    if not file or _ABOUT_A_HANDLER.match(str(message)):
        return True
    return _is_kopfs(file) and users_site(file) is None


def users_site(file: str) -> Site | None:
    """Return the user's line behind a record that names kopf's logger adapter as its `file`.

    Returns None for any other record.
    """
    if not _is_kopfs(file) or not file.endswith("loggers.py"):
        return None
    site = _stack.site_that_called(file, through=logging.log.__code__.co_filename)
    return None if site is None or _is_kopfs(site.file) else site


def _is_kopfs(file: str) -> bool:
    """Return whether `file` is part of the kopf package."""
    folders = getattr(sys.modules.get("kopf"), "__path__", ())
    return any(file.startswith(folder + os.sep) for folder in folders)


def read(
    message: object, fields: Mapping[str, Any], error: BaseException | None, *, match_text: bool
) -> RetryLine | None:
    """Parse one of kopf's lines. Return None unless it announces a retry that kopf has planned.

    `error` is the record's `exc_info`, if it has one.
    """
    line = _WILL_RETRY.match(str(message))
    # on.event handlers are never retried. Of all "Handler"s, they alone log with k8s_skip.
    if line is None or (line["kind"] == "Handler" and fields.get("k8s_skip")):
        return None
    # A TemporaryError is logged without exc_info, while it is still being handled.
    if error is None:
        error = sys.exception()
    if error is not None and _is_being_stopped(error):
        return None
    run = handler_run(line["handler"], fields.get("k8s_ref", {}).get("uid"))
    delay = float(line["delay"] or getattr(error, "delay", 0) or 0)
    rerun = Rerun(run, delay, handler=line["id"])
    if error is None:
        return RetryLine(_in_text(line.string[line.end() :], match_text), rerun)
    if ("kopf", "TemporaryError") not in lineage(error):
        return RetryLine(explain(error), rerun)
    found = _behind_temporary_error(error, match_text)
    if isinstance(error, CountedRequeue):
        return RetryLine(found, rerun, error.streak)
    return RetryLine(found, rerun)


def _is_being_stopped(error: BaseException) -> bool:
    """Return whether `error` comes from a daemon or timer that kopf has told to stop.

    kopf announces a retry even for those, but never makes it.
    """
    catcher = _stack.catcher_of(error)
    stopper = getattr(catcher and catcher.variables.get("cause"), "stopper", None)
    return stopper is not None and bool(stopper.is_set())


def _behind_temporary_error(error: BaseException, match_text: bool) -> list[FoundConflict]:
    """Return the conflicts that led to a `TemporaryError`, or [] if anything else did.

    The error's own text is read only if nothing is chained to it. Its context counts even after
    `from None`.
    """
    earlier = exceptions_among((error.__cause__, error.__context__, *error.args))
    explained = [explain(one) for one in earlier]
    if not explained:
        return _in_text(str(error), match_text)
    return [found for conflicts in explained for found in conflicts] if all(explained) else []


def _in_text(text: str, match_text: bool) -> list[FoundConflict]:
    """Return the conflicts that make up all of `text`, if they are all stale."""
    conflicts = conflicts_in(text) if match_text else []
    found = [FoundConflict(one, None) for one in conflicts if one.message]
    return found if all_stale(conflicts) else []
