"""Ports, kubeconfigs, clients and waiting."""

import json
import socket
import time
from pathlib import Path

from kubernetes import client, config


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def write_kubeconfig(path, server, token, ca=None):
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
    Path(path).write_text(json.dumps(kubeconfig))
    return str(path)


def api_client(kubeconfig, **settings):
    configuration = client.Configuration()
    config.load_kube_config(kubeconfig, client_configuration=configuration)
    for name, value in {"connection_pool_maxsize": 64, "proxy": None, **settings}.items():
        setattr(configuration, name, value)
    return client.ApiClient(configuration)


def eventually(check, timeout=60, what="the condition"):
    """The first true result of `check`. The timeout is a net, not a measure."""
    deadline = time.monotonic() + timeout
    while not (result := check()):
        assert time.monotonic() < deadline, f"Timed out waiting for {what}."
        time.sleep(0.02)
    return result
