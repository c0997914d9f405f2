"""For each client: where the fence stops it, and how its defaults are led to a test server."""

import importlib
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple, NoReturn

from kconflict.testing._client_config import replace, set_environment


class Sender(NamedTuple):
    """A function of a client that reaches the network."""

    module: str
    class_name: str  # Empty for a function of the module itself.
    name: str
    url_in: Callable[[dict[str, Any]], object]  # Finds the URL in the arguments of a call.


class Cluster(NamedTuple):
    """How a test server is reached."""

    url: str
    token: str
    kubeconfig: str


class _Client(NamedTuple):
    senders: list[Sender]
    # Gets each of `modules`, if the client is installed, and changes its default cluster.
    redirect: Callable[..., None] | None = None
    modules: tuple[str, ...] = ()


def _official(package: str, websocket_class: str, websocket_function: str) -> _Client:
    def redirect(undo: ExitStack, to: Cluster, config: Any, client: Any, _: object) -> None:
        for module in (config, config.kube_config):
            replace(undo, module, "KUBE_CONFIG_DEFAULT_LOCATION", to.kubeconfig)
        # Which of the two keys is read depends on the release.
        keys = dict.fromkeys(["authorization", "BearerToken"], f"Bearer {to.token}")
        default = client.Configuration(host=to.url, api_key=keys)
        replace(undo, client.Configuration, "_default", default)
        if hasattr(client.ApiClient, "_default"):  # Older releases keep no default ApiClient.
            replace(undo, client.ApiClient, "_default", None)

    sender = partial(Sender, url_in=lambda call: call["url"])
    senders = [
        sender(f"{package}.client.rest", "RESTClientObject", "request"),
        sender(f"{package}.stream.ws_client", websocket_class, websocket_function),
    ]
    modules = (f"{package}.config", f"{package}.client", f"{package}.client.api_client")
    return _Client(senders, redirect, modules)


def _hide_service_account(undo: ExitStack, client: Any, absent: type[Exception]) -> None:
    """Keep a client from a pod's ServiceAccount, which it takes before it looks at KUBECONFIG."""

    def from_service_account(*args: Any, **kwargs: Any) -> NoReturn:
        raise absent("A test has no ServiceAccount. KUBECONFIG names its server.")

    replace(undo, client.KubeConfig, "from_service_account", staticmethod(from_service_account))


def _lightkube() -> _Client:
    sender = partial(Sender, url_in=lambda call: call["self"]._client.base_url)
    senders = [
        sender("lightkube.core.generic_client", class_name, name)
        for class_name in ("GenericSyncClient", "GenericAsyncClient")
        for name in ("send", "ws_request")
    ]
    # A ref goes past lightkube's `send` if the client follows redirects.
    adapter = ("kconflict._clients.lightkube", "LightkubeAdapter", "send")
    senders.append(Sender(*adapter, lambda call: call["self"].server))
    return _Client(
        senders,
        lambda undo, _, module: _hide_service_account(undo, module, module.ConfigError),
        ("lightkube",),
    )


def _pykube() -> _Client:
    senders = [
        Sender("pykube.http", "KubernetesHTTPAdapter", "send", lambda call: call["request"].url),
        # A client can be given an adapter of the user's own.
        Sender("pykube.http", "HTTPClient", "get_kwargs", lambda call: call["self"].url),
    ]
    return _Client(
        senders,
        lambda undo, _, module: _hide_service_account(undo, module, FileNotFoundError),
        ("pykube",),
    )


def _kr8s() -> _Client:
    def server(call: dict[str, Any]) -> object:
        api = call["self"]  # It forgets its server while it logs in, and its session does not.
        return (api._session and str(api._session.base_url)) or api.auth.server or None

    return _Client(
        [Sender("kr8s._api", "Api", name, server) for name in ("call_api", "open_websocket")],
        # kr8s would hand out a client that it made earlier, for whatever cluster.
        lambda undo, _, module: replace(undo, module.Api, "_instances", {}),
        ("kr8s._api",),
    )


def _kopf() -> _Client:
    # kopf makes this object when it logs in, and sends every request through it.
    login = ("kopf._cogs.clients.auth", "APIContext", "__init__")
    return _Client([Sender(*login, lambda call: call["info"].server)])


_CLIENTS = [
    _official("kubernetes", "", "create_websocket"),
    _official("kubernetes.aio", "WsApiClient", "request"),
    _official("kubernetes_asyncio", "WsApiClient", "request"),
    _lightkube(),
    _pykube(),
    _kr8s(),
    _kopf(),
]
SENDERS = [sender for client in _CLIENTS for sender in client.senders]


@contextmanager
def as_default_cluster(cluster: Cluster) -> Iterator[None]:
    """Make a server the default cluster of every client, for the length of a block."""
    # Some clients read KUBECONFIG when they are imported. So all are imported before it changes,
    # or one that the test imports would keep this server for good.
    imported = [(client.redirect, list(map(_installed, client.modules))) for client in _CLIENTS]
    with ExitStack() as undo:
        set_environment(undo, cluster.kubeconfig)
        for redirect, modules in imported:
            if redirect and all(modules):
                redirect(undo, cluster, *modules)
        yield


def _installed(name: str) -> ModuleType | None:
    """Import a client if that can be done. The test may never use it, so it must not fail here."""
    with warnings.catch_warnings(action="ignore"), suppress(Exception):
        return importlib.import_module(name)
    return None
