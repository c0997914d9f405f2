"""Whether anything is still being written, for `wait_until_quiet`."""

import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator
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
                raise _not_quiet(_LONGEST_WRITE, self._under_way)

    def wait_until_quiet(self, seconds: float, timeout: float) -> None:
        _checks.seconds("seconds", seconds)
        _checks.seconds("timeout", timeout)
        # Time before the call does not count: the program may not have begun to react.
        began = time.monotonic()
        deadline = began + timeout
        with self._changed:
            while True:
                now = time.monotonic()
                since = max(began, now - seconds)
                recent = {what: at for what, at in self._ended_at.items() if at > since}
                quiet_at = max([began, *recent.values()]) + seconds
                if not (recent or self._under_way):
                    if now >= quiet_at:
                        return
                    self._changed.wait(quiet_at - now)
                elif now < deadline:
                    self._changed.wait(
                        min(seconds if self._under_way else quiet_at - now, deadline - now)
                    )
                else:
                    raise _not_quiet(timeout, {*self._under_way, *recent})


def _not_quiet(timeout: float, busy: Iterable[str]) -> TimeoutError:
    names = sorted(busy)
    more = f" and {len(names) - 10} more" if len(names) > 10 else ""
    return TimeoutError(
        f"The server was not quiet within {timeout:g} s, because of {', '.join(names[:10])}"
        f"{more}. Look for a handler that keeps failing, or a write that sets itself off again."
    )
