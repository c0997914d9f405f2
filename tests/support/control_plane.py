"""A throwaway kube-apiserver and etcd on loopback."""

import http.client
import secrets
import ssl
import subprocess
import time
from pathlib import Path

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.support import binaries
from tests.support.helpers import eventually, free_port, write_kubeconfig


class ControlPlane:
    """`kubeconfig` is an admin's. `kubeconfig_nobody` is a user's with no rights."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.port, self._etcd_port = free_port(), free_port()
        self.token, self.token_nobody = secrets.token_hex(16), secrets.token_hex(16)
        self.ca = self.folder / "certs" / "apiserver.crt"
        self.url = f"https://127.0.0.1:{self.port}"
        self.kubeconfig = write_kubeconfig(self.folder / "admin", self.url, self.token, self.ca)
        self.kubeconfig_nobody = write_kubeconfig(
            self.folder / "nobody", self.url, self.token_nobody, self.ca
        )
        self._processes = {}

    def __enter__(self):
        key = rsa.generate_private_key(public_exponent=65537, key_size=2048).private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.TraditionalOpenSSL,
            serialization.NoEncryption(),
        )
        (self.folder / "sa.key").write_bytes(key)
        (self.folder / "tokens.csv").write_text(
            f"{self.token},admin,1,system:masters\n{self.token_nobody},nobody,2\n"
        )
        etcd = f"http://127.0.0.1:{self._etcd_port}"
        try:
            self._start(
                "etcd",
                f"--data-dir={self.folder}/etcd",
                "--unsafe-no-fsync",
                f"--listen-client-urls={etcd}",
                f"--advertise-client-urls={etcd}",
                f"--listen-peer-urls=http://127.0.0.1:{free_port()}",
            )
            self._start_api_server()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exc_info):
        for program in list(self._processes):
            self._kill(program)

    def restart_api_server(self):
        self._kill("kube-apiserver")
        self._start_api_server()

    def connect(self):
        context = ssl.create_default_context(cafile=self.ca)
        return http.client.HTTPSConnection("127.0.0.1", self.port, context=context)

    def _start_api_server(self):
        self._start(
            "kube-apiserver",
            f"--etcd-servers=http://127.0.0.1:{self._etcd_port}",
            "--bind-address=127.0.0.1",
            # A loopback address can be advertised only with the endpoint reconciler off.
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--secure-port={self.port}",
            f"--cert-dir={self.folder}/certs",
            f"--token-auth-file={self.folder}/tokens.csv",
            "--authorization-mode=RBAC",
            "--service-cluster-ip-range=10.0.0.0/16",
            "--service-account-issuer=https://localhost",
            f"--service-account-key-file={self.folder}/sa.key",
            f"--service-account-signing-key-file={self.folder}/sa.key",
            "--disable-admission-plugins=ServiceAccount",
        )
        eventually(self._is_ready, 120, "the API server")

    def _is_ready(self):
        for program, process in self._processes.items():
            assert process.poll() is None, (self.folder / f"{program}.log").read_text()[-3000:]
        time.sleep(0.1)
        return self._serves("/readyz") and self._serves("/api/v1/namespaces/default")

    def _serves(self, path):
        try:
            connection = self.connect()
            connection.request("GET", path, headers={"Authorization": f"Bearer {self.token}"})
            with connection.getresponse() as response:
                connection.close()
                return response.status == 200
        except OSError:
            return False

    def _start(self, program, *flags):
        with open(self.folder / f"{program}.log", "a") as log:
            self._processes[program] = subprocess.Popen(
                [binaries.find(program), *flags], stdout=log, stderr=log
            )

    def _kill(self, program):
        process = self._processes.pop(program)
        process.kill()
        process.wait()
