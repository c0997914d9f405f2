"""The interface that both test servers have."""

import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple, Self

from kconflict._address import Address
from kconflict._json.encode import Json
from kconflict.testing._faults import Faults
from kconflict.testing._http import HttpRequest, HttpResponse, HttpServer
from kconflict.testing._kubeconfig import write_kubeconfig
from kconflict.testing._rival import Rival


# Pickles made by 1.0.0 look for it in this module.
class RecordedRequest(NamedTuple):
    """One request that a test server answered.

    Attributes:
        method: Such as `"PATCH"`.
        path: Without the query.
        status: The HTTP status, also where the answer was then dropped.
    """

    method: str
    path: str
    status: int


class ApiServer(ABC):
    """This records requests and injects faults, in front of whatever `_send` reaches."""

    def __init__(self) -> None:
        self.requests: list[RecordedRequest] = []
        """Every request so far, in the order of their answers."""
        self._faults = Faults(self._send, Rival(self._send, self._touch))
        self._token = "unused"  # The kubeconfig has this token, which only a real server reads.
        # The kubeconfig goes below this folder. None is the system's temporary folder.
        self._folder: Path | None = None
        self._http: HttpServer | None = None
        self._kubeconfig: str | None = None
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        if self._http is not None:
            raise RuntimeError(f"This {type(self).__name__} is running already.")
        with ExitStack() as cleanup:
            self._start(cleanup)
            self._http = HttpServer(self._respond)
            cleanup.callback(self._http.stop)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *exc_info: object) -> None:
        rival_error = self._faults.take_rival_error()
        self._cleanup.close()
        self._http = self._kubeconfig = None
        if rival_error is not None and exc_info[0] is not KeyboardInterrupt:
            raise rival_error

    @property
    def url(self) -> str:
        """The base URL, for any client. It is plain HTTP, and needs no credentials."""
        if self._http is None:
            name = type(self).__name__
            raise RuntimeError(f"The server is not running. Use `with {name}() as server:`.")
        return self._http.url

    @property
    def kubeconfig(self) -> str:
        """The path of a kubeconfig for this server alone. The file goes when the block ends."""
        url = self.url
        if self._kubeconfig is None:
            folder = tempfile.TemporaryDirectory(prefix="kconflict-", dir=self._folder)
            path = Path(self._cleanup.enter_context(folder), "kubeconfig")
            self._kubeconfig = write_kubeconfig(path, url, self._token)
        return self._kubeconfig

    def api_client(self) -> Any:
        """A new `kubernetes.client.ApiClient` that reaches this server and nothing else."""
        from kubernetes import client

        configuration = client.Configuration(host=self.url)
        configuration.proxy = None  # Newer clients take one from the environment.
        configuration.connection_pool_maxsize = 64
        return client.ApiClient(configuration, "Authorization", f"Bearer {self._token}")

    def conflict_next(
        self,
        count: int = 1,
        rival: Callable[[dict[str, Any]], object] | None = None,
        *,
        resource: str | None = None,
    ) -> None:
        """Let a rival in before each of the next `count` writes to an existing object.

        A write that carries no resourceVersion still succeeds. This replaces an earlier order.

        Args:
            count: How many writes.
            rival: Edits the stored object, a dict, in place. Without it only the resourceVersion
                moves. If it raises, the write gets a 400, and the exception is raised again when
                the `with` block ends.
            resource: Count only writes to this resource, such as `"deployments"`.

        Raises:
            TypeError, ValueError: A bad argument.
        """
        self._faults.order_conflicts(count, rival, resource)

    def fail_next(self, status: int, *, resource: str | None = None) -> None:
        """Answer the next write with a failure, and do not apply it. Each call fails one write.

        Args:
            status: From 400 to 599. A 429 comes with `Retry-After: 1`.
            resource: Wait for a write to this resource, such as `"deployments"`.

        Raises:
            TypeError, ValueError: A bad argument.
        """
        self._faults.order_failure(status, resource)

    def lose_next_response(self, *, resource: str | None = None) -> None:
        """Close the connection in place of the answer to the next write that commits.

        Args:
            resource: Wait for a write to this resource, such as `"deployments"`.

        Raises:
            TypeError, ValueError: A bad argument.
        """
        self._faults.order_loss(resource)

    def _respond(self, request: HttpRequest) -> HttpResponse:
        response, is_lost = self._faults.serve(request)
        self.requests.append(RecordedRequest(request.method, request.path, response.code))
        if is_lost:
            raise ConnectionAbortedError
        return response

    @abstractmethod
    def _start(self, cleanup: ExitStack) -> None:
        """Start what `_send` needs, and leave its end to `cleanup`."""

    @abstractmethod
    def _send(self, request: HttpRequest) -> HttpResponse:
        """Answer a request, with no faults and no record."""

    @abstractmethod
    def _touch(self, rival: Rival, at: Address, item: Json) -> None:
        """Move the version of an object, which a write that changes nothing would not do."""
