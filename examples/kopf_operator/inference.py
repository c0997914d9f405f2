"""An InferenceService owns a Deployment, and reports how far that has come in status.phase."""

import threading

import kopf
import structlog
from kubernetes import client, config

import kconflict

GROUP, VERSION, PLURAL = "serving.example.com", "v1", "inferenceservices"
LABEL = f"{GROUP}/service"

# structlog writes through the stdlib, so that kopf's --verbose and --log-format apply to it.
structlog.configure(
    processors=[
        structlog.stdlib.filter_by_level,
        kconflict.DowngradeConflicts(),
        structlog.processors.format_exc_info,
        structlog.processors.LogfmtRenderer(key_order=["event"]),
    ],
    wrapper_class=structlog.stdlib.BoundLogger,
    logger_factory=structlog.stdlib.LoggerFactory(),
)
log = structlog.get_logger("inference")

# kopf runs the handlers of a service and of its Deployment side by side. Without this, one of
# them could bring back the Deployment that the other has just removed.
one_at_a_time = threading.Lock()


@kopf.on.startup()
def configure(settings, memo, **_):
    settings.persistence.finalizer = f"{GROUP}/cleanup"
    # By default kopf also keeps its progress in the status, which is ours.
    settings.persistence.progress_storage = kopf.AnnotationsProgressStorage()
    config.load_config()
    memo.api = client.ApiClient()


@kopf.on.resume(GROUP, VERSION, PLURAL)
@kopf.on.create(GROUP, VERSION, PLURAL)
@kopf.on.update(GROUP, VERSION, PLURAL, field="spec")
def service_changed(name, namespace, memo, **_):
    reconcile(name, namespace, memo.api)


@kopf.on.event("apps", "v1", "deployments", labels={LABEL: kopf.PRESENT})
def deployment_changed(labels, namespace, memo, **_):
    # kopf never retries an event handler. ObjectRef retries by itself, so it does not have to.
    reconcile(labels[LABEL], namespace, memo.api)


@kopf.on.delete(GROUP, VERSION, PLURAL)
def service_deleted(body, memo, **_):
    manifest = deployment_of(body)
    owners = manifest["metadata"]["ownerReferences"]
    with one_at_a_time:
        kconflict.ObjectRef.of(manifest, memo.api).delete(
            only_if=lambda current: current["metadata"].get("ownerReferences") == owners
        )


def reconcile(name, namespace, api):
    read = client.CustomObjectsApi(api).get_namespaced_custom_object
    ref = kconflict.ObjectRef(read, GROUP, VERSION, namespace, PLURAL, name)
    with one_at_a_time:
        try:
            service = ref.get()
        except client.ApiException as error:
            if error.status == 404:
                return
            raise
        if service["metadata"].get("deletionTimestamp"):
            return
        # Sidecars and the labels of others stay. `force` takes back only the fields in the
        # manifest, and a stranger's Deployment of this name is refused for its selector.
        manifest = deployment_of(service)
        deployment = kconflict.ObjectRef.of(manifest, api)
        applied = deployment.apply(manifest, field_manager="inference", force=True)
        phase = phase_of(applied.object)
        reported = ref.update_status(lambda obj: obj.update(status={"phase": phase}), seen=service)
    if applied.outcome != "unchanged" or reported.outcome != "unchanged":
        key = f"{namespace}/{name}"
        log.info("Reconciled", service=key, deployment=str(applied.outcome), phase=phase)


def deployment_of(service):
    name, spec = service["metadata"]["name"], service["spec"]
    labels, containers = {LABEL: name}, [{"name": "model", "image": spec["image"]}]
    pod = {"metadata": {"labels": labels}, "spec": {"containers": containers}}
    manifest = {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": name, "namespace": service["metadata"]["namespace"], "labels": labels},
        "spec": {
            "replicas": spec["replicas"],
            "selector": {"matchLabels": labels},
            "template": pod,
        },
    }
    kopf.append_owner_reference(manifest, owner=service)
    return manifest


def phase_of(deployment):
    status, desired = deployment["status"], deployment["spec"]["replicas"]
    ready, generation = status.get("readyReplicas", 0), deployment["metadata"]["generation"]
    if desired == ready == 0:
        return "Stopped"
    if not status:
        return "Creating"
    is_current = status.get("observedGeneration", generation) >= generation
    rolled_out = is_current and status.get("updatedReplicas", desired) == desired
    return "Ready" if ready == desired and rolled_out else "Progressing"
