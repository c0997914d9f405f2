"""What the program under test is still doing, for `wait_until_quiet`."""

import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from kconflict import _validate
from kconflict.testing._handlers import HandlerLog

POLL = 0.005
_LONGEST_WRITE = 60
_LONGEST_LAG = 5
_ROUTINE = {
    "events",
    "events.events.k8s.io",
    "leases.coordination.k8s.io",
    # kopf's form of a lease.
    "clusterkopfpeerings.kopf.dev",
    "clusterkopfpeerings.zalando.org",
    "kopfpeerings.kopf.dev",
    "kopfpeerings.zalando.org",
}


def is_routine(resource: str) -> bool:
    """Tell whether a program goes on writing to this resource when its work is done."""
    return resource in _ROUTINE


def holds_within(seconds: float, condition: Callable[[], bool]) -> bool:
    """Poll a condition until it holds, and tell whether that was in time."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(POLL)
    return True


def is_from_a_wait(error: BaseException) -> bool:
    """Tell whether `wait_until_quiet` raised an error, whose message then quotes no object."""
    innermost = traceback.extract_tb(error.__traceback__)[-1:]
    return any(frame.filename == __file__ for frame in innermost)


class Activity:
    """Knows which writes and kopf handlers are under way, and which handlers have failed."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        # The keys of these two are descriptions for the user, such as "the handler created".
        self._under_way: Counter[str] = Counter()
        self._ended_at: dict[str, float] = {}
        self.stuck: dict[tuple[object, ...], str] = {}  # Why a handler will not finish.
        self.last_at = 0.0  # When the latest write or handler ended.
        self.server_settles_at = 0.0  # Until then, it may be acting on a write by itself.
        self.requests = 0  # How many have come, but for kopf's own.
        self.long_sleeps = 0  # How often kopf has slept through a delay that was not hurried.
        self.retries = 0  # How often a handler has failed, to be run again soon.
        self.needs_no_time = False  # A handler that fails would gain nothing by a delay.
        # For each operator that is running, `KopfLoop.background`.
        self.operators: list[Callable[[float], dict[object, object] | None]] = []
        self.handlers = HandlerLog()

    @contextmanager
    def during(self, what: str, resource: str) -> Iterator[None]:
        """Count the server as busy for a block of work on a resource, unless that is routine."""
        if is_routine(resource):
            yield
            return
        with self._lock:
            self._under_way[what] += 1
        try:
            yield
        finally:
            with self._lock:
                self._under_way -= Counter([what])
                self.note(what)

    def note(self, what: str) -> None:
        """Count the server as busy at this moment."""
        with self._lock:
            self._ended_at[what] = self.last_at = time.monotonic()

    def wait_until_idle(self) -> None:
        """Wait for the writes that are under way, even if their clients have not."""
        if not holds_within(_LONGEST_WRITE, lambda: not self._under_way):
            raise _not_quiet(_LONGEST_WRITE, self._under_way.copy())

    def wait_until_quiet(
        self, seconds: float, timeout: float, is_idle: Callable[[], bool] = lambda: False
    ) -> None:
        """Wait until nothing has happened for `seconds`, or until `is_idle` says nothing will."""
        _validate.seconds("seconds", seconds)
        _validate.seconds("timeout", timeout)
        # Time before the call does not count: the program may not have begun to react.
        began = time.monotonic()
        while True:
            with self._lock:
                if stuck := self.stuck.copy().values():
                    raise TimeoutError(f"The server will not become quiet. {min(stuck)}")
                now, last_at, under_way = time.monotonic(), self.last_at, list(self._under_way)
                since = max(began, now - seconds)
                busy = {*under_way, *(what for what, at in self._ended_at.items() if at > since)}
            overdue = now - max(began, last_at) - seconds
            if not busy and overdue >= 0:
                # On a loaded machine, kopf may not have got round to an event yet.
                is_behind = any(look(0) is None for look in self.operators.copy())
                if overdue > _LONGEST_LAG or (not is_behind and self.is_still_since(last_at)):
                    return
            elif not under_way and is_idle():
                return
            if busy and now >= began + timeout:
                raise _not_quiet(timeout, busy)
            time.sleep(min(max(POLL, (now - max(began, last_at)) / 4), 0.05))

    def is_still_since(self, last_at: float) -> bool:
        """Tell whether nothing has begun or ended since `last_at` had this value."""
        with self._lock:
            return not (self._under_way or self.stuck) and self.last_at == last_at


def _not_quiet(timeout: float, busy: Iterable[str]) -> TimeoutError:
    names = sorted(busy)
    more = f" and {len(names) - 10} more" if len(names) > 10 else ""
    return TimeoutError(
        f"The server was not quiet within {timeout:g} s, because of {', '.join(names[:10])}"
        f"{more}. Look for a handler that keeps failing, or a write that sets itself off again."
    )
