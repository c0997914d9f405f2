"""A loopback HTTP relay in front of the real API server, which fails on order."""

import http.client
import json
import socket
import socketserver
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from typing import NamedTuple

from tests.support.helpers import free_port, write_kubeconfig

_HOP_HEADERS = {"connection", "content-length", "transfer-encoding", "host", "accept-encoding"}


class Canned(NamedTuple):
    """An answer that the relay gives by itself."""

    code: int
    headers: tuple = ()
    message: str = "canned"


def busy(seconds=0):
    """As API Priority and Fairness answers."""
    return Canned(
        429, (("Retry-After", str(seconds)),), "Too many requests, please try again later."
    )


class Relay:
    """A fault is one of these, a `Canned` answer, or a function to run before passing it on.

    `drop`, `hang`, `503`: the server gets the request, and then its answer is spoilt.
    `cut`, `freeze`: the server never gets it; the connection is closed, or left hanging.
    """

    def __init__(self, plane):
        self.plane = plane
        self.requests = []
        self.sent = []  # The headers and body of each write.
        self.choose_fault = lambda method, path: None
        self.watches_silent = False
        self.closed = threading.Event()
        self.connections = set()
        self._once = []
        self._outage = None
        self._lock = threading.Lock()
        self._port = free_port()
        self.url = f"http://127.0.0.1:{self._port}"
        self.kubeconfig = write_kubeconfig(
            plane.folder / f"relay-{self._port}", self.url, plane.token
        )

    def __enter__(self):
        self._listen()
        return self

    def __exit__(self, *exc_info):
        self.closed.set()
        self._stop_listening()

    def once(self, method, fault):
        self._once.append((method, fault))

    def begin_outage(self, fault):
        """Apply `fault` to every request. `refuse` closes the port."""
        self._outage = fault
        if fault == "refuse":
            self._stop_listening()

    def end_outage(self):
        if self._outage == "refuse":
            self._listen()
        self._outage = None

    @property
    def writes(self):
        return [request for request in self.requests if request[0] != "GET"]

    def fault_for(self, method, path):
        with self._lock:
            self.requests.append((method, path))
            for entry in self._once:
                if entry[0] == method:
                    self._once.remove(entry)
                    return entry[1]
            return self._outage or self.choose_fault(method, path)

    def _listen(self):
        self._server = _Server(("127.0.0.1", self._port), _Handler)
        self._server.relay = self
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def _stop_listening(self):
        self._server.shutdown()
        self._server.server_close()
        for connection in self.connections.copy():
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 256


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.relay = self.server.relay
        self.upstream = self.relay.plane.connect()
        self.relay.connections.add(self.connection)
        with suppress(OSError, http.client.HTTPException):
            super().handle()
        self.relay.connections.discard(self.connection)
        self.upstream.close()

    def _serve(self):
        body = self.rfile.read(int(self.headers.get("Content-Length") or 0))
        fault = self.relay.fault_for(self.command, self.path)
        if self.command != "GET":
            self.relay.sent.append((self.headers, body))
        if isinstance(fault, Canned):
            status = {
                "kind": "Status",
                "metadata": {},
                "code": fault.code,
                "message": fault.message,
            }
            headers = [("Content-Type", "application/json"), *fault.headers]
            return self._answer(fault.code, headers, json.dumps(status).encode())
        if callable(fault):
            fault()
        if fault not in ("cut", "freeze", "refuse"):
            headers = {"Authorization": f"Bearer {self.relay.plane.token}"}
            headers |= {
                k.title(): v for k, v in self.headers.items() if k.lower() not in _HOP_HEADERS
            }
            self.upstream.request(self.command, self.path, body, headers)
            response = self.upstream.getresponse()
            if "watch=true" in self.path.lower() and fault is None:
                return self._stream(response)
            content = response.read()
            if fault == "503":
                return self._answer(503, [("Content-Type", "text/plain")], b"upstream reset")
            if fault not in ("drop", "hang"):
                return self._answer(response.status, response.getheaders(), content)
        if fault in ("hang", "freeze"):
            self.relay.closed.wait()
        self.close_connection = True
        return None

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = _serve

    def _head(self, status, headers, framing):
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in _HOP_HEADERS:
                self.send_header(name, value)
        self.send_header(*framing)
        self.end_headers()

    def _answer(self, status, headers, content):
        self._head(status, headers, ("Content-Length", len(content)))
        self.wfile.write(content)

    def _stream(self, response):
        self._head(response.status, response.getheaders(), ("Transfer-Encoding", "chunked"))
        # So that this thread ends with the relay, and not at the watch's next event.
        self.relay.connections.add(self.upstream.sock)
        while True:
            chunk = response.read1(65536)
            if self.relay.watches_silent:
                self.relay.closed.wait()
            self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
            if not chunk:
                return

    def log_message(self, *args):
        pass
