"""A loopback HTTP server that can stream or drop an answer, and that stops at once."""

import gzip
import json
import re
import socket
import socketserver
import ssl
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from email.message import Message
from http.server import BaseHTTPRequestHandler
from typing import Any, NamedTuple, Self
from urllib.parse import parse_qsl

from kconflict.testing import _protobuf

_THREAD = "kconflict-testing"


class HttpRequest(NamedTuple):
    """A request whose body has been read in full."""

    method: str
    target: str  # The path with its query.
    headers: Message
    body: bytes = b""
    ends: tuple[tuple[str, int], ...] = ()  # The client's address and ours.
    is_over_tls: bool = False

    @property
    def path(self) -> str:
        return self.target.partition("?")[0]

    @property
    def query(self) -> dict[str, str]:
        return dict(parse_qsl(self.target.partition("?")[2]))

    @property
    def is_write(self) -> bool:
        if self.method == "DELETE" and re.search(rb'"dryRun":\s*\[\s*"', self.body):
            return False
        return self.method in ("POST", "PUT", "PATCH", "DELETE") and "dryRun" not in self.query

    @property
    def is_watch(self) -> bool:
        return self.query.get("watch", "").lower() in ("true", "1")

    @property
    def is_kopfs(self) -> bool:
        return self.headers.get("User-Agent", "").startswith("kopf/")

    @property
    def name_in_body(self) -> str:
        """The name of the object that a create asks for, or an empty string."""
        return str(_metadata_in(self.body).get("name") or "")

    @property
    def selected_name(self) -> str:
        """The one name that a list is narrowed to, which is how kr8s reads an object."""
        match = re.fullmatch(r"metadata\.name==?([^,]+)", self.query.get("fieldSelector", ""))
        return match[1] if match else ""

    @property
    def has_version(self) -> bool:
        """Whether a PUT or a PATCH says which resourceVersion it is meant for."""
        if self.headers.get_content_type() == "application/json-patch+json":
            return b'"/metadata/resourceVersion"' in self.body
        return bool(_metadata_in(self.body).get("resourceVersion"))


class HttpResponse(NamedTuple):
    """An answer, whose body is either whole or still arriving in chunks."""

    code: int
    headers: Sequence[tuple[str, str]]
    body: bytes | Iterator[bytes]
    abort: Callable[[], None] | None = None  # Ends the body of a watch.
    is_lost: bool = False  # The client is hung up on, and never gets it.

    @classmethod
    def of(cls, code: int, document: Any, *headers: tuple[str, str]) -> Self:
        content = json.dumps(document, separators=(",", ":")).encode()
        return cls(code, [("Content-Type", "application/json"), *headers], content)

    def read(self) -> bytes:
        return self.body if isinstance(self.body, bytes) else b"".join(self.body)

    def whole(self) -> Self:
        """Return this answer with all of its body read."""
        return self._replace(body=self.read())

    @property
    def metadata(self) -> dict[str, Any]:
        """The metadata of the object in a whole answer. It is empty if there is none."""
        is_compressed = ("Content-Encoding", "gzip") in self.headers
        return _metadata_in(gzip.decompress(self.read()) if is_compressed else self.read())


def _metadata_in(content: bytes) -> dict[str, Any]:
    with suppress(LookupError, TypeError, ValueError):
        if content.startswith(_protobuf.PREFIX):
            return _protobuf.metadata_in(content)
        return dict(json.loads(content)["metadata"])
    return {}


Send = Callable[[HttpRequest], HttpResponse]


class Backdoor(NamedTuple):
    """Makes the test tools' own requests, which meet no fault and leave no record."""

    send: Send
    agent: str  # The User-Agent, after which the server names the field manager.

    def ask(self, method: str, path: str, body: object = None) -> tuple[int, dict[str, Any]]:
        """Send a request, and return the code and the JSON of its answer. PATCH merges."""
        headers = Message()
        headers["Content-Type"] = f"application/{'merge-patch+' if method == 'PATCH' else ''}json"
        headers["User-Agent"] = self.agent
        content = b"" if body is None else json.dumps(body).encode()
        response = self.send(HttpRequest(method, path, headers, content))
        answer = response.read()
        return response.code, json.loads(answer) if answer.startswith(b"{") else {}


