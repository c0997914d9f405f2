"""A lock for state that the whole process shares."""

import os
import threading


class Lock:
    """Re-entrant, as a signal handler or a finalizer may log. Free again in a forked child."""

    def __init__(self) -> None:
        self._renew()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._renew)

    def _renew(self) -> None:
        self._inner = threading.RLock()

    def __enter__(self) -> None:
        self._inner.acquire()

    def __exit__(self, *exc_info: object) -> None:
        self._inner.release()
