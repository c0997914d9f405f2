"""How long a run of a check waits: until the program is idle, or has tried a write again.

A program is idle if kopf has nothing to do, and no thread or task of its own is running. One that
never sends a request, such as a metrics server, does not count while it rests where it did in the
first run. That run waits in full, and tests this rule: if the rule would have ended a wait before
the last write, every run waits in full.
"""

import asyncio
import threading
import time
import weakref
from collections import Counter
from contextlib import suppress
from types import FrameType

from kconflict import _stack
from kconflict.testing._activity import Activity
from kconflict.testing._blame import is_users

_RETRY_WITHIN = 5  # The seconds that a program has to come back to a write that was upset.
_LONGEST_IMPORT = 10  # A thread may also run a whole program by importing it.
# These threads work only while another one waits for them, or never for the program.
_HELPERS = (
    *(f"kconflict-{job}" for job in ("testing", "kopf", "follow-up", "guard", "log")),
    "Kr8sSyncRunnerThread",
)


class Idleness:
    """What one check has learnt about its program."""

    def __init__(self, activity: Activity) -> None:
        self._activity = activity
        self._is_knowable = True
        self._may_need_time = False  # A handler that fails may be waiting for something.
        self._resting: Counter[object] = Counter()  # The places at which threads and tasks rest.
        self._senders = weakref.WeakSet[object]()  # The threads and tasks that have sent a request.
        self._sent = 0
        self._earlier = set(threading.enumerate())
        activity.requests = activity.long_sleeps = activity.retries = 0

    def note_request(self) -> None:
        """Note that a client is about to send. This is called in the thread that sends."""
        self._sent += 1
        self._senders.add(threading.current_thread())
        with suppress(RuntimeError):  # This thread has no loop.
            self._senders.update(filter(None, [asyncio.current_task()]))

    def learn_from_wait(self, seconds: float, timeout: float) -> None:
        """Wait in full until it is quiet, and see whether a shorter wait would have been right."""
        seen: list[tuple[float, Counter[object]]] = []
        imports_end = time.monotonic() + _LONGEST_IMPORT

        def look() -> bool:
            now = time.monotonic()
            # A client imports its models on first use, which can take a thread seconds.
            if now < imports_end and "<frozen importlib" in str(list(self._threads().values())):
                self._activity.note("an import")
            if (running := self._running(seconds)) is not None:
                seen.append((now, running))
            return False

        self._activity.wait_until_quiet(seconds, timeout, look)
        self._resting |= self._running(seconds) or Counter()
        self._may_need_time |= self._activity.retries > 0
        last_write = self._activity.last_at
        # After a long sleep, as of a timer, the program does what a quicker run would not get to.
        if self._activity.long_sleeps or any(
            at < last_write and running <= self._resting for at, running in seen
        ):
            self._is_knowable = False

    def wait(self, seconds: float, timeout: float) -> None:
        """Wait until it is quiet, or until the program is known to write nothing for that long."""

        def is_idle() -> bool:
            running = self._running(seconds)
            return running is not None and running <= self._resting

        self._activity.needs_no_time = self._is_knowable and not self._may_need_time
        try:
            self._activity.wait_until_quiet(seconds, timeout, is_idle)
        finally:
            self._activity.needs_no_time = False

    def cannot_retry(self, seconds: float) -> bool:
        """Tell whether the program is idle, and has no thread at rest that might retry a write."""
        return self._running(seconds) == Counter()

    def _running(self, seconds: float) -> Counter[object] | None:
        """Return where the program's own threads and tasks are, or None if it may yet write."""
        activity = self._activity
        if not self._is_knowable or time.monotonic() < activity.server_settles_at:
            return None
        last_at, before, operators = activity.last_at, self._threads(), activity.operators.copy()
        running = before.copy()
        for background in operators:
            if (tasks := background(seconds)) is None:
                return None
            running |= tasks
        self._may_need_time |= bool(running)
        if senders := [place for one, place in running.items() if one in self._senders]:
            for place in senders:
                self._resting.pop(place, None)
            return None
        # A request that no client announced is from another process, or from a plain HTTP library.
        if activity.requests > self._sent and (running or not operators):
            return None
        is_still = self._threads() == before and activity.is_still_since(last_at)
        return Counter(running.values()) if is_still else None

    @_stack.gc_paused()
    def _threads(self) -> dict[object, object]:
        """Return the program's other threads, each with the lines at which it is."""
        found: dict[object, object] = {}
        stacks, waiting = _stack.of_threads(), Counter[object]()
        for thread in threading.enumerate():
            stack = stacks.get(thread.ident or 0, [])
            if thread is threading.current_thread() or thread.name.startswith(_HELPERS):
                continue
            if stack and _waits_for_a_job(stack[-1][0], waiting):
                continue
            lines = [(frame.f_code.co_filename, line) for frame, line in stack]
            # An older thread that only runs a library is none of the program's, unless it sends.
            is_new = thread not in self._earlier
            if is_new or thread in self._senders or any(is_users(file) for file, _ in lines):
                found[thread] = tuple(lines)
        return found


class Waiter:
    """Does all the waiting of one run."""

    def __init__(self, idleness: Idleness, *, is_first: bool, waits_for_retry: bool) -> None:
        self._idleness, self._is_first = idleness, is_first
        self._waits_for_retry = waits_for_retry
        self._retry_due: float | None = None
        self._retried = threading.Event()

    @property
    def expects_retry(self) -> bool:
        return self._retry_due is not None

    @property
    def was_retried(self) -> bool:
        return self._retried.is_set()

    def expect_retry(self) -> None:
        """Note that a write has been upset, so that the program may come back to it."""
        self._retry_due = time.monotonic() + _RETRY_WITHIN

    def note_retry(self) -> None:
        self._retried.set()

    def until_quiet(self, seconds: float, timeout: float) -> None:
        """Do the scenario's `wait_until_quiet`. A program that backs off is quiet, yet not done."""
        if self._is_first:
            self._idleness.learn_from_wait(seconds, timeout)
            return
        self._idleness.wait(seconds, timeout)
        if self._retry_due is None or self.was_retried or not self._waits_for_retry:
            return
        while (left := self._retry_due - time.monotonic()) > 0:
            if self._idleness.cannot_retry(left) or self._retried.wait(min(left, 0.1)):
                break
        if self.was_retried:
            self._idleness.wait(seconds, timeout)


def _waits_for_a_job(frame: FrameType, waiting: Counter[object]) -> bool:
    """Tell whether this is the innermost frame of an idle thread of a `ThreadPoolExecutor`.

    `waiting` counts those of each pool. If the pool has fewer to spare, one is about to wake up.
    """
    is_in_pool = frame.f_globals.get("__name__") == "concurrent.futures.thread"
    if not (is_in_pool and frame.f_code.co_name == "_worker"):
        return False
    waiting[pool := frame.f_locals["executor_reference"]()] += 1
    return not pool or (pool._work_queue.empty() and waiting[pool] <= pool._idle_semaphore._value)
