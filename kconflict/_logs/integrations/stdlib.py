"""The stdlib side: a filter for one logger, and `install()`, which puts it on every logger."""

import logging
from collections.abc import Callable
from typing import Any

from kconflict import _stack
from kconflict._concurrency import Lock
from kconflict._follow_up import watch
from kconflict._follow_up.report import Origin
from kconflict._logs.decide import DEFAULT_POLICY, Decision, DowngradePolicy
from kconflict._logs.entry import record_entry, record_fields
from kconflict._logs.integrations.structlog_call import find_call
from kconflict._logs.kopf_lines import users_site
from kconflict._stack import Site
from kconflict._streaks import DEFAULT_ESCALATION, Escalation


class ConflictFilter(logging.Filter):
    """Downgrade the harmless conflicts that one stdlib logger reports at ERROR.

    Add it to the logger that makes the records. A parent's filters never see them, and a
    handler's come too late. `install()` covers every logger.

    Args:
        level: `"debug"`, `"info"` or `"warning"`.
        match_text: Also recognise a conflict of which the record has only the text.
        escalation: When endless conflicts stay errors. None leaves that to the follow-up.
        retry_within: Seconds after which a downgraded conflict with no retry is reported. None
            turns that off.

    Raises:
        TypeError, ValueError: A bad option. Filtering itself never raises.
    """

    def __init__(
        self,
        level: str | int = "debug",
        match_text: bool = True,
        escalation: Escalation | None = DEFAULT_ESCALATION,
        retry_within: float | None = 120,
    ) -> None:
        super().__init__()
        self._policy = DowngradePolicy()
        self._policy.configure(level, match_text, escalation, retry_within)
        self._policy.watch()

    def filter(self, record: logging.LogRecord) -> bool:
        """Downgrade `record` if it is harmless. False if its logger then no longer takes it."""
        if record.levelno != logging.ERROR:
            return True
        policy = self._policy
        logger = _stack.caller().variables.get("self")  # It need not be registered by its name.
        if not isinstance(logger, logging.Logger):
            logger = registered_logger(record.name) or logging.root
        try:
            decision = _decide(policy, record, logger)
        except Exception:  # Logging must not raise, and in doubt a record keeps its level.
            return True
        if decision is None:
            return True
        vars(record).update(decision.fields)
        event = _wrapped_event(record)
        if event is not None:
            event.update(decision.fields)
        if not decision.downgrade:
            return True
        record.levelno, record.levelname = policy.level, logging.getLevelName(policy.level)
        if event is not None:
            vars(record)["_name"] = policy.level_name
            relabel(event, policy)
        if hasattr(record, "k8s_ref"):
            record.k8s_skip = True  # Or kopf posts the record as an Event.
        # The logger let the record in as an error, and does not look again.
        return logger.isEnabledFor(policy.level)


def registered_logger(name: object) -> logging.Logger | None:
    """Unlike `getLogger`, this registers none, which would keep the name for ever."""
    logger = logging.Logger.manager.loggerDict.get(name) if isinstance(name, str) else None
    if isinstance(logger, logging.Logger):
        return logger
    return logging.root if name == logging.root.name else None


def record_origin(record: logging.LogRecord, logger: logging.Logger) -> Origin:
    site = users_site(record.pathname) or Site(record.pathname, record.lineno, record.funcName)
    k8s_ref = getattr(record, "k8s_ref", None)
    return Origin(logger, site, dict(k8s_ref) if isinstance(k8s_ref, dict) else None)


def relabel(event: Any, policy: DowngradePolicy) -> None:
    event["level"] = policy.level_name
    if "level_number" in event:
        event["level_number"] = policy.level


def _wrapped_event(record: logging.LogRecord) -> dict[str, Any] | None:
    """The event that structlog's `wrap_for_formatter` put into the record."""
    return record.msg if isinstance(record.msg, dict) and hasattr(record, "_name") else None


def _decide(
    policy: DowngradePolicy, record: logging.LogRecord, logger: logging.Logger
) -> Decision | None:
    call = find_call(in_processor=False)
    if call is None or getattr(call.logger, "name", None) != record.name:
        return policy.decide(record_entry(record), lambda: record_origin(record, logger))
    # structlog has rendered this record, perhaps into a string that hides its other errors.
    if not call.is_decided:
        entry = call.entry(_wrapped_event(record) or record_fields(record))
        call.keep_decision(policy.decide(entry, call.origin))
    return call.decision


# The filter that kconflict attaches by itself. With `retry_within`, making it would wrap clients.
_default_filter = ConflictFilter(retry_within=None)
_default_filter._policy = DEFAULT_POLICY
_lock = Lock()
_pinned: set[logging.Logger] = set()


def _attach(logger: logging.Logger) -> None:
    """A filter of the user's own takes the place of the default one."""
    with _lock:
        if policy_of(logger) is DEFAULT_POLICY:
            logger.addFilter(_default_filter)
        else:
            logger.removeFilter(_default_filter)


def policy_of(logger: logging.Logger) -> DowngradePolicy:
    """The options that hold on `logger`."""
    own = (
        one
        for one in logger.filters
        if isinstance(one, ConflictFilter) and one is not _default_filter
    )
    return next(own, _default_filter)._policy


def pin_filter(logger: logging.Logger) -> None:
    """Keep a filter on `logger` whether or not `install()` is undone."""
    with _lock:
        _pinned.add(logger)
        _attach(logger)


class _Installation:
    """This is what `install()` has set up, and can undo.

    It is a record factory, as that is the one hook which runs before any logger's filters.
    """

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
            DEFAULT_POLICY.configure()
            watch.stop(DEFAULT_POLICY)
            # A factory that was chained on later has to stay. Ours then only passes through.
            if logging.getLogRecordFactory() is self._factory:
                logging.setLogRecordFactory(self._previous)
            for logger in self._loggers - _pinned:
                logger.removeFilter(_default_filter)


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
    with _lock:
        DEFAULT_POLICY.configure(level, match_text, escalation, retry_within)
        DEFAULT_POLICY.watch()
        if retry_within is None:
            watch.stop(DEFAULT_POLICY)
        if _installation is None:
            _installation = _Installation()
        return _installation.undo
