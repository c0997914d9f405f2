"""`install()`: the filter on every stdlib logger."""

import logging
from collections.abc import Callable
from typing import Any

from kconflict._concurrency import Lock
from kconflict._follow_up import watch
from kconflict._logs.decide import AMBIENT, Judge
from kconflict._logs.hosts.filter import ConflictFilter, registered_logger
from kconflict._streaks import DEFAULT_ESCALATION, Escalation

# The filter that kconflict attaches by itself. To import it is not yet to watch any client.
_ambient = ConflictFilter(retry_within=None)
_ambient._judge = AMBIENT
_lock = Lock()
_pinned: set[logging.Logger] = set()


def _attach(logger: logging.Logger) -> None:
    """A filter of the user's own takes the place of the ambient one."""
    with _lock:
        if judge_of(logger) is AMBIENT:
            logger.addFilter(_ambient)
        else:
            logger.removeFilter(_ambient)


def judge_of(logger: logging.Logger) -> Judge:
    """The options that hold on `logger`."""
    own = (one for one in logger.filters if isinstance(one, ConflictFilter) and one is not _ambient)
    return next(own, _ambient)._judge


def pin_filter(logger: logging.Logger) -> None:
    """Keep a filter on `logger` whether or not `install()` is undone."""
    with _lock:
        _pinned.add(logger)
        _attach(logger)


class _Installation:
    """A record factory, as that is the one hook which runs before any logger's filters."""

    def __init__(self) -> None:
        self._previous = previous = logging.getLogRecordFactory()
        self._loggers: set[logging.Logger] = set()

        def factory(name: Any, level: Any, *args: Any, **kwargs: Any) -> logging.LogRecord:
            if level == logging.ERROR:
                self._cover(name)
            return previous(name, level, *args, **kwargs)

        self._factory = factory
        logging.setLogRecordFactory(factory)

    def _cover(self, name: object) -> None:
        if (logger := registered_logger(name)) is not None:
            with _lock:
                if _installation is self:
                    _attach(logger)
                    self._loggers.add(logger)

    def undo(self) -> None:
        global _installation
        with _lock:
            if _installation is not self:
                return
            _installation = None
            vars(AMBIENT).update(vars(Judge()))
            watch.stop(AMBIENT)
            # A factory that was chained on later has to stay. Ours then only passes through.
            if logging.getLogRecordFactory() is self._factory:
                logging.setLogRecordFactory(self._previous)
            for logger in self._loggers - _pinned:
                logger.removeFilter(_ambient)


_installation: _Installation | None = None


def install(
    level: str | int = "debug",
    match_text: bool = True,
    escalation: Escalation | None = DEFAULT_ESCALATION,
    retry_within: float | None = 120,
) -> Callable[[], None]:
    """Downgrade harmless conflicts on every stdlib logger, present and future, kopf's too.

    The options are those of `ConflictFilter`. A second call only replaces them. Returns a
    function that undoes the installation, and drops the conflicts that it was following.

    Raises:
        TypeError, ValueError: A bad option.
    """
    global _installation
    judge = Judge(level, match_text, escalation, retry_within)
    with _lock:
        vars(AMBIENT).update(vars(judge))
        AMBIENT.watch()
        if retry_within is None:
            watch.stop(AMBIENT)
        if _installation is None:
            _installation = _Installation()
        return _installation.undo
