"""The public refs. They only name the operations; `operations` has every decision."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Generic, Protocol, TypeVar, overload

from kconflict._concurrency import run_sync
from kconflict._transport.clients.choose import handle_for
from kconflict._writes.call import Call, Options
from kconflict._writes.operations import create, delete, update
from kconflict._writes.result import WriteResult
from kconflict._writes.tracebacks import without_locals

T = TypeVar("T")


class _LightkubeGet(Protocol):
    """lightkube's `get` is generic in its first argument, which `Callable[..., T]` would lose."""

    def __call__(self, res: Any, name: str) -> Any: ...


class _CustomObjectGet(Protocol):
    """The official client declares these to return `object`, but they return a dict."""

    def __call__(self, group: str, version: str, *args: Any, **kwargs: Any) -> Any: ...


@without_locals
class ObjectRef(Generic[T]):
    """One object, named by the call that you would use to read it, and the writes to it.

        web = ObjectRef(apps.read_namespaced_deployment, "web", "default")

    A ref holds no state and can be shared between threads. Every method takes these keywords:

    - `timeout`, `attempts`, `max_wait`: as for `retry_on_conflict`. `timeout` also covers the
      wait behind this process's other writes to the object, and bounds each request.
    - `uid`: write only to the object with this uid. The default is the uid that is read first.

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
    def __init__(self, read: _LightkubeGet, res: type[T], /, *args: Any, **kwargs: Any) -> None: ...
    @overload
    def __init__(self, read: Callable[..., T], /, *args: Any, **kwargs: Any) -> None: ...
    def __init__(self, read: Any, /, *args: Any, **kwargs: Any) -> None:
        self._handle = handle_for(read, args, kwargs, is_async=False)

    def update(
        self,
        mutate: Callable[[T], object],
        *,
        timeout: float | None = 30,
        attempts: int | None = None,
        max_wait: float = 1,
        uid: str | None = None,
    ) -> WriteResult[T]:
        """Read the object, run `mutate` on it, and patch the difference; again after a conflict.

        `mutate` edits its argument in place, or returns a new version of it.

        Raises:
            ValueError: `mutate` renamed the object, or edited a status that has a subresource.
            TypeError: `mutate` left something unserialisable, or returned an unrelated manifest.
        """
        call = Call(self._handle, Options(timeout, attempts, max_wait, uid))
        return run_sync(call.write(update.update(mutate)))

    def update_status(
        self,
        mutate: Callable[[T], object],
        *,
        timeout: float | None = 30,
        attempts: int | None = None,
        max_wait: float = 1,
        uid: str | None = None,
    ) -> WriteResult[T]:
        """Like `update`, through the status subresource.

        Raises:
            ValueError: `mutate` edited anything but the status, or there is no such subresource.
        """
        call = Call(self._handle, Options(timeout, attempts, max_wait, uid))
        return run_sync(call.write(update.update_status(mutate)))

    def create_or_update(
        self,
        mutate: Callable[[T], object],
        *,
        initial: T | Mapping[str, Any],
        timeout: float | None = 30,
        attempts: int | None = None,
        max_wait: float = 1,
        uid: str | None = None,
    ) -> WriteResult[T]:
        """Like `update`, but a missing object is created: from `initial`, edited by `mutate`.

        Without `uid`, a rival's create or delete makes it start over. With `uid` it never creates.

        Raises:
            ValueError: `initial` names another object.
        """
        call = Call(self._handle, Options(timeout, attempts, max_wait, uid))
        return run_sync(call.write(create.create_or_update(mutate, initial)))

    def add_finalizer(
        self,
        finalizer: str,
        *,
        timeout: float | None = 30,
        attempts: int | None = None,
        max_wait: float = 1,
        uid: str | None = None,
    ) -> WriteResult[T]:
        """Add the finalizer if it is missing. Once deletion has begun, that is the client's 422."""
        call = Call(self._handle, Options(timeout, attempts, max_wait, uid))
        return run_sync(call.write(update.set_finalizer(finalizer, present=True)))

    def remove_finalizer(
        self,
        finalizer: str,
        *,
        timeout: float | None = 30,
        attempts: int | None = None,
        max_wait: float = 1,
        uid: str | None = None,
    ) -> WriteResult[T | None]:
        """Remove the finalizer if it is there. A missing or re-created object gives `gone`."""
        call = Call(self._handle, Options(timeout, attempts, max_wait, uid))
        return run_sync(call.write(update.set_finalizer(finalizer, present=False)))

    def delete(
        self,
        *,
        only_if: Callable[[T], object] | None = None,
        timeout: float | None = 30,
        attempts: int | None = None,
        max_wait: float = 1,
        uid: str | None = None,
    ) -> WriteResult[T | None]:
        """Delete the very version that was read, if `only_if` holds for it; else `unchanged`.

        A missing or re-created object gives `gone`.
        """
        call = Call(self._handle, Options(timeout, attempts, max_wait, uid))
        return run_sync(call.write(delete.delete(only_if)))


@without_locals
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
    def __init__(self, read: _LightkubeGet, res: type[T], /, *args: Any, **kwargs: Any) -> None: ...
    @overload
    def __init__(self, read: Callable[..., Awaitable[T]], /, *args: Any, **kwargs: Any) -> None: ...
    def __init__(self, read: Any, /, *args: Any, **kwargs: Any) -> None:
        self._handle = handle_for(read, args, kwargs, is_async=True)

    async def update(
        self,
        mutate: Callable[[T], object],
        *,
        timeout: float | None = 30,
        attempts: int | None = None,
        max_wait: float = 1,
        uid: str | None = None,
    ) -> WriteResult[T]:
        """`ObjectRef.update`, awaited."""
        call = Call(self._handle, Options(timeout, attempts, max_wait, uid))
        return await call.write(update.update(mutate))

    async def update_status(
        self,
        mutate: Callable[[T], object],
        *,
        timeout: float | None = 30,
        attempts: int | None = None,
        max_wait: float = 1,
        uid: str | None = None,
    ) -> WriteResult[T]:
        """`ObjectRef.update_status`, awaited."""
        call = Call(self._handle, Options(timeout, attempts, max_wait, uid))
        return await call.write(update.update_status(mutate))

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
        call = Call(self._handle, Options(timeout, attempts, max_wait, uid))
        return await call.write(create.create_or_update(mutate, initial))

    async def add_finalizer(
        self,
        finalizer: str,
        *,
        timeout: float | None = 30,
        attempts: int | None = None,
        max_wait: float = 1,
        uid: str | None = None,
    ) -> WriteResult[T]:
        """`ObjectRef.add_finalizer`, awaited."""
        call = Call(self._handle, Options(timeout, attempts, max_wait, uid))
        return await call.write(update.set_finalizer(finalizer, present=True))

    async def remove_finalizer(
        self,
        finalizer: str,
        *,
        timeout: float | None = 30,
        attempts: int | None = None,
        max_wait: float = 1,
        uid: str | None = None,
    ) -> WriteResult[T | None]:
        """`ObjectRef.remove_finalizer`, awaited."""
        call = Call(self._handle, Options(timeout, attempts, max_wait, uid))
        return await call.write(update.set_finalizer(finalizer, present=False))

    async def delete(
        self,
        *,
        only_if: Callable[[T], object] | None = None,
        timeout: float | None = 30,
        attempts: int | None = None,
        max_wait: float = 1,
        uid: str | None = None,
    ) -> WriteResult[T | None]:
        """`ObjectRef.delete`, awaited."""
        call = Call(self._handle, Options(timeout, attempts, max_wait, uid))
        return await call.write(delete.delete(only_if))
