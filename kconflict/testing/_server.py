"""The fake API server: routing, and the faults that a test can order."""

import json
import threading
from typing import Any, NamedTuple, Self
from urllib.parse import parse_qsl, urlsplit

from kconflict import _checks
from kconflict._json.encode import Json
from kconflict.testing import _statuses
from kconflict.testing._address import Address
from kconflict.testing._fake.patches import apply_patch
from kconflict.testing._fake.selectors import selector
from kconflict.testing._fake.store import Store
from kconflict.testing._http import JsonServer

_VERSION = {"major": "1", "minor": "34", "gitVersion": "v1.34.0"}


class RecordedRequest(NamedTuple):
    """One request that a `FakeApiServer` served.

    Attributes:
        method: Such as `"PATCH"`.
        path: Without the query.
        status: The HTTP status, also where the answer was then dropped.
    """

    method: str
    path: str
    status: int


class FakeApiServer:
    """An in-memory Kubernetes API server on loopback, for the length of a `with` block.

    It serves create, get, list, replace, patch and delete for any resource, with the real rules
    for resourceVersion, uid, finalizers and `/status`. What it does not model gets a 501.

    Attributes:
        requests: Every request so far, in order.

    Raises:
        RuntimeError: `url` or `api_client()` is used outside the block.
    """

    def __init__(self) -> None:
        self.requests: list[RecordedRequest] = []
        self._store = Store()
        self._lock = threading.Lock()
        self._conflicts = 0
        self._answers_to_lose = 0
        self._http: JsonServer | None = None

    def __enter__(self) -> Self:
        if self._http is not None:
            raise RuntimeError("This FakeApiServer is running already.")
        self._http = JsonServer(self._respond)
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self._http is not None:
            self._http.stop()
            self._http = None

    @property
    def url(self) -> str:
        """The base URL, for any client."""
        if self._http is None:
            raise RuntimeError("The server is not running. Use `with FakeApiServer() as server:`.")
        return f"http://127.0.0.1:{self._http.server_address[1]}"

    def api_client(self) -> Any:
        """A new `kubernetes.client.ApiClient` that reaches this server and nothing else."""
        from kubernetes import client

        configuration = client.Configuration(host=self.url)
        configuration.proxy = None  # Newer clients take one from the environment.
        configuration.connection_pool_maxsize = 64
        return client.ApiClient(configuration)

    def conflict_next(self, count: int = 1) -> None:
        """Let a rival in before each of the next `count` writes to an existing object.

        The rival only moves the resourceVersion, so a write that carries none still succeeds.
        This replaces an earlier count.

        Raises:
            TypeError, ValueError: `count` is not a whole number of 0 or more.
        """
        _checks.count("count", count, least=0)
        with self._lock:
            self._conflicts = count

    def lose_next_response(self) -> None:
        """Close the connection in place of the answer to the next write that commits."""
        with self._lock:
            self._answers_to_lose += 1

    def _respond(
        self, method: str, url: str, content_type: str, body: bytes
    ) -> tuple[int, Json] | None:
        parts = urlsplit(url)
        with self._lock:
            try:
                query = dict(parse_qsl(parts.query))
                answer = self._serve(
                    method, parts.path, query, content_type, _decode(content_type, body)
                )
                code = 201 if method == "POST" else 200
            except _statuses.Failure as failure:
                code, answer = failure.code, failure.body
            except (AttributeError, TypeError):
                code, answer = 400, _statuses.bad_request("the object has the wrong shape").body
            self.requests.append(RecordedRequest(method, parts.path, code))
            if method != "GET" and code < 300 and self._answers_to_lose:
                self._answers_to_lose -= 1
                return None
        return code, answer

    def _serve(
        self, method: str, path: str, query: dict[str, str], content_type: str, body: Any
    ) -> Json:
        if path.rstrip("/") == "/version":  # kr8s asks before anything else.
            return _VERSION
        at, store = _address(path), self._store
        options = query | (body if method == "DELETE" and isinstance(body, dict) else {})
        _refuse_unmodelled(options)
        if not at.name:
            if method == "GET":
                return store.list(at, selector(query))
            if method == "POST":
                return store.create(at, body)
        elif method == "GET":
            return store.get(at)
        elif method in ("PUT", "PATCH") or (method == "DELETE" and not at.subresource):
            if self._conflicts and at in store:
                self._conflicts -= 1
                store.touch(at)
            if method == "PUT":
                return store.replace(at, body)
            if method == "PATCH":
                return store.update(at, apply_patch(at, store.get(at), content_type, body))
            return store.delete(at, options)
        raise _statuses.not_modelled(f"{method} on this path")


def _address(path: str) -> Address:
    at = Address.parse(path)
    if at is None:
        raise _statuses.not_modelled("discovery, or any other path that names no resource")
    if at.subresource not in ("", "status"):
        raise _statuses.not_modelled(f"the /{at.subresource} subresource")
    if at.subresource and not at.has_status:
        raise _statuses.no_such_path()
    return at


def _decode(content_type: str, body: bytes) -> Any:
    if content_type.startswith("application/apply-patch"):
        raise _statuses.not_modelled("server-side apply")
    try:
        return json.loads(body) if body else None
    except ValueError:
        raise _statuses.bad_request("the request body is not JSON") from None


def _refuse_unmodelled(options: Json) -> None:
    if options.get("watch", "").lower() in ("true", "1"):
        raise _statuses.not_modelled("watch")
    if options.get("dryRun"):
        raise _statuses.not_modelled("dry runs")
    if options.get("propagationPolicy") in ("Foreground", "Orphan"):
        raise _statuses.not_modelled("the garbage collector")