def blamed_fields(status: dict[str, Any]) -> str:
    """Name the fields that a Status objects to. Its message can quote values, so is not shown."""
    message = status.get("message", "")
    # A refused patch is quoted in full first, in which any quote of its own is escaped.
    unknown = re.findall(r'(?<!\\)unknown field "([^"\\]+)"', message)
    fields = {cause.get("field") for cause in status.get("details", {}).get("causes", ())}
    fields |= set(re.findall(r"into Go struct field \w*\.?(\S+) of type", message)[-1:])
    said = "".join(f" There is no field {field}." for field in dict.fromkeys(unknown))
    return said + "".join(f" Check {field}." for field in sorted(filter(None, fields - {"patch"})))


class _ConnectionHandler(BaseHTTPRequestHandler):
    """Reads the requests of one connection, and writes the answers that `respond` gives."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: "HttpServer"

    def _serve(self) -> None:
        ends = (self.client_address, self.connection.getsockname())
        is_over_tls = isinstance(self.connection, ssl.SSLSocket)
        body = self._body()
        request = HttpRequest(self.command, self.path, self.headers, body, ends, is_over_tls)
        response = self.server.respond(request)
        if response.is_lost:
            raise ConnectionAbortedError
        self.send_response(response.code)
        for header in response.headers:
            self.send_header(*header)
        if self.command == "HEAD":
            self.end_headers()
        elif isinstance(response.body, bytes):
            self.send_header("Content-Length", str(len(response.body)))
            self.end_headers()
            self.wfile.write(response.body)
        else:
            if response.abort:
                threading.Thread(
                    target=self._on_hang_up, args=[response.abort], name=_THREAD, daemon=True
                ).start()
            self._stream(response.body)

    do_GET = do_HEAD = do_OPTIONS = do_POST = do_PUT = do_PATCH = do_DELETE = _serve

    def _body(self) -> bytes:
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length") or 0))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:size]
        self.rfile.readline()
        return body

    def _stream(self, chunks: Iterator[bytes]) -> None:
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for chunk in chunks:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
        self.wfile.write(b"0\r\n\r\n")

    def _on_hang_up(self, abort: Callable[[], None]) -> None:
        """End a watch when its client hangs up. An idle one writes nothing, and would not notice.

        The next request wakes this too, but by then the watch is over and `abort` does nothing.
        """
        with suppress(OSError):
            socket.socket.recv(self.connection, 1, socket.MSG_PEEK)  # TLS has no way to peek.
        abort()

    def handle(self) -> None:
        threading.current_thread().name = _THREAD
        with suppress(ConnectionError, ssl.SSLError):
            super().handle()

    def log_message(self, format: str, *args: Any) -> None:
        pass


class HttpServer(socketserver.ThreadingTCPServer):
    """Serves on a free loopback port from the moment it is made, until `stop`."""

    daemon_threads = True
    request_queue_size = 256

    def __init__(self, respond: Send, tls: ssl.SSLContext | None = None) -> None:
        super().__init__(("127.0.0.1", 0), _ConnectionHandler)
        if tls:
            # Each handshake is left to its connection's thread, so that it holds up no other.
            self.socket = tls.wrap_socket(
                self.socket, server_side=True, do_handshake_on_connect=False
            )
        self.respond = respond
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_address[1]}"
        self._connections: set[Any] = set()
        threading.Thread(target=self.serve_forever, args=(0.02,), name=_THREAD, daemon=True).start()

    def process_request(self, request: Any, client_address: Any) -> None:
        self._connections.add(request)
        super().process_request(request, client_address)

    def shutdown_request(self, request: Any) -> None:
        self._connections.discard(request)
        super().shutdown_request(request)

    def stop(self) -> None:
        self.shutdown()
        # A kept-alive connection would go on being served.
        for connection in self._connections.copy():
            with suppress(OSError):
                hang_up(connection)
        self.server_close()


def hang_up(connection: socket.socket) -> None:
    """End a connection beneath TLS, whose own shutdown is not safe while another thread reads."""
    socket.socket.shutdown(connection, socket.SHUT_RDWR)
