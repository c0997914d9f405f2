"""The real API server, behind a proxy that passes every request on."""

import functools
import os
import ssl
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import urllib3
from urllib3._collections import HTTPHeaderDict  # 1.26 has it nowhere else.

from kconflict._address import Address
from kconflict._json.encode import Json
from kconflict.testing import _rival
from kconflict.testing._client_config import write_kubeconfig
from kconflict.testing._fence import fenced
from kconflict.testing._http import HttpRequest, HttpResponse, hang_up
from kconflict.testing._kinds import CRDS
from kconflict.testing._real import access, admission, crds, etcd, namespaces
from kconflict.testing._real.control_plane import ControlPlane
from kconflict.testing._server import ApiServer
from kconflict.testing._statuses import StatusError

# Each side of the proxy sets these headers itself.
_NOT_PASSED_ON = ("connection", "content-length", "date", "host", "transfer-encoding")
_TOUCHER = f"{_rival.NAME}-touch"
_UNTRUSTED = "Unauthorized. Use server.kubeconfig or server.api_client(), which have the token."


class RealApiServer(ApiServer):
    """A kube-apiserver and etcd of its own on loopback, for the length of a `with` block.

    It starts empty, in about 3 s. The programs come from the folder in `KUBEBUILDER_ASSETS`, or
    else the extra `kconflict[testing]` installs them once. No controller or kubelet runs.

    Raises:
        RuntimeError: The programs are missing or do not start; or `url`, `kubeconfig` or
            `api_client()` is used outside the block.
    """

    @contextmanager
    def run_kopf(self, path: str | os.PathLike[str], *args: str) -> Iterator[None]:
        """Run a kopf operator in this process, for the length of a `with` block.

        It is imported anew with the test's mocks, is logged in to this server, and is watching when
        the block begins. A handler that fails is soon run again, up to 20 times.

        Args:
            path: The operator's file, or the first argument of `kopf run`, such as `"-m"`.
            args: Further arguments of `kopf run`. Without `--namespace`, it serves all of them.

        Raises:
            RuntimeError: The operator does not start, or stops by itself; or a mock cannot be kept.
        """
        from kconflict.testing._real.kopf_operator import KopfOperator, Link  # It imports kopf.

        operator = KopfOperator(path, args, self._activity)
        link = Link(self.url, self._token, self._ca, self._send, self._listeners, self._kinds)
        with fenced(), self._as_default_cluster(), operator.running(link):
            yield

    def _start(self, cleanup: ExitStack) -> None:
        plane = cleanup.enter_context(ControlPlane())
        self._token, self._folder = plane.token, plane.folder
        self._etcd_socket = plane.etcd_socket
        self._listeners: list[Callable[[HttpRequest], None]] = []
        self._kinds: dict[str, object] = {}
        trust = ssl.create_default_context(cafile=plane.ca)
        trust.check_hostname = False  # urllib3 checks it then. 1.26 gives ssl no name for an IP.
        # A smaller pool would log a warning under a test's load.
        self._pool = urllib3.HTTPSConnectionPool(
            "127.0.0.1", plane.port, ssl_context=trust, maxsize=1000, retries=False
        )
        cleanup.callback(self._pool.close)
        # kubectl and helm send a token only over TLS. The proxy shows the server's own certificate.
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(plane.ca, plane.key)
        self._tls_url, self._ca = self._listen(cleanup, tls).url, plane.ca

    def _write_kubeconfig(self, path: Path) -> str:
        return write_kubeconfig(path, self._tls_url, self._token, self._ca)

    def _respond(self, request: HttpRequest) -> HttpResponse:
        if not _has_token(request) and not access.is_trusted(request):
            return StatusError(401, "Unauthorized", _UNTRUSTED).response()
        return super()._respond(request)

    def _send(self, request: HttpRequest) -> HttpResponse:
        headers = HTTPHeaderDict(_passed_on(request.headers.items()))
        # Any other token goes on as it is, so that a test can try its operator's RBAC.
        if not _has_token(request):
            headers["Authorization"] = f"Bearer {self._token}"
        try:
            answer = self._pool.urlopen(
                request.method,
                request.target,
                request.body or None,
                headers,
                redirect=False,
                timeout=None,
                preload_content=False,
                decode_content=False,
            )
            body = _chunks(answer) if answer.chunked else answer.read()
        except urllib3.exceptions.HTTPError as error:
            raise ConnectionAbortedError("kube-apiserver did not answer.") from error
        for listener in self._listeners.copy() if answer.status < 300 else ():
            listener(request)
        abort = functools.partial(_abort, answer) if request.is_watch else None
        return HttpResponse(answer.status, _passed_on(answer.headers.items()), body, abort)

    def _touch(self, rival: _rival.Rival, at: Address, item: Json) -> None:
        # Not a label or an annotation: kopf takes those for an update, and a Deployment for a new
        # generation. The rival claims a field that does not exist, and each time another.
        metadata = item["metadata"]
        mark = {
            "manager": _TOUCHER,
            "operation": "Update",
            "apiVersion": at.api_version,
            "fieldsType": "FieldsV1",
            "fieldsV1": {f"f:touched-at-{metadata['resourceVersion']}": {}},
        }
        others = [e for e in metadata.get("managedFields", ()) if e.get("manager") != _TOUCHER]
        metadata["managedFields"] = [*others, mark]
        rival.put(at.path(), item)

    def _checkpoint(self) -> Callable[[], None]:
        checkpoint = etcd.Checkpoint(self._etcd_socket)

        def restore() -> None:
            undone = checkpoint.restore()
            for name in undone.removed_crds:
                crds.wait_until_gone(self._backdoor, name)
            for name in undone.written_crds:
                self._await_crd(name)
            self._await_admission(undone.resources)

        return restore

    def _await_crd(self, name: str) -> None:
        crds.wait_until_served(self._backdoor, name)

    def _await_admission(self, resources: set[str]) -> None:
        admission.catch_up(self._backdoor, resources)

    def _contents_of(self, namespace: str) -> list[Address]:
        return list(namespaces.contents_of(self._backdoor, namespace))

    def _finish_deletion(self, at: Address) -> None:
        if at.resource == "namespaces":
            namespaces.finalize(self._backdoor, at)
        elif at.resource == CRDS:
            crds.wait_for_deletion(self._backdoor, at)


def _has_token(request: HttpRequest) -> bool:
    return len(request.headers.get("Authorization", "").split()) > 1


def _passed_on(headers: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    return [(name, value) for name, value in headers if name.lower() not in _NOT_PASSED_ON]


def _abort(answer: "urllib3.BaseHTTPResponse") -> None:
    # An answer that has ended has given its connection back.
    if sock := getattr(answer.connection, "sock", None):
        with suppress(OSError):
            hang_up(sock)


def _chunks(answer: "urllib3.BaseHTTPResponse") -> Iterator[bytes]:
    """Yield the chunks of an answer as they arrive, as a watch needs."""
    try:
        yield from answer.stream(None, decode_content=False)
    except urllib3.exceptions.HTTPError as error:
        raise ConnectionAbortedError("kube-apiserver did not finish its answer.") from error
    finally:
        answer.close()
