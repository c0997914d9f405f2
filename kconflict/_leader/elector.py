"""The two public electors, and the checks of their arguments."""

import inspect
import os
import socket
import uuid
from collections.abc import Awaitable, Callable
from typing import Any, ClassVar, Self, TypeVar

from kconflict import _validate
from kconflict._clients.base import BoundClient
from kconflict._clients.registry import bind_read, library_of, refuse_pending
from kconflict._concurrency import run_sync
from kconflict._leader.campaign import Campaign, Timings
from kconflict._leader.drivers import Driver, TaskDriver, ThreadDriver
from kconflict._leader.lease import Lease
from kconflict._leader.work import NO_ASYNC_FUNCTION, run

T = TypeVar("T")


class _Elector:
    """The base of both electors, with their arguments and every method that does not wait."""

    _is_async: ClassVar[bool]

    def __init__(
        self,
        coordination_api: Any,
        name: str,
        namespace: str,
        identity: str | None = None,
        lease_duration: float = 15,
        renew_deadline: float = 10,
        retry_period: float = 2,
        on_started: Callable[[], object] | None = None,
        on_stopped: Callable[[], object] | None = None,
    ) -> None:
        self._timings = _timings(lease_duration, renew_deadline, retry_period)
        self.identity = _new_identity() if identity is None else identity
        # Note which process generated the identity, as a forked child needs its own.
        self._named_in = os.getpid() if identity is None else None
        for label, value in (("identity", self.identity), ("name", name), ("namespace", namespace)):
            _validate.text(label, value)
        handle = _handle(coordination_api, name, namespace, is_async=self._is_async)
        self._adapter = handle.adapter
        self._address = run_sync(handle.locate(0))  # Locating a Lease sends no request.
        self._callbacks = {"on_started": on_started, "on_stopped": on_stopped}
        for label, callback in self._callbacks.items():
            _check_callback(label, callback, is_async=self._is_async)
        self._campaign: Campaign | None = None  # None until the block is entered.

    @property
    def is_leader(self) -> bool:
        """Whether this process leads now.

        It goes by the clock, so no hung request or blocked event loop can hold it. In a forked
        child it is false.
        """
        return self._campaign is not None and self._campaign.is_leader

    def resign(self) -> None:
        """Step down, release the Lease, and campaign again one `lease_duration` later.

        It returns at once, with `is_leader` false; the release waits for the callbacks and the
        work to stop. Call it from anywhere, a callback or a signal handler too. It does nothing
        unless this process leads.
        """
        if self._campaign is not None:
            self._campaign.terms.give_up(self._campaign.terms.current)

    def _open(self, driver: Driver) -> None:
        if self._campaign is not None:
            raise RuntimeError(f"Each {type(self).__name__} runs once. Make a new one.")
        if self._named_in not in (None, os.getpid()):
            self.identity = _new_identity()  # Otherwise all forked children would lead at once.
        address, timings = self._address, self._timings
        lease = Lease(self._adapter, address, self.identity, timings.lease_duration)
        fields = {"lease": f"{address.namespace}/{address.name}", "identity": self.identity}
        # Set first, as on_started may ask for is_leader before open() has returned.
        self._campaign = Campaign(driver, lease, timings, self._callbacks, fields)
        try:
            self._campaign.open()
        except BaseException:
            self._campaign = None
            raise

    def _opened(self) -> Campaign:
        if self._campaign is None:
            block = f"{'async ' * self._is_async}with {type(self).__name__}(...) as ...:"
            raise RuntimeError(f"Nothing is campaigning yet. Use `{block}`.")
        return self._campaign

    def _step_down(self) -> Campaign | None:
        """Stop leading, and return the campaign whose release to wait for.

        Returns None in a forked child, as the Lease is its parent's.
        """
        if self._campaign is None or self._campaign.driver.is_forked:
            return None
        self._campaign.step_down()
        return self._campaign


