"""The public refs. Each method only makes a `Call`, and hands it an operation."""

import functools
import inspect
import re
import sys
from collections.abc import Awaitable, Callable, Mapping, Sequence, Sized
from datetime import date
from enum import Enum
from typing import Any, Generic, Literal, Protocol, TypeVar, cast, overload

from kconflict import _stack
from kconflict._clients.from_object import bind_object
from kconflict._clients.registry import bind_read
from kconflict._concurrency import run_sync
from kconflict._writes.call import Call
from kconflict._writes.combine import CombiningEditor
from kconflict._writes.editor import EditMethod, Editor
from kconflict._writes.mutate import update_method, update_status_method
from kconflict._writes.operations import conditions, finalizers
from kconflict._writes.operations.apply import Apply
from kconflict._writes.operations.create import CreateIfAbsent, CreateOrUpdate
from kconflict._writes.operations.delete import Delete
from kconflict._writes.result import WriteResult

C = TypeVar("C", bound=type)
T = TypeVar("T")
U = TypeVar("U")
Propagation = Literal["Background", "Foreground", "Orphan"]


class _GetByClass(Protocol):
    """A read call that takes the class to return, which `Callable[..., T]` cannot express."""

    def __call__(self, res: Any, name: str) -> Any: ...


class _CustomObjectGet(Protocol):
    """A read call for custom objects. It returns a dict, though it declares `object`."""

    def __call__(self, group: str, version: str, *args: Any, **kwargs: Any) -> Any: ...


class _Model(Protocol):
    """Any client's model of an object, or of a part of one."""

    def to_dict(self) -> Any: ...


# What a typed read call returns. Without the bound, a call for custom objects would match too, and
# mypy infers Any for a call that matches two overloads.
Read = TypeVar("Read", bound=_Model | Sized)

# What a sync ref's callback may return: anything but a coroutine. Types cannot say that, so this
# lists all that an object can hold, which a lambda that ends in `pop` or `setdefault` may return.
_NoCoroutine = Sized | float | date | Enum | _Model | re.Match[str] | None


def _editor_for(method: EditMethod, scope: object, seen: object, combine: object) -> Editor:
    if not isinstance(combine, bool):
        raise TypeError(f"combine must be True or False, not {type(combine).__name__}.")
    return (CombiningEditor if combine else Editor)(method, scope, seen)


def _without_locals(cls: C) -> C:
    """Make the public methods of `cls` clear the locals of the frames in their exceptions.

    The locals hold objects' contents, and Sentry and rich print them.
    """
    for name, member in list(vars(cls).items()):
        if isinstance(member, classmethod):
            setattr(cls, name, classmethod(_clearing(member.__func__)))
        elif inspect.isfunction(member) and not name.startswith("_"):
            setattr(cls, name, _clearing(member))
    return cls


