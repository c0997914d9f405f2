"""Save and restore what a real server holds, through etcd's JSON gateway.

The API cannot put an object back as it was: it gives a new uid, a later generation and another
cluster IP, and it cannot undo a deletion that has begun. kube-apiserver runs without its watch
cache, so it serves what is written here at once.
"""

import base64
import http.client
import json
import re
import socket
import tempfile
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

Contents = dict[bytes, bytes]  # What etcd holds, by key.

# kube-apiserver keeps these up by itself, and makes some of them only after it is ready.
_SERVERS_OWN = re.compile(
    rb"/registry/(leases/kube-system/apiserver-.*|configmaps/kube-system/kube-apiserver-.*"
    rb"|ipaddresses/10\.0\.0\.1|servicecidrs/kubernetes)"
)
# This Service is made late too. A program may annotate it, so it is restored but never removed.
_FIRST_SERVICE = b"/registry/services/specs/default/kubernetes"
_MADE_FOR_A_GROUP = b"kube-aggregator.kubernetes.io/automanaged"
_CRDS = b"/registry/apiextensions.k8s.io/customresourcedefinitions/"
_EVERY_KEY = {"key": b"/registry/", "range_end": b"/registry0"}
_LONGEST_SOCKET_PATH = 100


class Undone(NamedTuple):
    """What a restore has changed that the server takes a moment to notice."""

    removed_crds: list[str]
    written_crds: list[str]
    resources: set[str]  # The plurals of the built-in resources, without their groups.


class Checkpoint:
    """What etcd holds now, to which it can be put back any number of times."""

    def __init__(self, socket_file: Path) -> None:
        self._socket_file = socket_file
        with closing(_connect(socket_file)) as etcd:
            self._current, self._revision, _ = _read(etcd)
        self._saved = _without_the_servers_own(self._current)

    def restore(self) -> Undone:
        """Undo every change since the checkpoint was made."""
        with closing(_connect(self._socket_file)) as etcd:
            saved, current = self._saved, _without_the_servers_own(self._caught_up(etcd))
            added = current.keys() - saved.keys() - {_FIRST_SERVICE}
            for key in added:
                _call(etcd, "deleterange", key=key)
                del self._current[key]
            changed = [key for key, value in saved.items() if current.get(key) != value]
            for key in changed:
                _call(etcd, "put", key=key, value=saved[key])
        resources = {key.split(b"/")[2].decode() for key in (*added, *changed)}
        return Undone(_crd_names(added), _crd_names(changed), resources)

    def _caught_up(self, etcd: http.client.HTTPConnection) -> Contents:
        """Return what etcd holds. Read only the new writes, unless the count shows a deletion."""
        written, revision, count = _read(etcd, since=self._revision)
        self._current |= written
        if len(self._current) != count:
            self._current, revision, _ = _read(etcd)
        self._revision = revision
        return self._current


def _crd_names(keys: Iterable[bytes]) -> list[str]:
    return [key.removeprefix(_CRDS).decode() for key in keys if key.startswith(_CRDS)]


def _read(etcd: http.client.HTTPConnection, since: int = 0) -> tuple[Contents, int, int]:
    """Return what was written after a revision, the present revision, and the count of all keys."""
    answer = _call(etcd, "range", **_EVERY_KEY, min_mod_revision=since + 1)
    rows = answer.get("kvs", ())
    written = {base64.b64decode(row["key"]): base64.b64decode(row["value"]) for row in rows}
    return written, int(answer["header"]["revision"]), int(answer["count"])


def _without_the_servers_own(contents: Contents) -> Contents:
    return {key: value for key, value in contents.items() if not _is_the_servers_own(key, value)}


def _is_the_servers_own(key: bytes, value: bytes) -> bool:
    is_api_service = key.startswith(b"/registry/apiregistration.k8s.io/")
    return _MADE_FOR_A_GROUP in value if is_api_service else bool(_SERVERS_OWN.fullmatch(key))


def _call(etcd: http.client.HTTPConnection, method: str, **fields: bytes | int) -> Any:
    body = json.dumps(fields, default=lambda value: base64.b64encode(value).decode())
    etcd.request("POST", f"/v3/kv/{method}", body)
    answer = etcd.getresponse()
    content = answer.read()
    if answer.status != 200:
        raise RuntimeError(
            f"etcd answered {answer.status}, so the server cannot be put back as it was. If "
            "KUBEBUILDER_ASSETS is set, give it an etcd of release 3.4 or later."
        )
    return json.loads(content)


def _connect(socket_file: Path) -> http.client.HTTPConnection:
    etcd = http.client.HTTPConnection("localhost")
    etcd.auto_open = False  # Never fall back to a port of localhost.
    etcd.sock = socket.socket(socket.AF_UNIX)
    if len(bytes(socket_file)) <= _LONGEST_SOCKET_PATH:
        etcd.sock.connect(str(socket_file))
    else:
        with tempfile.TemporaryDirectory(dir="/tmp") as short:
            Path(short, "etcd").symlink_to(socket_file)
            etcd.sock.connect(f"{short}/etcd")
    return etcd
