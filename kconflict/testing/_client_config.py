"""Point the clients at a test server: by a kubeconfig, or by their default configuration."""

import importlib
import json
import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

_OFFICIAL_CLIENTS = ("kubernetes", "kubernetes.aio", "kubernetes_asyncio")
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


@contextmanager
def as_default_cluster(url: str, token: str, kubeconfig: str) -> Iterator[None]:
    """Make a server the default cluster of every client, for the length of a block."""
    # Some clients read KUBECONFIG when they are imported. So all are imported before it changes,
    # or one that the test imports would keep this server for good.
    official = [
        name
        for name in _OFFICIAL_CLIENTS
        if _installed(f"{name}.config") and _installed(f"{name}.client.api_client")
    ]
    lightkube, pykube, kr8s = map(_installed, ("lightkube", "pykube", "kr8s._api"))
    with ExitStack() as undo:
        _set_environment(undo, kubeconfig)
        for name in official:
            _redirect_official_client(undo, name, url, token, kubeconfig)
        # In a pod, these two take its ServiceAccount before they look at KUBECONFIG.
        if lightkube:
            _hide_service_account(undo, lightkube.KubeConfig, lightkube.ConfigError)
        if pykube:
            _hide_service_account(undo, pykube.KubeConfig, FileNotFoundError)
        if kr8s:  # kr8s would hand out a client that it made earlier, for whatever cluster.
            replace(undo, kr8s.Api, "_instances", {})
        yield


def replace(undo: ExitStack, owner: object, name: str, value: object) -> None:
    """Set an attribute of a module or a class until `undo` closes."""
    undo.callback(setattr, owner, name, vars(owner)[name])
    setattr(owner, name, value)


def _installed(name: str) -> ModuleType | None:
    """Import a client if that can be done. The test may never use it, so it must not fail here."""
    with warnings.catch_warnings(action="ignore"), suppress(Exception):
        return importlib.import_module(name)
    return None


def _set_environment(undo: ExitStack, kubeconfig: str) -> None:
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


def _redirect_official_client(
    undo: ExitStack, package: str, url: str, token: str, kubeconfig: str
) -> None:
    for name in ("config", "config.kube_config"):
        module = importlib.import_module(f"{package}.{name}")
        replace(undo, module, "KUBE_CONFIG_DEFAULT_LOCATION", kubeconfig)
    client = importlib.import_module(f"{package}.client")
    # Which of the two keys is read depends on the release.
    keys = dict.fromkeys(["authorization", "BearerToken"], f"Bearer {token}")
    replace(undo, client.Configuration, "_default", client.Configuration(host=url, api_key=keys))
    if hasattr(client.ApiClient, "_default"):  # Older releases keep no default ApiClient.
        replace(undo, client.ApiClient, "_default", None)


def _hide_service_account(undo: ExitStack, kube_config: type, absent: type[Exception]) -> None:
    def from_service_account(*args: Any, **kwargs: Any) -> NoReturn:
        raise absent("A test has no ServiceAccount. KUBECONFIG names its server.")

    replace(undo, kube_config, "from_service_account", staticmethod(from_service_account))
