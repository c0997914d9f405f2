"""A throwaway kube-apiserver and etcd."""

import http.client
import os
import secrets
import signal
import socket
import ssl
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Self

from kconflict.testing._real import programs

_READY_WITHIN = 120
# etcd asks for no credentials, so it gets no port: this is a socket file in the private folder.
# etcd wants the name to look like a host and a port.
_ETCD_SOCKET = "etcd:0"
_ETCD = f"unix://{_ETCD_SOCKET}"


class ControlPlane:
    """Runs kube-apiserver and etcd in a private folder, for the length of a `with` block."""

    def __enter__(self) -> Self:
        if os.name != "posix":
            raise RuntimeError("RealApiServer needs Linux or macOS. On Windows, use WSL.")
        self._programs = {name: programs.find(name) for name in ("etcd", "kube-apiserver")}
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        with ExitStack() as cleanup:
            folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="kconflict-"))
            self.folder = Path(folder)
            self.etcd_socket = self.folder / _ETCD_SOCKET
            self._start_janitor()
            cleanup.callback(self._kill_all)
            self.port = reserve_port()
            self._write_credentials()
            self._start_etcd()
            self._start_api_server()
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._cleanup.close()

    def connect(self) -> http.client.HTTPSConnection:
        context = ssl.create_default_context(cafile=self.ca)
        return http.client.HTTPSConnection("127.0.0.1", self.port, context=context)

    def _write_credentials(self) -> None:
        self.ca, self.key = self.folder / "apiserver.crt", self.folder / "apiserver.key"
        self.token = secrets.token_hex(16)  # An admin's.
        (self.folder / "tokens.csv").write_text(f"{self.token},admin,1,system:masters\n")

    def _start_janitor(self) -> None:
        script = Path(__file__).with_name("janitor.py")
        self._janitor = subprocess.Popen(
            [sys.executable, "-I", "-S", script, str(os.getpid()), self.folder],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )

    def _start_etcd(self) -> None:
        self._start(
            "etcd",
            "--data-dir=data",
            "--unsafe-no-fsync",
            f"--listen-client-urls={_ETCD}",
            f"--advertise-client-urls={_ETCD}",
            "--listen-peer-urls=unix://peer:0",
            # A lone member waits this long before it elects itself.
            "--heartbeat-interval=50",
            "--election-timeout=250",
        )

    def _start_api_server(self) -> None:
        self._start(
            "kube-apiserver",
            f"--etcd-servers={_ETCD}",
            # The cache needs a newer etcd than conda-forge's to learn that nothing has changed.
            # Without one, it fails a new watch of a quiet resource with a 504.
            "--watch-cache=false",
            "--allow-privileged=true",  # As clusters do. No kubelet runs what it stores.
            "--bind-address=127.0.0.1",
            # A loopback address can be advertised only with the endpoint reconciler off.
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--secure-port={self.port}",
            "--cert-dir=.",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            "--service-cluster-ip-range=10.0.0.0/16",
            "--service-account-issuer=https://localhost",
            # The server's own TLS key signs tokens too, which saves a library to make one.
            "--service-account-key-file=apiserver.key",
            "--service-account-signing-key-file=apiserver.key",
            # No controller makes the ServiceAccount that this plugin asks of every Pod.
            "--disable-admission-plugins=ServiceAccount",
        )
        deadline = time.monotonic() + _READY_WITHIN
        while not (self._serves("/readyz") and self._serves("/api/v1/namespaces/default")):
            for name, process in self._processes.items():
                if process.poll() is not None:
                    raise self._failure(name, f"exited with code {process.returncode}")
            if time.monotonic() > deadline:
                raise self._failure("kube-apiserver", f"was not ready within {_READY_WITHIN} s")
            time.sleep(0.05)

    def _serves(self, path: str) -> bool:
        with suppress(OSError, http.client.HTTPException), closing(self.connect()) as connection:
            connection.timeout = 5
            connection.request("GET", path, headers={"Authorization": f"Bearer {self.token}"})
            return connection.getresponse().status == 200
        return False

    def _failure(self, name: str, what: str) -> RuntimeError:
        log = (self.folder / f"{name}.log").read_text(errors="replace")
        return RuntimeError(f"{self._programs[name]} {what}. Its log ends:\n{log[-2000:]}")

    def _start(self, name: str, *flags: str) -> None:
        # etcd would take further flags from its own environment variables.
        environment = {k: v for k, v in os.environ.items() if not k.startswith("ETCD_")}
        if name == "etcd":  # Its JSON gateway would reach its own socket through a proxy.
            environment = {k: v for k, v in environment.items() if not k.upper().endswith("_PROXY")}
        with open(self.folder / f"{name}.log", "a") as log:
            try:
                self._processes[name] = subprocess.Popen(
                    [self._programs[name], *flags],
                    cwd=self.folder,
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    process_group=self._janitor.pid,
                )
            except OSError as error:
                raise RuntimeError(
                    f"Could not run {self._programs[name]} ({error.strerror}). Check that it was "
                    "built for this system."
                ) from error

    def _kill_all(self) -> None:
        os.killpg(self._janitor.pid, signal.SIGKILL)
        for process in (self._janitor, *self._processes.values()):
            process.wait()


def reserve_port() -> int:
    """Return a port that a server can bind, and that no one else is given for a minute.

    Closing the accepted end first leaves the port in TIME_WAIT, which SO_REUSEADDR overrides.
    """
    with socket.create_server(("127.0.0.1", 0)) as listener:
        with socket.create_connection(listener.getsockname()):
            listener.accept()[0].close()
        port: int = listener.getsockname()[1]
        return port
