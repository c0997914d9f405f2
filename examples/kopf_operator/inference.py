"""An InferenceService owns a Deployment, and reports how far that has come in status.phase."""

import threading

import kopf
import structlog
from kubernetes import client, config

import kconflict
from kconflict.kopf import requeue_on_conflict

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
    memo.apps, memo.custom = client.AppsV1Api(), client.CustomObjectsApi()


@kopf.on.resume(GROUP, VERSION, PLURAL)
@kopf.on.create(GROUP, VERSION, PLURAL)
@kopf.on.update(GROUP, VERSION, PLURAL, field="spec")
@requeue_on_conflict
def service_changed(name, namespace, memo, **_):
    reconcile(name, namespace, memo)


@kopf.on.event("apps", "v1", "deployments", labels={LABEL: kopf.PRESENT})
def deployment_changed(labels, namespace, memo, **_):
    # kopf never retries an event handler. ObjectRef retries by itself, so it does not have to.
    reconcile(labels[LABEL], namespace, memo)


@kopf.on.delete(GROUP, VERSION, PLURAL)
def service_deleted(name, namespace, uid, memo, **_):
    deployment = kconflict.ObjectRef(memo.apps.read_namespaced_deployment, name, namespace)
    with one_at_a_time:
        result = deployment.delete(only_if=lambda current: is_owned(current, uid))
    log.info("Cleaned up", service=f"{namespace}/{name}", deployment=str(result.outcome))


def reconcile(name, namespace, memo):
    read_service = memo.custom.get_namespaced_custom_object
    where = (GROUP, VERSION, namespace, PLURAL, name)
    with one_at_a_time:
        try:
            service = read_service(*where, _request_timeout=30)
        except client.ApiException as error:
            if error.status == 404:
                return
            raise
        if service["metadata"].get("deletionTimestamp"):
            return

        deployment = kconflict.ObjectRef(memo.apps.read_namespaced_deployment, name, namespace)
        applied = deployment.create_or_update(
            lambda current: apply_spec(current, service), initial=new_deployment(service)
        )
        phase = phase_of(applied.object)
        reported = kconflict.ObjectRef(read_service, *where).update_status(
            lambda current: current.setdefault("status", {}).update(phase=phase),
            uid=service["metadata"]["uid"],
        )
    if applied.outcome != "unchanged" or reported.outcome != "unchanged":
        key = f"{namespace}/{name}"
        log.info("Reconciled", service=key, deployment=str(applied.outcome), phase=phase)


def new_deployment(service):
    labels = {LABEL: service["metadata"]["name"]}
    pod = {"metadata": {"labels": labels}, "spec": {"containers": [{"name": "model"}]}}
    manifest = {
        "metadata": {"labels": labels},
        "spec": {"selector": {"matchLabels": labels}, "template": pod},
    }
    kopf.append_owner_reference(manifest, owner=service)
    return manifest


def apply_spec(deployment, service):
    """Sets only our own fields. Defaults, sidecars and the labels of others stay as they are."""
    if not is_owned(deployment, service["metadata"]["uid"]):
        raise kopf.PermanentError("A Deployment of this name exists, and belongs to someone else.")
    deployment.spec.replicas = service["spec"]["replicas"]
    for container in deployment.spec.template.spec.containers:
        if container.name == "model":
            container.image = service["spec"]["image"]


def is_owned(deployment, uid):
    return any(owner.uid == uid for owner in deployment.metadata.owner_references or ())


def phase_of(deployment):
    status, desired = deployment.status, deployment.spec.replicas
    ready = status.ready_replicas or 0
    if desired == ready == 0:
        return "Stopped"
    if not (status.observed_generation or status.replicas or ready):
        return "Creating"
    generation = deployment.metadata.generation
    is_current = (status.observed_generation or generation) >= generation
    rolled_out = is_current and status.updated_replicas in (None, desired)
    return "Ready" if ready == desired and rolled_out else "Progressing"
