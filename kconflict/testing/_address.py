"""What a request's path names."""

import re

from kconflict._address import UrlParts

_BUILT_IN_GROUPS = re.compile(r"[^.]*|(?!gateway\.)[\w.]+\.k8s\.io")
_WITHOUT_STATUS = (
    "ClusterRole ClusterRoleBinding ConfigMap EndpointSlice Endpoints Event Lease NetworkPolicy "
    "Role RoleBinding Secret ServiceAccount StorageClass"
)
_WITH_STATUS = (
    "CronJob CustomResourceDefinition DaemonSet Deployment HorizontalPodAutoscaler Ingress Job "
    "Namespace Node PersistentVolume PersistentVolumeClaim Pod PodDisruptionBudget ReplicaSet "
    "ResourceQuota Service StatefulSet"
)


def _plural(kind: str) -> str:
    return re.sub(r"ys$", "ies", kind.lower() + ("es" if kind.endswith("ss") else "s"))


# Typed clients leave `kind` out of a create, and the real server knows it from the path.
_KINDS = {_plural(kind): kind for kind in f"{_WITH_STATUS} {_WITHOUT_STATUS}".split()}
_KINDS["endpoints"] = "Endpoints"


class Address(UrlParts):
    @property
    def key(self) -> tuple[str, str, str, str]:
        return self.group, self.plural, self.namespace, self.name

    @property
    def api_version(self) -> str:
        return f"{self.group}/{self.version}" if self.group else self.version

    @property
    def is_built_in(self) -> bool:
        return _BUILT_IN_GROUPS.fullmatch(self.group) is not None

    @property
    def kind(self) -> str | None:
        return _KINDS.get(self.plural) if self.is_built_in else None

    @property
    def has_status(self) -> bool:
        return self.kind not in _WITHOUT_STATUS.split()

    def qualified(self, word: str) -> str:
        return f"{word}.{self.group}" if self.group else word