class LeaderElector(_Elector):
    """Holds a `coordination.k8s.io` Lease while it can, by client-go's protocol.

    It campaigns from the start of the `with` block, campaigns again after losing the lease, and
    releases it at the end. Failures are logged, not raised.

    Args:
        coordination_api: A `kubernetes.client.CoordinationV1Api`, or a `lightkube.Client`.
        name: The Lease's name.
        namespace: The Lease's namespace.
        identity: Unique to this process. The default is the host name and a random suffix.
        lease_duration: Seconds that the others wait after the last renewal they saw.
        renew_deadline: Seconds after its last renewal at which the leader steps down.
        retry_period: Seconds between two renewals, and between two looks by a standby.
        on_started: Called in a thread of its own when a term begins. It may block for as long as
            `is_leader` is true. If it raises, the elector resigns.
        on_stopped: Called likewise when a term ends. The release of the Lease waits for both
            callbacks, for up to `renew_deadline`.

    Attributes:
        identity: The name under which this process holds the Lease.

    Raises:
        ValueError: Not `lease_duration > renew_deadline > 1.2 * retry_period > 0`.
        TypeError: Another kind of client, or an async callback.
        RuntimeError: The elector is entered a second time, or can start no thread.
    """

    _is_async = False

    def wait_until_leader(self, timeout: float | None = None) -> bool:
        """Wait until this process leads. False if `timeout` passes or the block ends first.

        Raises:
            RuntimeError: The `with` block has not begun, so nothing is campaigning.
        """
        return run_sync(self._opened().wait_until_leader(timeout))

    def __enter__(self) -> Self:
        self._open(ThreadDriver())
        return self

    def __exit__(self, *exc_info: object) -> None:
        if campaign := self._step_down():
            run_sync(campaign.wait_until_released())


class AsyncLeaderElector(_Elector):
    """`LeaderElector` for asyncio, with the same options. Use it in `async with`.

    `coordination_api` is a `CoordinationV1Api` of `kubernetes.aio` or `kubernetes_asyncio`, or a
    `lightkube.AsyncClient`. The callbacks are async functions, each run in a task of its own. A
    plain function is called on the event loop, so it must not block.

    Attributes:
        identity: The name under which this process holds the Lease.
    """

    _is_async = True

    async def wait_until_leader(self, timeout: float | None = None) -> bool:
        """Wait until this process leads. False if `timeout` passes or the block ends first.

        Raises:
            RuntimeError: The `async with` block has not begun, so nothing is campaigning.
        """
        return await self._opened().wait_until_leader(timeout)

    async def run(self, work: Callable[[], Awaitable[T]]) -> T | None:
        """Run `work()` whenever this process leads, and return or raise what it does.

        When leadership is lost or resigned, `work` is cancelled, and the next term starts it anew.
        If `run` is cancelled, it cancels `work` once, and waits for it. The Lease is renewed until
        `work` has stopped, however long that takes.

        Returns:
            The result of `work`, or None if another task has ended the block before that.

        Raises:
            TypeError: `work` is no async function.
            RuntimeError: It is called outside the `async with` block.
        """
        refuse_pending(work, NO_ASYNC_FUNCTION)
        if not callable(work) or inspect.isasyncgenfunction(work):
            raise TypeError(NO_ASYNC_FUNCTION)
        campaign = self._opened()
        if campaign.terms.is_closed:
            raise RuntimeError("The campaign is over. Call run() inside the `async with` block.")
        return await run(campaign, work)

    async def __aenter__(self) -> Self:
        self._open(driver := TaskDriver())
        self._driver = driver
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        if campaign := self._step_down():
            await self._driver.close_after(campaign.wait_until_released)


def _new_identity() -> str:
    return f"{socket.gethostname()}_{uuid.uuid4()}"


def _handle(api: Any, name: str, namespace: str, *, is_async: bool) -> BoundClient:
    """Bind the user's client to the Lease, or raise an error that says which clients work."""
    try:
        read = library_of(api).lease_read(api)
        handle = bind_read(read, (name,), {"namespace": namespace}, is_async=is_async)
    except (AttributeError, TypeError):
        raise TypeError(
            "coordination_api must be a CoordinationV1Api or a lightkube client: a sync one for "
            "LeaderElector, an async one for AsyncLeaderElector. In tests, make one on "
            "kconflict.testing.FakeApiServer."
        ) from None
    if handle.adapter.dry_run:
        raise ValueError("coordination_api must not be set to dry_run: every replica would lead.")
    return handle


def _check_callback(name: str, callback: object, *, is_async: bool) -> None:
    if callback is not None:
        _validate.function(name, callback)
    if inspect.iscoroutinefunction(callback) and not is_async:
        raise TypeError(
            f"{name} runs in a thread, so it must be a plain def. For asyncio, use "
            "AsyncLeaderElector."
        )


def _timings(lease_duration: float, renew_deadline: float, retry_period: float) -> Timings:
    """Check the three durations against each other, as client-go does."""
    _validate.seconds("lease_duration", lease_duration)
    _validate.seconds("renew_deadline", renew_deadline)
    _validate.seconds("retry_period", retry_period)
    if lease_duration <= renew_deadline:
        raise ValueError(
            "lease_duration must be longer than renew_deadline, or a standby could start while "
            "the leader still runs."
        )
    if renew_deadline <= 1.2 * retry_period:
        raise ValueError(
            "renew_deadline must be more than 1.2 times retry_period, or the leader could not "
            "renew in time."
        )
    return Timings(lease_duration, renew_deadline, retry_period)
