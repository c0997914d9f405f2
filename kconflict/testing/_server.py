"""The interface that both test servers have."""

import functools
import os
import ssl
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from kconflict._address import Address
from kconflict._json.encode import Json
from kconflict.testing import _manifests
from kconflict.testing._activity import Activity
from kconflict.testing._check.check import ConflictCheck
from kconflict.testing._check.console import Console, PlainConsole
from kconflict.testing._check.run import Run
from kconflict.testing._check.runner import ServerParts
from kconflict.testing._client_config import write_kubeconfig
from kconflict.testing._clients import Cluster, as_default_cluster
from kconflict.testing._faults import Aim, Faults
from kconflict.testing._fence import allowing
from kconflict.testing._http import Backdoor, HttpRequest, HttpResponse, HttpServer
from kconflict.testing._kinds import CRDS, address_in
from kconflict.testing._rival import Rival

if TYPE_CHECKING:
    from kubernetes.client import ApiClient

# The server takes a moment to act on a write to one of these groups, and does not say when it has.
_SERVER_CONFIGURATION = {
    f"{group}.k8s.io" for group in ("admissionregistration", "apiextensions", "apiregistration")
}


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
    """Records requests and injects faults, in front of whatever `_send` reaches."""

    _serves_any_kind = False  # If true, an object of a custom kind needs no CRD.

    def __init__(self) -> None:
        self.requests: list[RecordedRequest] = []
        """Every request so far, in the order of their answers."""
        self._backdoor = Backdoor(self._send, "test")
        self._rival = Rival(self._send, self._touch)
        self._faults = Faults(self._rival)
        self._activity = Activity()
        self._check: ConflictCheck | None = None  # The one that is under way.
        self._console: Console = PlainConsole()
        self._token = "unused"  # For the kubeconfig. Only a real server reads it.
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
        scenario. CRDs and Namespaces go first, and the call returns when each CRD is served
        and each admission policy is in force.

        Args:
            manifests: Dicts, paths of YAML files, and folders of those. An object without a
                namespace goes into `default`. A `status` is written too.

        Raises:
            TypeError, ValueError: A bad manifest, or one that the server refuses.
            OSError: A file cannot be read.
        """
        self._running()
        resources = set()
        for item in _manifests.read(manifests, "load"):
            at = _manifests.locate(self._backdoor, item, serves_any_kind=self._serves_any_kind)
            put = functools.partial(_manifests.put, self._backdoor, at, item)
            self._write_for_test(at, item, put)
            if at.resource == CRDS:
                self._await_crd(at.name)
            resources.add(at.resource)
        self._await_admission(resources)

    def delete(self, *manifests: _manifests.Manifest) -> None:
        """Delete each object. Like `load`, this is the test's own hand.

        It does not wait for finalizers. A Namespace goes with its contents.

        Args:
            manifests: As for `load`. Only an object's kind, name and namespace count.

        Raises:
            TypeError, ValueError: A bad manifest, or an object that does not exist.
            OSError: A file cannot be read.
        """
        self._running()
        addresses = [
            _manifests.locate(self._backdoor, item, serves_any_kind=self._serves_any_kind)
            for item in reversed(_manifests.read(manifests, "delete"))
        ]
        for at in addresses:
            if not (at.name and self._rival.read(at)):
                raise ValueError(f"There is no {at} to delete. Check its name and its namespace.")
        for at in addresses:
            for inside in self._contents_of(at.name) if at.resource == "namespaces" else ():
                self._delete(inside)
            self._delete(at)
        self._await_admission({at.resource for at in addresses})

    def run_kopf(self, path: str | os.PathLike[str], *args: str) -> AbstractContextManager[None]:
        """Raise `RuntimeError`, as only `RealApiServer` can run a kopf operator."""
        raise RuntimeError(
            "run_kopf needs the real server, as the fake has no watches. Use RealApiServer, or "
            "the api_server fixture."
        )

    def wait_until_quiet(self, seconds: float = 1, timeout: float = 60) -> None:
        """Wait until nothing has been written for `seconds`, Events and Leases aside.

        The time counts from this call. It also waits while `run_kopf` is handling an event. In
        `check_conflicts`, it returns sooner if the program is known to be idle, and otherwise waits
        up to 5 s for a write that was upset to come again.

        Raises:
            TimeoutError: It was not quiet within `timeout`, or a handler keeps failing. The message
                names what is being written, or the handler.
            TypeError, ValueError: A bad argument.
        """
        self._running()
        (self._run or self._activity).wait_until_quiet(seconds, timeout)

    def check_conflicts(
        self,
        scenario: Callable[[], object],
        *,
        rival: Callable[[dict[str, Any]], object] | None = None,
        ignore: Iterable[str] = (),
        skip_resources: Iterable[str] = (),
    ) -> list[RecordedRequest]:
        """Look for the races that make `scenario` lose or repeat a write.

        The scenario is run undisturbed, to learn what it writes. Then it is run again for each
        write and each rival that fits it. Every field has to end as if the rival had come first or
        last. Each write also fails once, and a retry has to end as if it had not. After every
        run, the server is put back as it was.

        Args:
            scenario: Takes no arguments, and returns when its work is done. It may be async.
            rival: One more rival, beside the check's own. It edits the stored object, as for
                `conflict_next`, before each write to an object that exists.
            ignore: JSON pointers to fields that may differ, in any object. `*` is any one step.
            skip_resources: Leave the writes to these resources undisturbed, such as `"pods"`,
                `"deployments.apps"` or `"deployments/status"`.

        Returns:
            The writes that were checked, each with the status that it got after its first rival.

        Raises:
            AssertionError: It lists what went wrong, or says that no write was checked.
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
            self._console,
        )
        self._check = check = ConflictCheck(parts, scenario, rival, ignore, skip_resources)
        try:
            failure = check.execute()
        finally:
            self._check = None
        if failure:
            raise AssertionError(failure)
        return [RecordedRequest(w.method, w.path, w.status) for w in check.checked.values()]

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

        `status` is from 400 to 599, and a 429 comes with `Retry-After: 1`. `resource`, `name` and
        `skip` pick the write, as for `conflict_next`.

        Raises:
            TypeError, ValueError: A bad argument.
        """
        self._faults.order_failure(status, Aim(resource, name, skip))

    def lose_next_response(
        self, *, resource: str | None = None, name: str | None = None, skip: int = 0
    ) -> None:
        """Close the connection in place of the answer to the next write that commits.

        `resource`, `name` and `skip` pick the write, as for `conflict_next`.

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
    def _for_one_test(self, console: Console) -> Iterator[None]:
        """Empty the server, and make it every client's default. The pytest plugin calls this."""
        self._activity.wait_until_idle()
        if self._empty:
            self._empty()
        else:
            self._empty = self._checkpoint()
        self.requests.clear()
        self._console = console
        with self._as_default_cluster(), self._faults.set_aside():
            yield
        self._faults.raise_rival_error()  # A rival's exception may be why the test failed.

    def _verify_faults(self) -> None:
        """Raise if a rival has raised or a fault is unspent. The pytest plugin calls this."""
        __tracebackhide__ = True
        self._faults.raise_rival_error()
        self._faults.assert_all_spent()

    def _as_default_cluster(self) -> AbstractContextManager[None]:
        return as_default_cluster(Cluster(self.url, self._token, self.kubeconfig))

    @property
    def _run(self) -> Run | None:
        """The run of a check that is under way, through which every request then has to pass."""
        return self._check.runner.current if self._check else None

    def _respond(self, request: HttpRequest) -> HttpResponse:
        at, run = address_in(request.path), self._run
        self._activity.requests += not request.is_kopfs
        send = functools.partial(run.serve, at=at) if at and run else self._send
        if at and request.is_write:
            if at.group in _SERVER_CONFIGURATION:
                self._activity.server_settles_at = time.monotonic() + 1
            named = at._replace(name=at.name or request.name_in_body)
            with self._activity.during(f"writes to {named}", at.resource):
                response = self._faults.serve(request, at, send)
        else:
            response = send(request) if request.method == "GET" else self._send(request)
        self.requests.append(RecordedRequest(request.method, request.path, response.code))
        return response

    def _write_for_test(self, at: Address, item: Json, write: Callable[[], Json | None]) -> None:
        with self._activity.during(f"writes to {at}", at.resource):
            if run := self._run:
                run.serve_test(at, item, write)
            else:
                write()

    def _delete(self, at: Address) -> None:
        def delete() -> None:
            _manifests.delete(self._backdoor, at)
            self._finish_deletion(at)

        self._write_for_test(at, {}, delete)

    @abstractmethod
    def _send(self, request: HttpRequest) -> HttpResponse:
        """Answer a request, with no faults and no record."""

    @abstractmethod
    def _touch(self, rival: Rival, at: Address, item: Json) -> None:
        """Move the version of an object, which a write that changes nothing would not do."""

    @abstractmethod
    def _checkpoint(self) -> Callable[[], None]:
        """Return a function that puts every object back as it is now, but for its version."""

    @abstractmethod
    def _contents_of(self, namespace: str) -> list[Address]:
        """Return the address of every object in a namespace."""

    # The fake does all of its work at once, so only the real server needs the methods below.

    def _start(self, cleanup: ExitStack) -> None:  # noqa: B027
        """Start what `_send` needs, and leave its end to `cleanup`."""

    def _await_crd(self, name: str) -> None:  # noqa: B027
        """Return when a CRD that was just written is served."""

    def _await_admission(self, resources: set[str]) -> None:  # noqa: B027
        """Return when the policies and quotas among the `resources` just written are in force."""

    def _finish_deletion(self, at: Address) -> None:  # noqa: B027
        """Do or wait for what remains when a Namespace or a CRD has been deleted."""
