"""Ports, kubeconfigs, clients and waiting."""

import time

from kubernetes import client, config

from tests.support.private import reserve_port as free_port
from tests.support.private import write_kubeconfig

__all__ = ["api_client", "eventually", "free_port", "write_kubeconfig"]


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
