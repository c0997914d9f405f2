"""The interface that both test servers have."""

import os
import ssl
import sys
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from kconflict._address import Address
from kconflict._json.encode import Json
from kconflict.testing import _manifests
from kconflict.testing._activity import Activity, is_routine
from kconflict.testing._check.check import ConflictCheck, ServerParts
from kconflict.testing._client_config import as_default_cluster, write_kubeconfig
from kconflict.testing._faults import Aim, Faults
from kconflict.testing._fence import allowing, fenced
from kconflict.testing._http import Backdoor, HttpRequest, HttpResponse, HttpServer
from kconflict.testing._kinds import address_in
from kconflict.testing._rival import Rival

if TYPE_CHECKING:
    from kubernetes.client import ApiClient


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

    _serves_any_kind = False  # If this is true, an object of a custom kind needs no CRD.

    def __init__(self) -> None:
        self.requests: list[RecordedRequest] = []
        """Every request so far, in the order of their answers."""
        self._backdoor = Backdoor(self._send, "test")
        self._rival = Rival(self._send, self._touch)
        self._faults = Faults(self._send, self._rival)
        self._activity = Activity()
        self._check: ConflictCheck | None = None  # This one is under way.
        self._show_progress: Callable[[str], None] = lambda line: print(line, file=sys.stderr)
        self._token = "unused"  # The kubeconfig has this token, which only a real server reads.
        # The kubeconfig goes below this folder. None is the system's temporary folder.
        self._folder: Path | None = None
        self._http: HttpServer | None = None
        self._kubeconfig: str | None = None
        self._empty: Callable[[], None] | None = None  # Puts it back as its first test found it.
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        if self._http is not None:
            raise RuntimeError(f"This {type(self).__name__} is running already.")
        with ExitStack() as cleanup:
            self._start(cleanup)
            self._http = self._listen(cleanup)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._cleanup.close()
        self._http = self._kubeconfig = self._empty = None
        if exc_info[0] is not KeyboardInterrupt:
            self._faults.raise_rival_error()

    @property
    def url(self) -> str:
        """The base URL, for any client. It is plain HTTP, and needs no credentials."""
        return self._running().url

    @property
    def kubeconfig(self) -> str:
        """The path of a kubeconfig for this server alone. The file goes when the block ends."""
        self._running()
        if self._kubeconfig is None:
            folder = tempfile.TemporaryDirectory(prefix="kconflict-", dir=self._folder)
            path = Path(self._cleanup.enter_context(folder), "kubeconfig")
            self._kubeconfig = self._write_kubeconfig(path)
        return self._kubeconfig

    def api_client(self) -> "ApiClient":
        """A new `kubernetes.client.ApiClient` that reaches this server and nothing else."""
        from kubernetes import client

        configuration = client.Configuration(host=self.url)
        configuration.proxy = None  # Newer clients take one from the environment.
        configuration.connection_pool_maxsize = 64
        return client.ApiClient(configuration, "Authorization", f"Bearer {self._token}")

    def load(self, *manifests: _manifests.Manifest) -> None:
        """Create each object, or merge its manifest into the object that exists.

        This is the test's own hand: it meets no fault, is not in `requests`, and is no write of a
        scenario. CRDs and Namespaces go first, and the call returns when each CRD is served.

        Args:
            manifests: Dicts, paths of YAML files, and folders of those. An object without a
                namespace goes into `default`. A `status` is written too.

        Raises:
            TypeError, ValueError: A bad manifest, or one that the server refuses.
            OSError: A file cannot be read.
        """
        self._running()
        for item in _manifests.read(manifests):
            at = _manifests.locate(self._backdoor, item, serves_any_kind=self._serves_any_kind)
            with self._writing(at):
                stored = _manifests.put(self._backdoor, at, item)
            if run := self._check and self._check.run:
                run.note_load(at, item)
            if item["kind"] == "CustomResourceDefinition":
                self._await_crd(stored["metadata"]["name"])

    def run_kopf(self, path: str | os.PathLike[str], *args: str) -> AbstractContextManager[None]:
        """Run a kopf operator in this process, for the length of a `with` block.

        It has a fresh registry, is logged in to this server, and is watching when the block
        begins. A handler that fails is run again after 0.1 s. Only `RealApiServer` can do this.

        Args:
            path: The operator's file.
            args: Further arguments of `kopf run`. Without `--namespace`, it serves all of them.

        Raises:
            RuntimeError: The operator does not start, or stops by itself; or this is the fake.
        """
        return self._run_kopf(path, args)

    def wait_until_quiet(self, seconds: float = 1, timeout: float = 60) -> None:
        """Wait until nothing has been written for `seconds`, Events and Leases aside.

        The time counts from this call. It also waits while `run_kopf` is handling an event. In
        `check_conflicts`, it waits up to 5 s for the write that the rival upset to come again.

        Raises:
            TimeoutError: It was not quiet within `timeout`. The message names what is written.
            TypeError, ValueError: A bad argument.
        """
        self._running()
        self._activity.wait_until_quiet(seconds, timeout)
        if (run := self._check and self._check.run) and run.wait_for_late_retry():
            self._activity.wait_until_quiet(seconds, timeout)

    def check_conflicts(
        self,
        scenario: Callable[[], object],
        *,
        rival: Callable[[dict[str, Any]], object] | None = None,
        ignore: Iterable[str] = (),
    ) -> list[RecordedRequest]:
        """Prove that no conflict makes `scenario` lose or repeat a write.

        The scenario is run twice undisturbed. Then it is run once for each write that it makes to
        an existing object, with a rival getting in just before that write, and must leave the
        same objects. After every run, the server is put back as it was.

        Args:
            scenario: Takes no arguments, and returns when its work is done. It may be async.
            rival: Edits the stored object, as for `conflict_next`. The default adds a label.
            ignore: JSON pointers to fields that may differ, in any object. `*` is any one step.

        Returns:
            The writes that were checked, each with the status that it got after the rival.

        Raises:
            AssertionError: It lists each write that went wrong, or says that none was checked.
            TypeError, ValueError: A bad argument, or a scenario of more than 200 writes.
        """
        __tracebackhide__ = True
        self._running()
        if self._check is not None:
            raise RuntimeError("check_conflicts is running already. A scenario cannot call it.")
        parts = ServerParts(
            self._backdoor,
            self._rival,
            self._faults,
            self._activity,
            self._checkpoint,
            self._show_progress,
        )
        self._check = check = ConflictCheck(parts, scenario, rival, ignore)
        try:
            with fenced():
                check.execute()
        finally:
            self._check = None
        if failure := check.failure():
            raise AssertionError(failure)
        return [RecordedRequest(w.request.method, w.request.path, w.status) for w in check.checked]

    def conflict_next(
        self,
        count: int = 1,
        rival: Callable[[dict[str, Any]], object] | None = None,
        *,
        resource: str | None = None,
        name: str | None = None,
        skip: int = 0,
    ) -> None:
        """Let a rival in before each of the next `count` writes to an existing object.

        A write that carries no resourceVersion still succeeds. This replaces an earlier order.

        Args:
            count: How many writes.
            rival: Edits the stored object, a dict, in place. Without it only the resourceVersion
                moves. If it raises, the write gets a 400, and the exception is raised again when
                the `with` block ends.
            resource: Count only writes to this resource, such as `"deployments"`, or only those
                to a subresource, such as `"deployments/status"`.
            name: Count only writes to an object of this name.
            skip: How many of these writes to let pass first.

        Raises:
            TypeError, ValueError: A bad argument.
        """
        self._faults.order_conflicts(count, rival, Aim(resource, name, skip))

    def fail_next(
        self, status: int, *, resource: str | None = None, name: str | None = None, skip: int = 0
    ) -> None:
        """Answer the next write with a failure, and do not apply it. Each call fails one write.

        Args:
            status: From 400 to 599. A 429 comes with `Retry-After: 1`.
            resource: Wait for a write to this resource, such as `"deployments"`, or to a
                subresource, such as `"deployments/status"`.
            name: Wait for a write to an object of this name.
            skip: How many of these writes to let pass first.

        Raises:
            TypeError, ValueError: A bad argument.
        """
        self._faults.order_failure(status, Aim(resource, name, skip))

    def lose_next_response(
        self, *, resource: str | None = None, name: str | None = None, skip: int = 0
    ) -> None:
        """Close the connection in place of the answer to the next write that commits.

        Args:
            resource: Wait for a write to this resource, such as `"deployments"`, or to a
                subresource, such as `"deployments/status"`.
            name: Wait for a write to an object of this name.
            skip: How many of these writes to let pass first.

        Raises:
            TypeError, ValueError: A bad argument.
        """
        self._faults.order_loss(Aim(resource, name, skip))

    def _running(self) -> HttpServer:
        if self._http is None:
            name = type(self).__name__
            raise RuntimeError(f"The server is not running. Use `with {name}() as server:`.")
        return self._http

    def _listen(self, cleanup: ExitStack, tls: ssl.SSLContext | None = None) -> HttpServer:
        http = HttpServer(self._respond, tls)
        cleanup.callback(http.stop)
        cleanup.enter_context(allowing(http.url))
        return http

    def _write_kubeconfig(self, path: Path) -> str:
        return write_kubeconfig(path, self.url, self._token)

    @contextmanager
    def _for_one_test(self, show_progress: Callable[[str], None]) -> Iterator[None]:
        """Empty the server, and make it every client's default. The pytest plugin calls this."""
        self._activity.wait_until_idle()
        if self._empty:
            self._empty()
        else:
            self._empty = self._checkpoint()
        self.requests.clear()
        self._show_progress = show_progress
        with self._as_default_cluster(), self._faults.set_aside():
            yield
        self._faults.raise_rival_error()  # It may be why the test failed.

    def _verify_faults(self) -> None:
        """Raise if a rival has raised or a fault is unspent. The pytest plugin calls this."""
        __tracebackhide__ = True
        self._faults.raise_rival_error()
        self._faults.assert_all_spent()

    def _as_default_cluster(self) -> AbstractContextManager[None]:
        return as_default_cluster(self.url, self._token, self.kubeconfig)

    def _respond(self, request: HttpRequest) -> HttpResponse:
        at = address_in(request.path) if request.is_write else None
        response, is_lost = self._write(request, at) if at else (self._send(request), False)
        self.requests.append(RecordedRequest(request.method, request.path, response.code))
        if is_lost:
            raise ConnectionAbortedError
        return response

    def _write(self, request: HttpRequest, at: Address) -> tuple[HttpResponse, bool]:
        run = self._check and self._check.run
        with self._writing(at._replace(name=at.name or request.name_in_body)):
            response, is_lost = self._faults.serve(request, at, run.before_write if run else None)
            if run:
                run.note_answer(request, at, response.code)
        return response, is_lost

    def _writing(self, at: Address) -> AbstractContextManager[None]:
        return (
            nullcontext() if is_routine(at.resource) else self._activity.during(f"writes to {at}")
        )

    def _run_kopf(
        self, path: str | os.PathLike[str], args: tuple[str, ...]
    ) -> AbstractContextManager[None]:
        raise RuntimeError(
            "run_kopf needs the real server, as the fake has no watches. Use RealApiServer, or "
            "the api_server fixture."
        )

    @abstractmethod
    def _start(self, cleanup: ExitStack) -> None:
        """Start what `_send` needs, and leave its end to `cleanup`."""

    @abstractmethod
    def _send(self, request: HttpRequest) -> HttpResponse:
        """Answer a request, with no faults and no record."""

    @abstractmethod
    def _touch(self, rival: Rival, at: Address, item: Json) -> None:
        """Move the version of an object, which a write that changes nothing would not do."""

    @abstractmethod
    def _checkpoint(self) -> Callable[[], None]:
        """A function that puts every object back as it is now, but for its resourceVersion."""

    @abstractmethod
    def _await_crd(self, name: str) -> None:
        """Return when a CRD that was just written is served."""
