"""What the program under test is still doing, for `wait_until_quiet`."""

import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager

from kconflict import _validate

_LONGEST_WRITE = 60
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
        time.sleep(0.01)
    return True


def is_from_a_wait(error: BaseException) -> bool:
    """Tell whether `wait_until_quiet` raised an error, whose message then quotes no object."""
    return any(
        frame.filename == __file__ for frame in traceback.extract_tb(error.__traceback__)[-1:]
    )


class Activity:
    """Knows which writes and kopf handlers are under way, and which handlers have failed."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        # The keys of these two are descriptions for the user, such as "the handler created".
        self._under_way: Counter[str] = Counter()
        self._ended_at: dict[str, float] = {}
        self._stuck: dict[Hashable, str] = {}
        # The exceptions of the handlers that kopf will not run again, by the handler's id.
        self.failed_handlers: dict[str, Exception] = {}
        # What `on.event` handlers raised at an object's latest event, by handler and object's uid.
        self.failed_events: dict[tuple[str, str], Exception] = {}

    @contextmanager
    def during(self, what: str) -> Iterator[None]:
        """Count the server as busy for the length of a block."""
        with self._changed:
            self._under_way[what] += 1
        try:
            yield
        finally:
            with self._changed:
                self._under_way -= Counter([what])
                self.note(what)

    def note(self, what: str) -> None:
        """Count the server as busy at this moment."""
        with self._changed:
            self._ended_at[what] = time.monotonic()
            self._changed.notify_all()

    def set_stuck(self, handler: Hashable, why: str | None) -> None:
        """Say why a handler will not finish, which ends any wait. None takes that back."""
        with self._changed:
            if why:
                self._stuck[handler] = why
                self._changed.notify_all()
            else:
                self._stuck.pop(handler, None)

    def wait_until_idle(self) -> None:
        """Wait for the writes that are under way, even if their clients have not."""
        with self._changed:
            if not self._changed.wait_for(lambda: not self._under_way, _LONGEST_WRITE):
                raise _not_quiet(_LONGEST_WRITE, self._under_way)

    def wait_until_quiet(self, seconds: float, timeout: float) -> None:
        _validate.seconds("seconds", seconds)
        _validate.seconds("timeout", timeout)
        # Time before the call does not count: the program may not have begun to react.
        began = time.monotonic()
        deadline = began + timeout
        with self._changed:
            while not self._stuck:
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
            raise TimeoutError(f"The server will not become quiet. {min(self._stuck.values())}")


def _not_quiet(timeout: float, busy: Iterable[str]) -> TimeoutError:
    names = sorted(busy)
    more = f" and {len(names) - 10} more" if len(names) > 10 else ""
    return TimeoutError(
        f"The server was not quiet within {timeout:g} s, because of {', '.join(names[:10])}"
        f"{more}. Look for a handler that keeps failing, or a write that sets itself off again."
    )
