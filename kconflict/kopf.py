"""Make a conflict in a kopf handler a quick, quiet requeue."""

import dataclasses
import functools
import inspect
import logging
import weakref
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from enum import Enum
from typing import Any, NamedTuple, ParamSpec, TypeVar, overload

try:
    import kopf
except ModuleNotFoundError as error:
    if error.name != "kopf":
        raise
    raise ModuleNotFoundError(
        'kconflict.kopf needs kopf. Install the extra: pip install "kconflict[kopf]"', name="kopf"
    ) from None

from kconflict import _streaks, _telemetry, _validate, _wrappers
from kconflict._clients.registry import refuse_pending
from kconflict._follow_up.locate import locate
from kconflict._kopf import handlers
from kconflict._kopf.lines import CountedRequeue
from kconflict._logs.decide import DEFAULT_POLICY
from kconflict._logs.integrations.stdlib import install as _install_filter
from kconflict._logs.integrations.stdlib import pin_filter, policy_of
from kconflict._own_log import log
from kconflict._recognise.chains import FoundConflict, explain
from kconflict._retry import requeue_delay
from kconflict._streaks import DEFAULT_ESCALATION, Escalation, StreakCount, Streaks

__all__ = ["install", "requeue_on_conflict"]

P = ParamSpec("P")
R = TypeVar("R")


class _Default(Enum):
    """Marks an option that was not given, where None has a meaning of its own."""

    FROM_FILTER = "the escalation of install()"


_FIRST_DELAY = 0.2
_OBJECTS_LOGGER = logging.getLogger("kopf.objects")
# kopf's own variable for the running handler, which has its id and `errors=`. If a release of kopf
# lacks it, both count as unset.
_running_handler: ContextVar[Any] = getattr(
    inspect.getmodule(kopf.TemporaryError), "handler_var", ContextVar("unused")
)
# Streaks by handler and object. They are global, as a sub-handler gets a new wrapper in every run.
_handler_streaks = Streaks()
# A healthy daemon never returns, so its streak is its object's, and a write ends it.
_daemon_streaks = _streaks.object_streaks()
# If a daemon's writes cannot be seen, its streak ends after a quiet time instead.
_unwatched_daemon_streaks = _streaks.object_streaks(DEFAULT_ESCALATION.forget_after)
# One wrapper per handler and options, because kopf recognises a repeated function by identity.
_decorated = weakref.WeakValueDictionary[tuple[object, ...], Callable[..., Any]]()
_warned: set[tuple[str, str]] = set()
_DECORATED = "_kconflict_requeues"  # functools.wraps passes it on to any wrapper around ours.


class _Requeue(CountedRequeue, kopf.TemporaryError):
    """Raised in place of a handler's conflict, so that kopf runs the handler again soon."""


class _RequeueOptions(NamedTuple):
    """The options of `requeue_on_conflict` for one handler."""

    max_wait: float
    escalation: Escalation | _Default | None
    pins_filter: bool = True  # False under install(), whose filters have to go with its undo.


@dataclasses.dataclass
class _KopfInstallation:
    """The state of `install()`, and the way to undo it."""

    max_wait: float
    undo_filter: Callable[[], None]

    def __post_init__(self) -> None:
        self._unwrap = _wrappers.hold(self, _wrappers.Need.REQUEUES)

    def undo(self) -> None:
        global _installation
        if _installation is self:
            _installation = None
            self.undo_filter()
        self._unwrap()


_installation: _KopfInstallation | None = None


def install(
    level: str | int = "debug",
    match_text: bool = True,
    escalation: Escalation | None = DEFAULT_ESCALATION,
    retry_within: float | None = 120,
    *,
    max_wait: float = 10,
) -> Callable[[], None]:
    """Call `kconflict.install()`, and treat every handler as if it had `@requeue_on_conflict`.

    That includes sub-handlers, and handlers that are registered later. One that has the decorator
    keeps its options. A second call only replaces the options. Returns a function that undoes
    both parts.

    Raises:
        TypeError, ValueError: A bad option.
        RuntimeError: This release of kopf runs its handlers in a way that kconflict does not know.
    """
    global _installation
    _validate.seconds("max_wait", max_wait)
    if not handlers.adjust_with(_with_requeuing):
        raise RuntimeError(
            f"kconflict.kopf.install() needs {handlers.SEAM.module}.{handlers.SEAM.method}, which "
            "this kopf does not have. Use kconflict.install() and @requeue_on_conflict, or upgrade "
            "kconflict."
        )
    undo_filter = _install_filter(level, match_text, escalation, retry_within)
    if _installation is None or _installation.undo_filter != undo_filter:
        _installation = _KopfInstallation(max_wait, undo_filter)
    _installation.max_wait = max_wait
    return _installation.undo


