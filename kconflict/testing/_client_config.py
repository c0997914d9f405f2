"""Point the clients at a test server: by a kubeconfig, and by the environment."""

import json
import os
from contextlib import ExitStack
from pathlib import Path

_IN_A_POD = ("KUBERNETES_SERVICE_HOST", "KUBERNETES_SERVICE_PORT")
# Proxy variables are removed, as some releases of the official client ignore NO_PROXY.
_PROXIES = ("ALL_PROXY", "HTTP_PROXY", "HTTPS_PROXY")


def write_kubeconfig(path: str | Path, server: str, token: str, ca: Path | None = None) -> str:
    """Write a kubeconfig, and return its path as a string: the official client takes no `Path`."""
    cluster = {"server": server, **({"certificate-authority": str(ca)} if ca else {})}
    context = {"cluster": "local", "user": "local", "namespace": "default"}
    kubeconfig = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "local",
        "clusters": [{"name": "local", "cluster": cluster}],
        "users": [{"name": "local", "user": {"token": token}}],
        "contexts": [{"name": "local", "context": context}],
    }
    Path(path).touch(0o600)
    Path(path).write_text(json.dumps(kubeconfig))
    return str(path)


def replace(undo: ExitStack, owner: object, name: str, value: object) -> None:
    """Set an attribute of a module or a class until `undo` closes."""
    undo.callback(setattr, owner, name, vars(owner)[name])
    setattr(owner, name, value)


def set_environment(undo: ExitStack, kubeconfig: str) -> None:
    """Set the variables that lead to a kubeconfig, and no other way, until `undo` closes."""
    direct = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    changes: dict[str, str | None] = {
        "KUBECONFIG": kubeconfig,
        **dict.fromkeys([*_IN_A_POD, *(f"PYKUBE_{name}" for name in _IN_A_POD)]),
        **dict.fromkeys([*_PROXIES, *map(str.lower, _PROXIES)]),
        # On macOS the system's settings can name a proxy too.
        **dict.fromkeys(["NO_PROXY", "no_proxy"], f"{direct},127.0.0.1" if direct else "127.0.0.1"),
    }
    for name, value in changes.items():
        undo.callback(_set_variable, name, os.environ.get(name))
        _set_variable(name, value)


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value
