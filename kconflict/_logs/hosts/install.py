"""`install()`: the filter on every stdlib logger."""

import logging
from collections.abc import Callable
from typing import Any

from kconflict._concurrency import Lock
from kconflict._logs.decide import Judge
from kconflict._logs.hosts.filter import ConflictFilter
from kconflict._streaks import DEFAULT_ESCALATION, Escalation

# The filter that kconflict attaches by itself. It has the options of install(), if called.
_ambient = ConflictFilter()
_DEFAULT_JUDGE = _ambient._judge
_lock = Lock()
_pinned: set[logging.Logger] = set()


def _attach(logger: logging.Logger) -> ConflictFilter:
    """The filter in charge of `logger`: the user's own if it has one, else the ambient one."""
    with _lock:
        for existing in logger.filters:
            if isinstance(existing, ConflictFilter) and existing is not _ambient:
                logger.removeFilter(_ambient)
                return existing
        logger.addFilter(_ambient)
        return _ambient


def pin_filter(logger: logging.Logger) -> Escalation | None:
    """Keep a filter on `logger` whether or not `install()` is undone. Returns its escalation."""
    with _lock:
        _pinned.add(logger)
        return _attach(logger)._judge.escalation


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
        if isinstance(name, str):
            logger = logging.getLogger(name)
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
            _ambient._judge = _DEFAULT_JUDGE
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
) -> Callable[[], None]:
    """Downgrade harmless conflicts on every stdlib logger, present and future, kopf's too.

    The options are those of `ConflictFilter`. A second call only replaces them. Returns a
    function that undoes the installation.

    Raises:
        TypeError, ValueError: A bad option.
    """
    global _installation
    judge = Judge(level, match_text, escalation)
    with _lock:
        _ambient._judge = judge
        if _installation is None:
            _installation = _Installation()
        return _installation.undo