def _with_requeuing(handler: Any) -> Any:
    """Return a copy of kopf's `handler` that requeues on a conflict.

    Returns `handler` itself if it has the decorator, or if `install()` was undone.
    """
    if (installation := _installation) is None or _is_decorated(handler.fn):
        return handler
    options = _RequeueOptions(installation.max_wait, _Default.FROM_FILTER, pins_filter=False)
    return dataclasses.replace(handler, fn=_wrap(handler.fn, options))


def _is_decorated(function: Any) -> bool:
    while isinstance(function, functools.partial):
        function = function.func
    return hasattr(function, _DECORATED)


@overload
def requeue_on_conflict(handler: Callable[P, R], /) -> Callable[P, R]: ...
@overload
def requeue_on_conflict(
    *, max_wait: float = 10, escalation: Escalation | None = ...
) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def requeue_on_conflict(
    handler: Any = ...,
    /,
    *,
    max_wait: float = 10,
    escalation: Escalation | _Default | None = _Default.FROM_FILTER,
) -> Any:
    """Turn a handler's harmless conflict into a short `kopf.TemporaryError`, logged at DEBUG.

    Put it below `@kopf.on...`. Where kopf would not run the handler again (`on.event`, index and
    admission handlers, `errors=PERMANENT` or `IGNORED`), the conflict passes through as an error.

    Args:
        max_wait: The longest delay, in seconds. The first is at most 0.2 s, and each doubles.
        escalation: When a handler that keeps conflicting on one object logs an error. None turns
            that off. The default is that of `kconflict.install()`, else `Escalation()`.

    Raises:
        TypeError, ValueError: A bad option, a generator, or the decorator is above `@kopf.on...`.
    """
    _validate.seconds("max_wait", max_wait)
    if not isinstance(escalation, _Default):
        _streaks.check_escalation(escalation)
    decorate = functools.partial(_decorate, _RequeueOptions(max_wait, escalation))
    return decorate if handler is ... else decorate(handler)


def _decorate(options: _RequeueOptions, handler: Callable[..., Any]) -> Callable[..., Any]:
    """Apply the decorator: check its position, and return the handler's one wrapper."""
    _validate.function("@requeue_on_conflict", handler)
    pin_filter(_OBJECTS_LOGGER)
    key = (id(handler), options)
    if any(handler is wrapper for wrapper in _decorated.values()):
        return handler
    if (known := _decorated.get(key)) is not None:
        return known
    name = _name_of(handler)
    for registered in (one.fn for one in handlers.handlers_in(kopf.get_default_registry())):
        if registered is handler:
            raise TypeError(
                f"kopf has already registered {name}() and would never call the wrapper. Put "
                "@requeue_on_conflict below every @kopf.on... decorator."
            )
        if getattr(registered, "__wrapped__", None) is handler:
            _warn_once("Handler is wrapped twice, so kopf may run it twice; wrap it once", name)
    _decorated[key] = wrapper = _wrap(handler, options)
    _wrappers.hold(wrapper, DEFAULT_POLICY.need)
    return wrapper


def _wrap(handler: Callable[..., Any], options: _RequeueOptions) -> Callable[..., Any]:
    """Return a wrapper, async only if `handler` is, that runs it inside a `_HandlerRun`."""
    name, inner = _name_of(handler), _innermost(handler)
    module = getattr(inner, "__module__", None) or type(inner).__module__
    requeuing = functools.partial(_HandlerRun, module, name, options)

    @functools.wraps(handler)
    def call(*args: Any, **kwargs: Any) -> Any:
        with requeuing(kwargs):
            result = handler(*args, **kwargs)
            refuse_pending(
                result,
                f"{name}() returned an awaitable, which kopf would never await. Make the handler, "
                "and every wrapper around it, an `async def`.",
            )
            return result

    @functools.wraps(handler)
    async def call_async(*args: Any, **kwargs: Any) -> Any:
        with requeuing(kwargs):
            return await handler(*args, **kwargs)

    # kopf awaits the wrapper if the innermost function is async, whatever is around that.
    wrapper = call_async if inspect.iscoroutinefunction(inner) else call
    setattr(wrapper, _DECORATED, True)
    return wrapper


