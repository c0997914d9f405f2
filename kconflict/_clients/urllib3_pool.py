"""Have urllib3 send a write as we spell it, once, and retry no read past its deadline."""

import math
import time
from typing import Any, Self

import urllib3

from kconflict._clients.base import Request


class _RetryUntil(urllib3.Retry):
    """These are the user's retry settings, but they end at a deadline."""

    deadline = math.inf

    def is_retry(self, method: str, status_code: int, has_retry_after: bool = False) -> bool:
        # The caller waits out a 429, alike for every client.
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
    """urllib3 clones the timeout for each try. Each clone gets the time that is left."""

    def __init__(self, deadline: float) -> None:
        super().__init__(total=max(deadline - time.monotonic(), 0.001))
        self._deadline = deadline

    def clone(self) -> urllib3.Timeout:
        return _TimeoutUntil(self._deadline)


class BoundedPool:
    """This stands in for a PoolManager during one request."""

    def __init__(self, pool: urllib3.PoolManager, request: Request) -> None:
        self._pool = pool
        self._deadline = time.monotonic() + request.timeout
        self._request = request
        self.response: Any = None

    def request(self, method: str, url: str, **options: Any) -> Any:
        request = self._request
        # A resent write would conflict with itself, and the retry would apply it a second time.
        options["retries"] = self._read_retries() if request.is_read and request.resend else False
        options["timeout"] = _TimeoutUntil(self._deadline)
        options["headers"] = request.over(options["headers"])
        if not request.is_read:
            options.update(body=request.content, redirect=False)
        self.response = self._pool.request(method, url, **options)
        return self.response

    def _read_retries(self) -> urllib3.Retry:
        retries = _RetryUntil()
        vars(retries).update(
            vars(urllib3.Retry.from_int(self._pool.connection_pool_kw.get("retries")))
        )
        retries.deadline, retries.raise_on_status = self._deadline, False
        return retries
