"""Keep urllib3 from resending a write, or from retrying a read past the deadline."""

import math
import time
from typing import Any, Self

import urllib3

from kconflict._transport.clients.base import Request


class _RetryUntil(urllib3.Retry):
    """The user's retry settings, which end at a deadline."""

    deadline = math.inf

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
    """urllib3 clones the timeout for each try. Each clone gets the time that is left."""

    def __init__(self, deadline: float) -> None:
        super().__init__(total=max(deadline - time.monotonic(), 0.001))
        self._deadline = deadline

    def clone(self) -> urllib3.Timeout:
        return _TimeoutUntil(self._deadline)


class BoundedPool:
    """Stands in for a PoolManager during one request."""

    def __init__(self, pool: urllib3.PoolManager, request: Request) -> None:
        self._pool = pool
        self._deadline = time.monotonic() + request.timeout
        self._resend = request.resend

    def request(self, method: str, url: str, **options: Any) -> Any:
        # A resent write would conflict with itself, and the retry would apply it a second time.
        options["retries"] = self._read_retries() if method == "GET" and self._resend else False
        options["timeout"] = _TimeoutUntil(self._deadline)
        return self._pool.request(method, url, **options)

    def _read_retries(self) -> urllib3.Retry:
        retries = _RetryUntil()
        vars(retries).update(
            vars(urllib3.Retry.from_int(self._pool.connection_pool_kw.get("retries")))
        )
        retries.deadline = self._deadline
        return retries
