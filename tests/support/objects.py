"""The kinds and manifests that the tests use."""

import itertools
from typing import NamedTuple

from tests.support.helpers import eventually

CRDS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"


class Kind(NamedTuple):
    group: str
    kind: str
    plural: str
    namespaced: bool = True

    @property
    def api_version(self):
        return f"{self.group}/v1" if self.group else "v1"

    def collection(self, namespace):
        scope = f"/namespaces/{namespace}" if self.namespaced else ""
        return f"/{'apis' if self.group else 'api'}/{self.api_version}{scope}/{self.plural}"

    def manifest(self, name, **metadata):
        head = {"apiVersion": self.api_version, "kind": self.kind}
        return {**head, "metadata": {"name": name, **metadata}, **_contents(self)}


CONFIG_MAP = Kind("", "ConfigMap", "configmaps")
SECRET = Kind("", "Secret", "secrets")
DEPLOYMENT = Kind("apps", "Deployment", "deployments")
LEASE = Kind("coordination.k8s.io", "Lease", "leases")
NODE = Kind("", "Node", "nodes", namespaced=False)
WIDGET = Kind("example.com", "Widget", "widgets")
GIZMO = Kind("example.com", "Gizmo", "gizmos", namespaced=False)  # Has no status subresource.
POD = Kind("", "Pod", "pods")
KINDS = (CONFIG_MAP, SECRET, DEPLOYMENT, LEASE, NODE, WIDGET, GIZMO, POD)


def _contents(kind):
    if kind is DEPLOYMENT:
        labels = {"app": "web"}
        pod = {"metadata": {"labels": labels}, "spec": {"containers": [container("web")]}}
        return {"spec": {"replicas": 1, "selector": {"matchLabels": labels}, "template": pod}}
    if kind is POD:
        return {"spec": {"containers": [container("web")]}}
    if kind is CONFIG_MAP:
        return {"data": {"count": "0"}}
    return {"spec": {"replicas": 1}} if kind in (WIDGET, GIZMO) else {}


def write_stale(core, name, namespace):
    """Gets a real 409 on a ConfigMap that exists, from the official client."""
    stale = {"metadata": {"name": name, "resourceVersion": "1"}}
    core.replace_namespaced_config_map(name, namespace, stale)


def increment(config_map):
    config_map.data["count"] = str(int(config_map.data["count"]) + 1)


def container(name, **fields):
    return {"name": name, "image": f"example.com/{name}", **fields}


def crd(kind):
    counts = {
        "type": "object",
        "properties": {
            "replicas": {"type": "integer", "minimum": 0},
            "free": {"type": "object", "x-kubernetes-preserve-unknown-fields": True},
        },
    }
    status = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    schema = {"type": "object", "properties": {"spec": counts, "status": status}}
    version = {"name": "v1", "served": True, "storage": True, "schema": {"openAPIV3Schema": schema}}
    if kind is not GIZMO:
        scale = {"specReplicasPath": ".spec.replicas", "statusReplicasPath": ".status.replicas"}
        version["subresources"] = {"status": {}, "scale": scale}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{kind.plural}.{kind.group}"},
        "spec": {
            "group": kind.group,
            "scope": "Namespaced" if kind.namespaced else "Cluster",
            "names": {"kind": kind.kind, "plural": kind.plural},
            "versions": [version],
        },
    }


def install_crd(rest, manifest):
    rest.create(CRDS, manifest)
    spec = manifest["spec"]
    served = f"/apis/{spec['group']}/{spec['versions'][0]['name']}"
    eventually(lambda: rest.exists(f"{served}/{spec['names']['plural']}"))
    eventually(lambda: spec["names"]["plural"] in str(rest.send("GET", served).body))


_rival_writes = itertools.count()


class Thing:
    """One object on the server, and what a rival can do to it."""

    def __init__(self, rest, kind, namespace, name):
        self.rest, self.kind, self.name = rest, kind, name
        self.namespace = namespace if kind.namespaced else None
        self.collection = kind.collection(namespace)
        self.path = f"{self.collection}/{name}"

    def create(self, body=None, **metadata):
        self.rest.create(self.collection, self.kind.manifest(self.name, **metadata) | (body or {}))
        return self

    def get(self):
        return self.rest.get(self.path)

    def exists(self):
        return self.rest.exists(self.path)

    def merge(self, patch):
        return self.rest.merge(self.path, patch)

    def touch(self):
        return self.merge({"metadata": {"labels": {"rival": str(next(_rival_writes))}}})

    def delete(self):
        return self.rest.delete(self.path)

    def recreate(self):
        self.delete()
        return self.create()

    @property
    def replicas(self):
        return self.get()["spec"]["replicas"]

    @property
    def metadata(self):
        return self.get()["metadata"]
