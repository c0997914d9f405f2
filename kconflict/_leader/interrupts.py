"""Keep a client from swallowing the exit that a signal handler raises in one of our requests.

Python runs a handler between any two steps of the main thread, and `sys.exit()` or Ctrl-C raises
right there. The clients are not written for that.
"""

import sys
import threading

from kconflict._stack import chained

EXITS = (KeyboardInterrupt, SystemExit)


def raise_swallowed_exit(error: BaseException) -> None:
    """If a client has turned an exit into `error`, raise that exit. Call it outside any `except`.

    For example, a half-open cancel scope of anyio raises a `RuntimeError` in the exit's place, and
    a task group wraps it.
    """
    if threading.current_thread() is not threading.main_thread():
        return
    # While asyncio.run cleans up after an exit, that exit is the context of every new error.
    under_way = list(chained(sys.exception()))
    for link in chained(error):
        if isinstance(link, EXITS) and link not in under_way:
            raise link from None
