"""The fixtures that the tests of writes, clients, JSON and the transport share."""

import pytest
from kubernetes.client import CoreV1Api

from kconflict import ObjectRef
from tests.support import clients
from tests.support.helpers import api_client
from tests.support.objects import CONFIG_MAP


@pytest.fixture(params=clients.NAMES)
def client(request, relay, tmp_path):
    """Each client in turn, on the real server behind the relay."""
    client = clients.Client(request.param, relay.kubeconfig, tmp_path)
    yield client
    client.close()


@pytest.fixture
def web(client, thing):
    """A Deployment, or for the custom-object clients a Widget, with `spec.replicas` at 1."""
    return thing(client.kind).create()


@pytest.fixture
def counter(thing):
    return thing(CONFIG_MAP).create()


@pytest.fixture
def ref_to(api):
    """Makes a ref to a ConfigMap on the official typed client."""
    core = CoreV1Api(api)
    return lambda item: ObjectRef(core.read_namespaced_config_map, item.name, item.namespace)


@pytest.fixture
def relayed(relay):
    """Makes a ref to a ConfigMap, on one official typed client behind the relay."""
    core = CoreV1Api(api_client(relay.kubeconfig))
    return lambda item: ObjectRef(core.read_namespaced_config_map, item.name, item.namespace)


@pytest.fixture
def dict_ref(relay):
    """Makes a ref that works on dicts, on one official client behind the relay."""
    api = api_client(relay.kubeconfig)
    return lambda item: ObjectRef.of(item.kind.manifest(item.name, namespace=item.namespace), api)
