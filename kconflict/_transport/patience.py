"""Repeat a request that has done nothing: one that met a 429, or a read that hung."""

import math
import time
from typing import Any

from kconflict._address import Address
from kconflict._concurrency import sleep
from kconflict._retry import Deadline
from kconflict._transport.answers import Meaning
from kconflict._transport.clients.base import Adapter, Request
from kconflict._transport.exchange import Exchange, exchange

_SHORTEST_REQUEST = 1.0
_LONGEST_REQUEST = 300.0
_LONGEST_FIRST_READ = 5.0
_SHORTEST_WAIT = 0.05  # Also after `Retry-After: 0`.


class Patience:
    """The requests of one call, within its deadline."""

    def __init__(self, adapter: Adapter, deadline: Deadline) -> None:
        self.adapter = adapter
        self.deadline = deadline
        self._waits = 0

    @property
    def timeout(self) -> float:
        """For a request that is not repeated."""
        return _bounded(self.deadline.remaining)

    @property
    def write_timeout(self) -> float:
        """All of the timeout, not what is left: cutting a write off makes its outcome unknown."""
        return _bounded(self.deadline.policy.timeout or math.inf)

    async def read(self, address: Address | None, path: str) -> Exchange:
        while await self.waited_out(done := await self._read(address, path)):
            pass
        return done

    async def write(
        self, address: Address, method: str, path: str, body: Any, **query: str
    ) -> Exchange:
        while await self.waited_out(
            done := await self.write_once(address, method, path, body, **query)
        ):
            pass
        return done

    async def write_once(
        self, address: Address, method: str, path: str, body: Any, **query: str
    ) -> Exchange:
        request = Request(method, path, self.write_timeout, body, query)
        return await exchange(self.adapter, address, request)

    async def waited_out(self, done: Exchange) -> bool:
        """Wait as long as a busy server asks. False if it does not, or if there is no time."""
        if done.meaning is not Meaning.WAIT:
            return False
        self._waits += 1
        seconds = self.deadline.allow_wait(max(done.retry_after, _SHORTEST_WAIT), self._waits)
        if seconds is not None:
            await sleep(seconds, is_async=self.adapter.is_async)
        return seconds is not None

    async def _read(self, address: Address | None, path: str) -> Exchange:
        """A connection can die silently. The client drops one that timed out, and takes another."""
        patience = min(self.deadline.remaining / 4, _LONGEST_FIRST_READ)
        while True:
            left = min(self.deadline.remaining, _LONGEST_REQUEST)
            is_last = left <= max(2 * patience, _SHORTEST_REQUEST)
            request = Request("GET", path, _bounded(left) if is_last else patience)
            began = time.monotonic()
            try:
                return await exchange(self.adapter, address, request)
            except Exception:
                if is_last or time.monotonic() - began < 0.9 * request.timeout:
                    raise
            patience *= 2  # Or the server is only slow.


def _bounded(seconds: float) -> float:
    """The timeout for a request that should have `seconds`."""
    return min(max(seconds, _SHORTEST_REQUEST), _LONGEST_REQUEST)
