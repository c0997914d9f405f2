"""Make a conflict in a kopf handler a quick, quiet requeue."""

import functools
import inspect
import logging
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from enum import Enum
from typing import Any, ParamSpec, TypeVar, overload

try:
    import kopf
except ModuleNotFoundError as error:
    if error.name != "kopf":
        raise
    raise ModuleNotFoundError(
        'kconflict.kopf needs kopf. Install the extra: pip install "kconflict[kopf]"', name="kopf"
    ) from None

from kconflict import _checks, _telemetry
from kconflict._logs.chains import explain
from kconflict._logs.decide import Decided, Decision
from kconflict._logs.hosts.install import pin_filter
from kconflict._own_log import log
from kconflict._recognise.kinds import ConflictInfo
from kconflict._retry import requeue_delay
from kconflict._streaks import Escalation, Streaks, check_escalation

__all__ = ["requeue_on_conflict"]

P = ParamSpec("P")
R = TypeVar("R")


class _Default(Enum):
    FROM_FILTER = "the escalation of install()"


_FIRST_DELAY = 0.2
_OBJECTS_LOGGER = logging.getLogger("kopf.objects")
# A handler's id and `errors=` are not among its arguments. Without this, they count as unset.
_running_handler: ContextVar[Any] = getattr(
    inspect.getmodule(kopf.TemporaryError), "handler_var", ContextVar("unused")
)
# Not on the wrapper: a sub-handler is decorated anew each time its parent runs.
_streaks = Streaks()
# kopf runs a function once per event, however often it is registered, by its identity.
_wrappers = weakref.WeakValueDictionary[tuple[object, ...], Callable[..., Any]]()
_warned: set[tuple[str, str]] = set()


class _Requeue(Decided, kopf.TemporaryError):
    pass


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
        escalation: When a handler that keeps conflicting on one object logs an error. None means
            never. The default is that of `kconflict.install()`, else `Escalation()`.

    Raises:
        TypeError, ValueError: A bad option, a generator, or the decorator is above `@kopf.on...`.
    """
    _checks.seconds("max_wait", max_wait)
    if not isinstance(escalation, _Default):
        check_escalation(escalation)
    decorate = functools.partial(_decorate, max_wait, escalation)
    return decorate if handler is ... else decorate(handler)


def _decorate(
    max_wait: float, escalation: Escalation | _Default | None, handler: Callable[..., Any]
) -> Callable[..., Any]:
    _checks.function("@requeue_on_conflict", handler)
    pin_filter(_OBJECTS_LOGGER)
    key = (id(handler), max_wait, escalation)
    if any(handler is wrapper for wrapper in _wrappers.values()):
        return handler
    if (known := _wrappers.get(key)) is not None:
        return known
    name = getattr(_innermost(handler), "__qualname__", type(handler).__qualname__)
    for registered in _registered_functions():
        if registered is handler:
            raise TypeError(
                f"kopf has already registered {name}() and would never call the wrapper. Put "
                "@requeue_on_conflict below every @kopf.on... decorator."
            )
        if getattr(registered, "__wrapped__", None) is handler:
            _warn_once("Handler is wrapped twice, so kopf may run it twice; wrap it once", name)
    requeuing = functools.partial(_Run, name, max_wait, escalation)

    @functools.wraps(handler)
    def call(*args: Any, **kwargs: Any) -> Any:
        with requeuing(kwargs):
            result = handler(*args, **kwargs)
            _checks.refuse_pending(
                result,
                f"{name}() returned an awaitable, which kopf would never await. Make the handler, "
                "and every wrapper around it, an `async def`.",
            )
            return result

    @functools.wraps(handler)
    async def call_async(*args: Any, **kwargs: Any) -> Any:
        with requeuing(kwargs):
            return await handler(*args, **kwargs)

    # kopf takes the colour of the innermost function, whatever is wrapped around it.
    _wrappers[key] = wrapper = (
        call_async if inspect.iscoroutinefunction(_innermost(handler)) else call
    )
    return wrapper


class _Run(_telemetry.Operation):
    """Around one run of a handler."""

    def __init__(
        self,
        name: str,
        max_wait: float,
        escalation: Escalation | _Default | None,
        kwargs: Mapping[str, Any],
    ) -> None:
        self._name, self._max_wait, self._escalation = name, max_wait, escalation
        self._kwargs = kwargs
        self._handler = _running_handler.get(None)
        self._patch = _snapshot(kwargs.get("patch"))
        where = {
            "k8s.namespace.name": kwargs.get("namespace"),
            "kconflict.name": kwargs.get("name"),
        }
        self._key = (name, getattr(self._handler, "id", None), kwargs.get("uid"), *where.values())
        super().__init__("reconcile", {"code.function.name": name, **where})

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        try:
            if error is None:
                _streaks.end(self._key)
            elif type(error).__name__ in ("_Requeue", "HandlerChildrenRetry"):
                self.ended("requeued")  # By something that this handler called.
            # Any other TemporaryError has a delay that the user chose.
            elif not isinstance(error, kopf.TemporaryError):
                conflicts = explain(error)
                if conflicts and _will_run_again(self._handler, self._kwargs):
                    raise self._requeue(conflicts[0], error) from error
        finally:
            super().__exit__(_type, error, _traceback)

    def _requeue(self, conflict: ConflictInfo, error: BaseException) -> _Requeue:
        self.conflicted(conflict.resource)
        self.ended("requeued")
        if _snapshot(self._kwargs.get("patch")) != self._patch:
            _warn_once(
                "Handler filled `patch` before a conflict, and kopf applies it even so; "
                "fill it after the last write",
                self._name,
            )
        installed, own = pin_filter(_OBJECTS_LOGGER), self._escalation
        tally = _streaks.add(self._key, installed if isinstance(own, _Default) else own)
        delay = requeue_delay(tally.length, first=_FIRST_DELAY, cap=self._max_wait)
        requeue = _Requeue(conflict.message or "409 Conflict", delay=delay)
        requeue.decision = Decision(conflict, tally)
        if tally.escalated:
            self.failed(error)
        return requeue


def _will_run_again(running: Any, kwargs: Mapping[str, Any]) -> bool:
    if getattr(running, "errors", None) in (kopf.ErrorsMode.PERMANENT, kopf.ErrorsMode.IGNORED):
        return False
    if "dryrun" in kwargs or ("event" in kwargs and "type" in kwargs):  # Admission; on.event.
        return False
    if "activity" in kwargs:
        pin_filter(kwargs["logger"])  # Each activity has a logger of its own.
        return True
    # Change handlers get `reason`, timers and daemons `stopped`. That leaves index handlers,
    # and direct calls from users' tests.
    return running is None or "reason" in kwargs or "stopped" in kwargs


def _snapshot(patch: Any) -> object:
    if not isinstance(patch, dict):
        return None
    return repr(dict(patch)), len(getattr(patch, "fns", ()))


def _innermost(function: Any) -> Any:
    while isinstance(function := inspect.unwrap(function), functools.partial):
        function = function.func
    return function


def _registered_functions() -> Iterator[object]:
    for registry in vars(kopf.get_default_registry()).values():
        for handler in getattr(registry, "get_all_handlers", tuple)():
            yield handler.fn


def _warn_once(message: str, handler: str) -> None:
    if (message, handler) not in _warned:
        _warned.add((message, handler))
        log(logging.WARNING, message, handler=handler)
