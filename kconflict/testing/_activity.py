"""Whether anything is still being written, for `wait_until_quiet`."""

import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from kconflict import _checks

_LONGEST_WRITE = 60
_ROUTINE = {
    "events",
    "events.events.k8s.io",
    "leases.coordination.k8s.io",
    # These are kopf's form of a lease.
    "clusterkopfpeerings.kopf.dev",
    "clusterkopfpeerings.zalando.org",
    "kopfpeerings.kopf.dev",
    "kopfpeerings.zalando.org",
}


def is_routine(resource: str) -> bool:
    """Whether a program goes on writing to this resource when its work is done."""
    return resource in _ROUTINE


class Activity:
    """This knows which writes and kopf handlers are under way, and when the last one ended."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._under_way: Counter[str] = Counter()
        self._ended_at: dict[str, float] = {}  # The keys of both say what it is, for the user.

    @contextmanager
    def during(self, what: str) -> Iterator[None]:
        with self._changed:
            self._under_way[what] += 1
        try:
            yield
        finally:
            with self._changed:
                self._under_way -= Counter([what])
                self._ended_at[what] = time.monotonic()
                self._changed.notify_all()

    def wait_until_idle(self) -> None:
        """Let a write end whose client did not wait for it, before the objects are looked at."""
        with self._changed:
            if not self._changed.wait_for(lambda: not self._under_way, _LONGEST_WRITE):
                raise TimeoutError(self._describe(_LONGEST_WRITE))

    def wait_until_quiet(self, seconds: float, timeout: float) -> None:
        _checks.seconds("seconds", seconds)
        _checks.seconds("timeout", timeout)
        if timeout < seconds:
            raise ValueError(f"timeout must be at least seconds, which is {seconds}.")
        # Time before the call does not count: the program may not have begun to react.
        began = time.monotonic()
        deadline = began + timeout
        with self._changed:
            while True:
                now = time.monotonic()
                self._ended_at = {k: at for k, at in self._ended_at.items() if at > now - seconds}
                quiet_at = max([began, *self._ended_at.values()]) + seconds
                if now >= quiet_at and not self._under_way:
                    return
                if now >= deadline:
                    raise TimeoutError(self._describe(timeout))
                self._changed.wait((deadline if self._under_way else min(quiet_at, deadline)) - now)

    def _describe(self, timeout: float) -> str:
        busy = sorted({*self._under_way, *self._ended_at})
        more = f" and {len(busy) - 10} more" if len(busy) > 10 else ""
        return (
            f"The server was not quiet within {timeout:g} s, because of {', '.join(busy[:10])}"
            f"{more}. Look for a handler that keeps failing, or a write that sets itself off again."
        )
