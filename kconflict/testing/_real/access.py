"""Who may use `server.url` as an admin without the token: those who could read it anyway."""

import os
import socket
import sys
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from kconflict.testing._http import HttpRequest

_ESTABLISHED = "01"


def is_trusted(request: HttpRequest) -> bool:
    """Tell whether a request that has no token is known to come from the user who runs the test."""
    # The kubeconfig's address is a cluster like any other. Only Linux tells whose a connection is.
    if request.is_over_tls or sys.platform != "linux" or _is_from_a_web_page(request):
        return False
    with suppress(OSError):
        # The table can skip a row while it changes.
        return any(_is_our_users(request) for _ in range(3))
    return False


def _is_from_a_web_page(request: HttpRequest) -> bool:
    """Tell whether a browser sent a request. It runs as our user, but for any web site."""
    # A site that has pointed its own name at loopback shows in Host.
    host = urlsplit(f"//{request.headers.get('Host', '')}").hostname
    is_marked = "Origin" in request.headers or "Sec-Fetch-Site" in request.headers
    return is_marked or host not in ("127.0.0.1", "localhost")


def _is_our_users(request: HttpRequest) -> bool:
    # The row of a closed socket says uid 0, whoever had it.
    wanted = [*(_spelt(*end) for end in request.ends), _ESTABLISHED]
    rows = map(str.split, Path("/proc/net/tcp").read_text().splitlines())
    return any(row[1:4] == wanted and int(row[7]) == os.geteuid() for row in rows)


def _spelt(host: str, port: int) -> str:
    return f"{int.from_bytes(socket.inet_aton(host), sys.byteorder):08X}:{port:04X}"
