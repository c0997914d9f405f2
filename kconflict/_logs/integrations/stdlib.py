"""`ConflictFilter` for one stdlib logger, and `install()`, which puts one on every logger."""

import logging
from collections.abc import Callable
from typing import Any

from kconflict import _stack, _wrappers
from kconflict._concurrency import Lock
from kconflict._follow_up.report import Origin
from kconflict._kopf.lines import users_site
from kconflict._logs.decide import DEFAULT_POLICY, Decision, DowngradePolicy
from kconflict._logs.entry import record_entry, record_fields
from kconflict._logs.integrations.structlog_call import find_call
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
        """Downgrade `record` if it is harmless. Return False if its new level is not enabled."""
        if record.levelno != logging.ERROR:
            return True
        policy = self._policy
        # Take the logger from the calling `Logger.filter`, as it need not be registered by name.
        logger = _stack.caller().variables.get("self")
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
            record.k8s_skip = True  # Otherwise kopf posts the record as an Event.
        # The logger let the record in as an error, and does not look again.
        return logger.isEnabledFor(policy.level)


def registered_logger(name: object) -> logging.Logger | None:
    """Return the logger of that name, or None. Unlike `getLogger`, this never creates one."""
    logger = logging.Logger.manager.loggerDict.get(name) if isinstance(name, str) else None
    if isinstance(logger, logging.Logger):
        return logger
    return logging.root if name == logging.root.name else None


def record_origin(record: logging.LogRecord, logger: logging.Logger) -> Origin:
    """Return where a report about `record` would go, and which line it would name."""
    site = users_site(record.pathname) or Site(record.pathname, record.lineno, record.funcName)
    k8s_ref = getattr(record, "k8s_ref", None)
    return Origin(logger, site, dict(k8s_ref) if isinstance(k8s_ref, dict) else None)


def relabel(event: Any, policy: DowngradePolicy) -> None:
    """Set the level fields of a structlog event to the downgraded level."""
    event["level"] = policy.level_name
    if "level_number" in event:
        event["level_number"] = policy.level


def _wrapped_event(record: logging.LogRecord) -> dict[str, Any] | None:
    """Return the event that structlog's `wrap_for_formatter` put into the record, if any."""
    return record.msg if isinstance(record.msg, dict) and hasattr(record, "_name") else None


def _decide(
    policy: DowngradePolicy, record: logging.LogRecord, logger: logging.Logger
) -> Decision | None:
    """Decide on a record. If structlog made it, judge the original call, and only once."""
    call = find_call(in_processor=False)
    if call is None or getattr(call.logger, "name", None) != record.name:
        return policy.decide(record_entry(record), lambda: record_origin(record, logger))
    # structlog has rendered this record, perhaps into a string that hides its other errors.
    if not call.is_decided:
        entry = call.entry(_wrapped_event(record) or record_fields(record))
        call.keep_decision(policy.decide(entry, call.origin))
    return call.decision


class _DefaultFilter(ConflictFilter):
    """The filter that kconflict attaches by itself. It has the shared policy, and wraps nothing."""

    def __init__(self) -> None:
        logging.Filter.__init__(self)
        self._policy = DEFAULT_POLICY


_default_filter = _DefaultFilter()
_lock = Lock()
_pinned: set[logging.Logger] = set()  # Loggers that keep the filter after an undo.


def _attach(logger: logging.Logger) -> None:
    """Put the default filter on `logger`, or take it off if the user has added their own."""
    with _lock:
        if policy_of(logger) is DEFAULT_POLICY:
            logger.addFilter(_default_filter)
        else:
            logger.removeFilter(_default_filter)


def policy_of(logger: logging.Logger) -> DowngradePolicy:
    """Return the policy of the user's own filter on `logger`, else the default one."""
    ours = (one for one in logger.filters if isinstance(one, ConflictFilter))
    return next((one for one in ours if one is not _default_filter), _default_filter)._policy


def pin_filter(logger: logging.Logger) -> None:
    """Keep a filter on `logger` whether or not `install()` is undone."""
    with _lock:
        _pinned.add(logger)
        _attach(logger)


class _Installation:
    """The record factory that `install()` sets, and the loggers that it has put a filter on.

    A record factory is the one hook that runs before any logger's filters. So it can add ours to a
    logger just as that logger makes an ERROR record.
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
        self._unwrap = _wrappers.hold(self, DEFAULT_POLICY.need)

    def _cover(self, name: object) -> None:
        """Attach the default filter to the named logger, unless this installation was undone."""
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
            self._unwrap()
            _wrappers.refresh()  # A guard or a handler may need more now, with the default options.
            DEFAULT_POLICY.forget()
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
        _wrappers.refresh()
        if retry_within is None:
            DEFAULT_POLICY.forget()
        if _installation is None:
            _installation = _Installation()
        return _installation.undo
