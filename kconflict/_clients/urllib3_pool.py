"""Make urllib3 send a write exactly once, with our bytes, and end a read's retries in time."""

import math
import time
from typing import Any, Self

import urllib3

from kconflict._clients.base import Request


class _RetryUntil(urllib3.Retry):
    """The user's retry settings, cut off at a deadline."""

    deadline = math.inf

    def is_retry(self, method: str, status_code: int, has_retry_after: bool = False) -> bool:
        # Leave a 429 to the `Requester`, which waits it out in the same way for every client.
        return status_code != 429 and super().is_retry(method, status_code, has_retry_after)

    def new(self, **changes: Any) -> Self:
        successor = super().new(**changes)
        successor.deadline = self.deadline
        return successor

    def is_exhausted(self) -> bool:
        return super().is_exhausted() or self._remaining() <= 0

    def get_backoff_time(self) -> float:
        return min(super().get_backoff_time(), self._remaining())

    def parse_retry_after(self, retry_after: str) -> float:
        return min(super().parse_retry_after(retry_after), self._remaining())

    def _remaining(self) -> float:
        return max(0, self.deadline - time.monotonic())


class _TimeoutUntil(urllib3.Timeout):
    """A timeout that ends at a deadline. urllib3 clones it for each try, with the time left."""

    def __init__(self, deadline: float) -> None:
        super().__init__(total=max(deadline - time.monotonic(), 0.001))
        self._deadline = deadline

    def clone(self) -> urllib3.Timeout:
        return _TimeoutUntil(self._deadline)


class BoundedPool:
    """Replaces a client's PoolManager for one request, to set its body, retries and timeout."""

    def __init__(self, pool: urllib3.PoolManager, request: Request) -> None:
        self._pool = pool
        self._deadline = time.monotonic() + request.timeout
        self._request = request
        self.response: Any = None

    def request(self, method: str, url: str, **options: Any) -> Any:
        request = self._request
        # Never resend a write: it would conflict with itself, and our retry would apply it again.
        options["retries"] = self._read_retries() if request.is_read and request.resend else False
        options["timeout"] = _TimeoutUntil(self._deadline)
        options["headers"] = request.over(options["headers"])
        if not request.is_read:
            options.update(body=request.content, redirect=False)
        self.response = self._pool.request(method, url, **options)
        return self.response

    def _read_retries(self) -> urllib3.Retry:
        users = urllib3.Retry.from_int(self._pool.connection_pool_kw.get("retries"))
        retries = _RetryUntil()
        vars(retries).update(vars(users))
        retries.deadline, retries.raise_on_status = self._deadline, False
        return retries
