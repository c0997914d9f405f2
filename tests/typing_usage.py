"""Never run. mypy checks that the public API infers what users expect."""

from typing import Any, assert_type

import kopf
import kr8s
import lightkube
from kubernetes.aio import client as aio
from kubernetes.client import ApiClient, AppsV1Api, CustomObjectsApi, V1Deployment
from lightkube.resources.core_v1 import ConfigMap

import kconflict
from kconflict.kopf import requeue_on_conflict


def official(apps: AppsV1Api, name: Any) -> None:
    web = kconflict.ObjectRef(apps.read_namespaced_deployment, name, "default")
    assert_type(web.update(lambda obj: assert_type(obj, V1Deployment)).object, V1Deployment)
    assert_type(web.delete().object, V1Deployment | None)
    web.update(str.upper)  # type: ignore[arg-type]
    web.update(
        lambda obj: obj.spec and obj.spec.template.spec and obj.spec.template.spec.containers.pop()
    )
    web.delete(only_if=lambda obj: obj.metadata and obj.metadata.labels)

    async def edit(deployment: V1Deployment) -> None: ...

    web.update(edit)  # type: ignore[arg-type]
    web.update_status(edit)  # type: ignore[arg-type]
    web.create_or_update(edit, initial={})  # type: ignore[arg-type]
    web.delete(only_if=edit)  # type: ignore[arg-type]


def custom_object(custom: CustomObjectsApi, name: Any) -> None:
    read = custom.get_namespaced_custom_object
    widget = kconflict.ObjectRef(read, "example.com", "v1", "default", "widgets", name)
    widget.update(lambda obj: obj["spec"].update(replicas=1))
    assert_type(widget, kconflict.ObjectRef[dict[str, Any]])
    gizmo = kconflict.ObjectRef(custom.get_cluster_custom_object, "a.io", "v1", "gizmos", "a")
    assert_type(gizmo.update(lambda obj: obj["spec"].pop("a")).object, dict[str, Any])

    async def edit(obj: dict[str, Any]) -> dict[str, Any]:
        return obj

    widget.update(edit)  # type: ignore[arg-type]


async def custom_object_async(custom: aio.CustomObjectsApi) -> None:
    read = custom.get_namespaced_custom_object
    widget = kconflict.AsyncObjectRef(read, "example.com", "v1", "default", "widgets", "a")
    assert_type(await widget.get(), dict[str, Any])


async def official_async(apps: aio.AppsV1Api) -> None:
    web = kconflict.AsyncObjectRef(apps.read_namespaced_deployment, "web", "default")
    assert_type((await web.add_finalizer("example.com/x")).object, aio.V1Deployment)


def others(client: lightkube.Client) -> None:
    settings = kconflict.ObjectRef(client.get, ConfigMap, "web", namespace="default")
    assert_type(settings.update(lambda obj: assert_type(obj, ConfigMap)).object, ConfigMap)
    pod = kconflict.ObjectRef(kr8s.objects.Pod.get, "web")
    assert_type(pod.update(lambda obj: None).object, kr8s.objects.Pod)


async def others_async(client: lightkube.AsyncClient) -> None:
    settings = kconflict.AsyncObjectRef(client.get, ConfigMap, "web", namespace="default")
    assert_type((await settings.update(lambda obj: None)).object, ConfigMap)
    pod = kconflict.AsyncObjectRef(kr8s.asyncio.objects.Pod.get, "web")
    assert_type((await pod.update(lambda obj: None)).object, kr8s.asyncio.objects.Pod)


@kconflict.retry_on_conflict
def bare(name: str) -> int:
    return len(name)


@requeue_on_conflict(max_wait=5)
@kconflict.retry_on_conflict(attempts=3)
async def with_options(name: str) -> int:
    return len(name)


async def decorated() -> None:
    assert_type(bare("web"), int)
    assert_type(await with_options("web"), int)
    bare(1)  # type: ignore[arg-type]


def in_a_test(server: kconflict.testing.FakeApiServer) -> None:
    assert_type(server.api_client(), ApiClient)
    assert_type(server.check_conflicts(lambda: None), list[kconflict.testing.RecordedRequest])


def in_hand(api: ApiClient, deployment: V1Deployment, body: kopf.Body) -> None:
    assert_type(kconflict.ObjectRef.of(deployment, api).get(), V1Deployment)
    assert_type(kconflict.ObjectRef.of(deployment, api, namespace="a").get(), V1Deployment)
    ref = kconflict.ObjectRef.of(body, api)
    assert_type(ref.apply({"spec": {}}, field_manager="a").object, dict[str, Any])
    ref.update(lambda obj: obj["spec"].clear(), scope="/spec", seen=body, combine=True)