class _HandlerRun(_telemetry.Span):
    """A span around one run of a handler, which also turns its conflict into a requeue."""

    def __init__(
        self, module: str, name: str, options: _RequeueOptions, kwargs: Mapping[str, Any]
    ) -> None:
        self._name, self._options = name, options
        self._kwargs = kwargs
        self._handler = _running_handler.get(None)
        self._patch = _snapshot(kwargs.get("patch"))
        where = {
            "k8s.namespace.name": kwargs.get("namespace"),
            "kconflict.name": kwargs.get("name"),
        }
        self._key = (name, getattr(self._handler, "id", None), kwargs.get("uid"), *where.values())
        super().__init__("reconcile", {"code.function.name": f"{module}.{name}", **where})

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        try:
            if error is None:
                _handler_streaks.end(self._key)
            elif type(error).__name__ in ("_Requeue", "HandlerChildrenRetry"):
                self.ended("requeued")  # By a sub-handler, or a nested wrapper.
            # Any other TemporaryError has a delay that the user chose.
            elif not isinstance(error, kopf.TemporaryError):
                found = explain(error)
                if found and _will_run_again(self._handler, self._kwargs):
                    raise self._requeue(found[0], error) from error
        finally:
            super().__exit__(_type, error, _traceback)

    def _requeue(self, found: FoundConflict, error: BaseException) -> _Requeue:
        """Count the conflict, and return the exception that asks kopf for a quick retry."""
        self.conflicted(found.conflict.resource)
        self.ended("requeued")
        if _snapshot(self._kwargs.get("patch")) != self._patch:
            _warn_once(
                "Handler filled `patch` before a conflict, and kopf applies it even so; "
                "fill it after the last write",
                self._name,
            )
        # Each activity has a logger of its own.
        logger = self._kwargs["logger"] if "activity" in self._kwargs else _OBJECTS_LOGGER
        if self._options.pins_filter:
            pin_filter(logger)
        own = self._options.escalation
        escalation = policy_of(_OBJECTS_LOGGER).escalation if isinstance(own, _Default) else own
        streak = self._add_to_streak(found, escalation)
        delay = requeue_delay(streak.length, first=_FIRST_DELAY, cap=self._options.max_wait)
        requeue = _Requeue(found.conflict.message or "409 Conflict", delay=delay)
        requeue.streak = streak, escalation
        if streak.escalated:
            self.failed(error)
        return requeue

    def _add_to_streak(self, found: FoundConflict, escalation: Escalation | None) -> StreakCount:
        """Count the conflict in the handler's streak, or for a daemon in the object's."""
        is_daemon = type(self._handler).__name__ == "DaemonHandler"
        if is_daemon and (located := locate(found, lambda: self._kwargs.get("namespace"))):
            streaks = _unwatched_daemon_streaks if located.blind_spot else _daemon_streaks
            return streaks.add(_streaks.streak_key(located.address), escalation)
        return _handler_streaks.add(self._key, escalation)


def _will_run_again(running: Any, kwargs: Mapping[str, Any]) -> bool:
    """Return whether kopf would retry the `running` handler after a `TemporaryError`."""
    if getattr(running, "errors", None) in (kopf.ErrorsMode.PERMANENT, kopf.ErrorsMode.IGNORED):
        return False
    if "dryrun" in kwargs or ("event" in kwargs and "type" in kwargs):  # Admission; on.event.
        return False
    if "activity" in kwargs:
        return True
    # Change handlers get `reason`, timers and daemons `stopped`. That leaves index handlers,
    # and direct calls from users' tests.
    return running is None or "reason" in kwargs or "stopped" in kwargs


def _snapshot(patch: Any) -> object:
    """Return a value that changes whenever the handler adds to its `patch`."""
    if not isinstance(patch, dict):
        return None
    return repr(dict(patch)), len(getattr(patch, "fns", ()))


def _name_of(handler: object) -> str:
    return getattr(_innermost(handler), "__qualname__", type(handler).__qualname__)


def _innermost(function: Any) -> Any:
    """Return the function behind any decorators and partials."""
    while isinstance(function := inspect.unwrap(function), functools.partial):
        function = function.func
    return function


def _warn_once(message: str, handler: str) -> None:
    if (message, handler) not in _warned:
        _warned.add((message, handler))
        log(logging.WARNING, message, handler=handler)
