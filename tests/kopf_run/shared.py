"""An operator whose widgets all write the same key of one ConfigMap. That of "a" conflicts."""

import os

import kopf
from kubernetes import client, config

import kconflict.kopf

core = client.CoreV1Api(config.new_client_from_config(os.environ["KUBECONFIG"]))
kconflict.kopf.install()


@kopf.on.create("widgets")
@kopf.on.update("widgets")
def register(name, namespace, reason, logger, **_):
    metadata = {"resourceVersion": "1"} if (name, reason) == ("a", "create") else {}
    try:
        body = {"metadata": metadata, "data": {"last": name}}
        core.patch_namespaced_config_map("shared", namespace, body)
    except client.ApiException:
        logger.exception("Could not register")
