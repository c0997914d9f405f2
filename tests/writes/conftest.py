import pytest
from kubernetes.client import CoreV1Api

from kconflict import ObjectRef
from tests.support import clients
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
