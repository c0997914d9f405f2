"""A program that clears up after a test process that was killed: janitor.py PARENT FOLDER.

It leads the process group that the servers join, and imports nothing of kconflict.
"""

import os
import shutil
import signal
import sys
import time


def main(parent: int, folder: str) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Whatever ends the test may send us one too.
    # The parent is polled, as a forked child of the test would keep a pipe open.
    while os.getppid() == parent:
        time.sleep(0.1)
    group = os.getpid()
    if os.fork():
        os.wait()
        return
    os.setsid()  # Leave the process group, so as to survive its end.
    os.killpg(group, signal.SIGKILL)
    time.sleep(0.1)  # A dying server may still be making a file.
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
