"""A child process whose output a test reads while it runs."""

import json
import os
import subprocess
import sys
import threading
from pathlib import Path

from tests.support.helpers import eventually

ROOT = Path(__file__).parents[2]
# Unbuffered, print() writes each argument by itself, and another thread's line can come between.
WHOLE_LINES = "import sys; sys.stdout.reconfigure(line_buffering=True, write_through=False)\n"


def python(code, **environment):
    return Process(sys.executable, "-c", WHOLE_LINES + code, **environment)


class Process:
    def __init__(self, *command, **environment):
        self.lines = []
        self.popen = subprocess.Popen(
            [str(word) for word in command],
            env={**os.environ, "PYTHONUNBUFFERED": "1", **environment},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def __enter__(self):
        return self

    def __exit__(self, error_type, *exc_info):
        self.kill()
        if error_type:
            print(*self.lines, sep="\n")

    def _read(self):
        with self.popen.stdout:
            for line in self.popen.stdout:
                self.lines.append(line.rstrip("\n"))

    @property
    def events(self):
        """The lines that are JSON."""
        return [json.loads(line) for line in self.lines if line.startswith('{"')]

    def saying(self, text):
        return [line for line in self.lines if text in line]

    def wait_for(self, text, count=1):
        eventually(lambda: len(self.saying(text)) >= count, what=repr(text))

    def terminate(self):
        self.popen.terminate()
        return self._ended()

    def kill(self):
        self.popen.kill()
        return self._ended()

    def _ended(self):
        code = self.popen.wait()
        self._reader.join()
        return code