def _clearing(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        handled = sys.exception()
        try:
            return method(*args, **kwargs)
        except BaseException as error:
            del args, kwargs
            _stack.clear_locals(error, but_not=handled)
            raise

    @functools.wraps(method)
    async def call_async(*args: Any, **kwargs: Any) -> Any:
        handled = sys.exception()
        try:
            return await method(*args, **kwargs)
        except BaseException as error:
            del args, kwargs
            _stack.clear_locals(error, but_not=handled)
            raise

    return call_async if inspect.iscoroutinefunction(method) else call


@_without_locals
class ObjectRef(Generic[T]):
    """One object, named by the call that you would use to read it, and the writes to it.

        web = ObjectRef(apps.read_namespaced_deployment, "web", "default")

    `ObjectRef.of` makes one from an object in hand. A ref holds no state and can be shared
    between threads. Every method takes these keywords:

    - `timeout`, `attempts`, `max_wait`: as for `retry_on_conflict`. `timeout` also covers the
      wait behind this process's other writes to the object. A write that has been sent gets
      as long again to be answered.
    - `uid`: write only to the object with this uid. The default is the uid that is read first.

    The methods that edit an existing object also take these:

    - `scope`: one JSON pointer or several. The write is guarded by the values there, in place of
      the resourceVersion. `mutate` must read and edit nothing else.
    - `seen`: the object as the caller has it already, or a `WriteResult`. It saves the first read.
    - `combine`: share one patch with the edits that are queued next to this one.

    Raises:
        TypeError: At construction: the read call is not understood, or is an async client's.
        RetriesExhausted: The conflicts or the queue outlasted `timeout` or `attempts`.
        ObjectReplaced: The object has another uid now.
        OutcomeUnknown: A write got no usable answer.

    Any other failure, a missing object included, is the client's own exception.
    """

    @overload
    def __init__(
        self: "ObjectRef[dict[str, Any]]", read: _CustomObjectGet, /, *args: Any, **kwargs: Any
    ) -> None: ...
    @overload
    def __init__(self, read: _GetByClass, res: type[T], /, *args: Any, **kwargs: Any) -> None: ...
    @overload
    def __init__(
        self: "ObjectRef[Read]", read: Callable[..., Read], /, *args: Any, **kwargs: Any
    ) -> None: ...
    def __init__(self, read: Any, /, *args: Any, **kwargs: Any) -> None:
        self._client = bind_read(read, args, kwargs, is_async=False)

    @overload
    @classmethod
    def of(
        cls, obj: Mapping[str, Any], client: object = None, *, namespace: str | None = None
    ) -> "ObjectRef[dict[str, Any]]": ...
    @overload
    @classmethod
    def of(
        cls, obj: U, client: object = None, *, namespace: str | None = None
    ) -> "ObjectRef[U]": ...
    @classmethod
    def of(cls, obj: Any, client: object = None, *, namespace: str | None = None) -> Any:
        """The ref of an object in hand: a dict, kopf's `body`, or any client's object.

        It pins the object's uid, if it has one. `mutate` gets the same type, or a dict for a
        mapping. Objects of kr8s and pykube need no `client`. `namespace` is for an object that has
        none. The plural is looked up at first use.

        Raises:
            ValueError: It has no kind or name, or is in another `namespace`. At first use: the
                server does not have the kind, or the object lacks a namespace that it needs.
            TypeError: `client` is missing, is no client, or is async.
        """
        ref = cls.__new__(cls)
        ref._client = bind_object(obj, client, namespace, is_async=False)
        return ref

    def get(
        self,
        *,
        timeout: float | None = 30,
        attempts: int | None = None,
        max_wait: float = 1,
        uid: str | None = None,
    ) -> T:
        """Read the object. If it is missing, that is the client's own 404."""
        call = Call(self._client, timeout, attempts, max_wait, uid)
        return cast(T, run_sync(call.get()))

    def update(
        self,
        mutate: Callable[[T], T | _NoCoroutine],
        *,
        scope: str | Sequence[str] | None = None,
        seen: object = None,
        combine: bool = False,
        timeout: float | None = 30,
        attempts: int | None = None,
        max_wait: float = 1,
        uid: str | None = None,
    ) -> WriteResult[T]:
        """Read the object, run `mutate` on it, and patch the difference; again after a conflict.

        `mutate` edits its argument in place, or returns a new version of it.

        Raises:
            ValueError: `mutate` renamed the object, or edited a status that has a subresource.
            TypeError: `mutate` left something unserialisable, or returned a dict, list or model
                that is neither the object, nor a part of it, nor empty.
        """
        call = Call(self._client, timeout, attempts, max_wait, uid)
        return run_sync(call.write(_editor_for(update_method(mutate), scope, seen, combine)))

    def update_status(
        self,
        mutate: Callable[[T], T | _NoCoroutine],
        *,
        scope: str | Sequence[str] | None = None,
        seen: object = None,
        combine: bool = False,
        timeout: float | None = 30,
        attempts: int | None = None,
        max_wait: float = 1,
        uid: str | None = None,
    ) -> WriteResult[T]:
        """Like `update`, through the status subresource.

        Raises:
            ValueError: `mutate` edited anything but the status, or there is no such subresource.
        """
        call = Call(self._client, timeout, attempts, max_wait, uid)
        return run_sync(call.write(_editor_for(update_status_method(mutate), scope, seen, combine)))

    def set_condition(
        self,
        type: str,
        status: bool | None,
        *,
        reason: str = "",
        message: str = "",
        observed_generation: int | None = None,
        scope: str | Sequence[str] | None = None,
        seen: object = None,
        combine: bool = False,
        timeout: float | None = 30,
        attempts: int | None = None,
        max_wait: float = 1,
        uid: str | None = None,
    ) -> WriteResult[T]:
        """Set one of `status.conditions` to True, False or Unknown (None).

        `lastTransitionTime` moves only with the status. Nothing changes if the stored condition
        has a newer `observed_generation`.
        """
        call = Call(self._client, timeout, attempts, max_wait, uid)
        method = conditions.set_condition(type, status, reason, message, observed_generation)
        return run_sync(call.write(_editor_for(method, scope, seen, combine)))

    def add_finalizer(
        self,
        finalizer: str,
        *,
        scope: str | Sequence[str] | None = None,
        seen: object = None,
        combine: bool = False,
        timeout: float | None = 30,
        attempts: int | None = None,
        max_wait: float = 1,
        uid: str | None = None,
    ) -> WriteResult[T]:
        """Add the finalizer if it is missing. Once deletion has begun, that is the client's 422."""
        call = Call(self._client, timeout, attempts, max_wait, uid)
        method = finalizers.set_finalizer(finalizer, present=True)
        return run_sync(call.write(_editor_for(method, scope, seen, combine)))

    def remove_finalizer(
        self,
        finalizer: str,
        *,
        scope: str | Sequence[str] | None = None,
        seen: object = None,
        combine: bool = False,
        timeout: float | None = 30,
        attempts: int | None = None,
        max_wait: float = 1,
        uid: str | None = None,
    ) -> WriteResult[T | None]:
        """Remove the finalizer if it is there. A missing or re-created object gives `gone`."""
        call = Call(self._client, timeout, attempts, max_wait, uid)
        method = finalizers.set_finalizer(finalizer, present=False)
        return run_sync(call.write(_editor_for(method, scope, seen, combine)))

    def apply(
        self,
        manifest: T | Mapping[str, Any],
        *,
        field_manager: str,
        force: bool = False,
        take_over: Sequence[str] = (),
        timeout: float | None = 30,
        attempts: int | None = None,
        max_wait: float = 1,
        uid: str | None = None,
    ) -> WriteResult[T]:
        """Server-side apply: `field_manager` then owns the fields of `manifest`, and no others.

        A field that another manager owns is the client's own 409, unless `force` takes it over.
        Like `create_or_update`, it creates a missing object and waits for a terminating one.

        `take_over` names the managers that have written the object before, with a create, a
        replace or a patch. At `field_manager`'s first apply, what they own becomes its own, and is
        removed if `manifest` does not have it. The status stays theirs, and so do the finalizers
        and owner references that `manifest` does not name.

        Raises:
            ValueError: `manifest` names another object.
        """
        call = Call(self._client, timeout, attempts, max_wait, uid)
        return run_sync(call.write(Apply(manifest, field_manager, force, take_over)))

    def create_if_absent(
        self,
        manifest: T | Mapping[str, Any],
        *,
        timeout: float | None = 30,
        attempts: int | None = None,
        max_wait: float = 1,
        uid: str | None = None,
    ) -> WriteResult[T]:
        """Create the object unless it exists. A terminating one is waited for.

        Raises:
            ValueError: `manifest` names another object.
        """
        call = Call(self._client, timeout, attempts, max_wait, uid)
        return run_sync(call.write(CreateIfAbsent(manifest)))

    def create_or_update(
        self,
        mutate: Callable[[T], T | _NoCoroutine],
        *,
        initial: T | Mapping[str, Any],
        timeout: float | None = 30,
        attempts: int | None = None,
        max_wait: float = 1,
        uid: str | None = None,
    ) -> WriteResult[T]:
        """Like `update`, but a missing object is created: from `initial`, edited by `mutate`.

        A rival's create or delete makes it start over, and a terminating object is waited for.
        With a pinned uid it does neither, and never creates.

        Raises:
            ValueError: `initial` names another object.
        """
        call = Call(self._client, timeout, attempts, max_wait, uid)
        return run_sync(call.write(CreateOrUpdate(mutate, initial)))

    def delete(
        self,
        *,
        only_if: Callable[[T], T | _NoCoroutine] | None = None,
        propagation_policy: Propagation | None = None,
        grace_period_seconds: int | None = None,
        timeout: float | None = 30,
        attempts: int | None = None,
        max_wait: float = 1,
        uid: str | None = None,
    ) -> WriteResult[T | None]:
        """Delete the very version that was read, if `only_if` holds for it; else `unchanged`.

        A missing or re-created object gives `gone`. Without `propagation_policy`, the kind's
        default applies, which orphans the Pods of a Job.
        """
        call = Call(self._client, timeout, attempts, max_wait, uid)
        return run_sync(call.write(Delete(only_if, propagation_policy, grace_period_seconds)))


@_without_locals
class AsyncObjectRef(Generic[T]):
    """`ObjectRef` for async clients on asyncio. `mutate` and `only_if` may be async.

    Cancelling a call frees its place in the queue. A write that was on its way may still land.

    Raises:
        TypeError: At construction: the read call is not understood, or is a sync client's.
        RetriesExhausted, ObjectReplaced, OutcomeUnknown: As for `ObjectRef`.
    """

    @overload
    def __init__(
        self: "AsyncObjectRef[dict[str, Any]]", read: _CustomObjectGet, /, *args: Any, **kwargs: Any
    ) -> None: ...
    @overload
    def __init__(self, read: _GetByClass, res: type[T], /, *args: Any, **kwargs: Any) -> None: ...
    @overload
    def __init__(
        self: "AsyncObjectRef[Read]",
        read: Callable[..., Awaitable[Read]],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> None: ...
    def __init__(self, read: Any, /, *args: Any, **kwargs: Any) -> None:
        self._client = bind_read(read, args, kwargs, is_async=True)

    @overload
    @classmethod
    def of(
        cls, obj: Mapping[str, Any], client: object = None, *, namespace: str | None = None
    ) -> "AsyncObjectRef[dict[str, Any]]": ...
    @overload
    @classmethod
    def of(
        cls, obj: U, client: object = None, *, namespace: str | None = None
    ) -> "AsyncObjectRef[U]": ...
    @classmethod
    def of(cls, obj: Any, client: object = None, *, namespace: str | None = None) -> Any:
        """`ObjectRef.of`, for an async client. It is not awaited."""
        ref = cls.__new__(cls)
        ref._client = bind_object(obj, client, namespace, is_async=True)
        return ref

    async def get(
        self,
        *,
        timeout: float | None = 30,
        attempts: int | None = None,
        max_wait: float = 1,
        uid: str | None = None,
    ) -> T:
        """`ObjectRef.get`, awaited."""
        call = Call(self._client, timeout, attempts, max_wait, uid)
        return cast(T, await call.get())

    async def update(
        self,
        mutate: Callable[[T], object],
        *,
        scope: str | Sequence[str] | None = None,
        seen: object = None,
        combine: bool = False,
        timeout: float | None = 30,
        attempts: int | None = None,
        max_wait: float = 1,
        uid: str | None = None,
    ) -> WriteResult[T]:
        """`ObjectRef.update`, awaited."""
        call = Call(self._client, timeout, attempts, max_wait, uid)
        return await call.write(_editor_for(update_method(mutate), scope, seen, combine))

    async def update_status(
        self,
        mutate: Callable[[T], object],
        *,
        scope: str | Sequence[str] | None = None,
        seen: object = None,
        combine: bool = False,
        timeout: float | None = 30,
        attempts: int | None = None,
        max_wait: float = 1,
        uid: str | None = None,
    ) -> WriteResult[T]:
        """`ObjectRef.update_status`, awaited."""
        call = Call(self._client, timeout, attempts, max_wait, uid)
        return await call.write(_editor_for(update_status_method(mutate), scope, seen, combine))

    async def set_condition(
        self,
        type: str,
        status: bool | None,
        *,
        reason: str = "",
        message: str = "",
        observed_generation: int | None = None,
        scope: str | Sequence[str] | None = None,
        seen: object = None,
        combine: bool = False,
        timeout: float | None = 30,
        attempts: int | None = None,
        max_wait: float = 1,
        uid: str | None = None,
    ) -> WriteResult[T]:
        """`ObjectRef.set_condition`, awaited."""
        call = Call(self._client, timeout, attempts, max_wait, uid)
        method = conditions.set_condition(type, status, reason, message, observed_generation)
        return await call.write(_editor_for(method, scope, seen, combine))

    async def add_finalizer(
        self,
        finalizer: str,
        *,
        scope: str | Sequence[str] | None = None,
        seen: object = None,
        combine: bool = False,
        timeout: float | None = 30,
        attempts: int | None = None,
        max_wait: float = 1,
        uid: str | None = None,
    ) -> WriteResult[T]:
        """`ObjectRef.add_finalizer`, awaited."""
        call = Call(self._client, timeout, attempts, max_wait, uid)
        method = finalizers.set_finalizer(finalizer, present=True)
        return await call.write(_editor_for(method, scope, seen, combine))

    async def remove_finalizer(
        self,
        finalizer: str,
        *,
        scope: str | Sequence[str] | None = None,
        seen: object = None,
        combine: bool = False,
        timeout: float | None = 30,
        attempts: int | None = None,
        max_wait: float = 1,
        uid: str | None = None,
    ) -> WriteResult[T | None]:
        """`ObjectRef.remove_finalizer`, awaited."""
        call = Call(self._client, timeout, attempts, max_wait, uid)
        method = finalizers.set_finalizer(finalizer, present=False)
        return await call.write(_editor_for(method, scope, seen, combine))

    async def apply(
        self,
        manifest: T | Mapping[str, Any],
        *,
        field_manager: str,
        force: bool = False,
        take_over: Sequence[str] = (),
        timeout: float | None = 30,
        attempts: int | None = None,
        max_wait: float = 1,
        uid: str | None = None,
    ) -> WriteResult[T]:
        """`ObjectRef.apply`, awaited."""
        call = Call(self._client, timeout, attempts, max_wait, uid)
        return await call.write(Apply(manifest, field_manager, force, take_over))

    async def create_if_absent(
        self,
        manifest: T | Mapping[str, Any],
        *,
        timeout: float | None = 30,
        attempts: int | None = None,
        max_wait: float = 1,
        uid: str | None = None,
    ) -> WriteResult[T]:
        """`ObjectRef.create_if_absent`, awaited."""
        call = Call(self._client, timeout, attempts, max_wait, uid)
        return await call.write(CreateIfAbsent(manifest))

    async def create_or_update(
        self,
        mutate: Callable[[T], object],
        *,
        initial: T | Mapping[str, Any],
        timeout: float | None = 30,
        attempts: int | None = None,
        max_wait: float = 1,
        uid: str | None = None,
    ) -> WriteResult[T]:
        """`ObjectRef.create_or_update`, awaited."""
        call = Call(self._client, timeout, attempts, max_wait, uid)
        return await call.write(CreateOrUpdate(mutate, initial))

    async def delete(
        self,
        *,
        only_if: Callable[[T], object] | None = None,
        propagation_policy: Propagation | None = None,
        grace_period_seconds: int | None = None,
        timeout: float | None = 30,
        attempts: int | None = None,
        max_wait: float = 1,
        uid: str | None = None,
    ) -> WriteResult[T | None]:
        """`ObjectRef.delete`, awaited."""
        call = Call(self._client, timeout, attempts, max_wait, uid)
        return await call.write(Delete(only_if, propagation_policy, grace_period_seconds))
