"""The kinds that Kubernetes 1.34 stores without a CRD."""

from typing import NamedTuple

from kconflict._address import Address, usual_plural

CRDS = "customresourcedefinitions.apiextensions.k8s.io"


class ServedKind(NamedTuple):
    """What discovery says about one kind of object."""

    plural: str
    kind: str
    namespaced: bool
    has_status: bool = False  # Its status is written through the /status subresource.


# ^ marks a kind that is in no namespace, and + one with a status subresource.
_TABLE = {
    "v1": "ConfigMap Endpoints Event LimitRange Namespace^+ Node^+ PersistentVolume^+ "
    "PersistentVolumeClaim+ Pod+ PodTemplate ReplicationController+ ResourceQuota+ Secret "
    "Service+ ServiceAccount",
    "admissionregistration.k8s.io/v1": "MutatingWebhookConfiguration^ ValidatingAdmissionPolicy^+ "
    "ValidatingAdmissionPolicyBinding^ ValidatingWebhookConfiguration^",
    "apiextensions.k8s.io/v1": "CustomResourceDefinition^+",
    "apiregistration.k8s.io/v1": "APIService^+",
    "apps/v1": "ControllerRevision DaemonSet+ Deployment+ ReplicaSet+ StatefulSet+",
    "autoscaling/v1": "HorizontalPodAutoscaler+",
    "autoscaling/v2": "HorizontalPodAutoscaler+",
    "batch/v1": "CronJob+ Job+",
    "certificates.k8s.io/v1": "CertificateSigningRequest^+",
    "coordination.k8s.io/v1": "Lease",
    "discovery.k8s.io/v1": "EndpointSlice",
    "events.k8s.io/v1": "Event",
    "flowcontrol.apiserver.k8s.io/v1": "FlowSchema^+ PriorityLevelConfiguration^+",
    "networking.k8s.io/v1": "IPAddress^ Ingress+ IngressClass^ NetworkPolicy ServiceCIDR^+",
    "node.k8s.io/v1": "RuntimeClass^",
    "policy/v1": "PodDisruptionBudget+",
    "rbac.authorization.k8s.io/v1": "ClusterRole^ ClusterRoleBinding^ Role RoleBinding",
    "resource.k8s.io/v1": "DeviceClass^ ResourceClaim+ ResourceClaimTemplate ResourceSlice^",
    "scheduling.k8s.io/v1": "PriorityClass^",
    "storage.k8s.io/v1": "CSIDriver^ CSINode^ CSIStorageCapacity StorageClass^ VolumeAttachment^+ "
    "VolumeAttributesClass^",
}


def _resource(entry: str) -> ServedKind:
    kind = entry.rstrip("^+")
    return ServedKind(usual_plural(kind), kind, "^" not in entry, "+" in entry)


BY_API_VERSION = {version: list(map(_resource, row.split())) for version, row in _TABLE.items()}
BY_PLURAL = {resource.plural: resource for row in BY_API_VERSION.values() for resource in row}


def address_in(path: str) -> Address | None:
    """Return what a path names. A built-in kind is filled in, as typed clients send none."""
    at = Address.parse(path)
    return at and with_kind(at)


def with_kind(at: Address) -> Address:
    known = BY_PLURAL.get(at.plural) if at.is_built_in else None
    return at._replace(kind=known.kind) if known else at
