"""Put writers into the queue in a known order."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from tests.support.private import queue


def queued():
    return sum(map(len, list(queue._queues.values())))


async def until_queued(count):
    while queued() != count:
        await asyncio.sleep(0)


@contextmanager
def held(ref):
    """Another thread is inside a mutate for the length of the block."""
    entered, release = threading.Event(), threading.Event()
    with ThreadPoolExecutor() as pool:
        holder = pool.submit(ref.update, lambda obj: (entered.set(), release.wait()))
        entered.wait()
        try:
            yield
        finally:
            release.set()
        holder.result()
