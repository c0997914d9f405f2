"""Every client's plain calls are seen."""

import functools

import kr8s
import pykube
import pytest
from lightkube.resources.core_v1 import ConfigMap

import kconflict
from tests.follow_up.conftest import log
from tests.support import clients
from tests.support.objects import CONFIG_MAP


def typed(client, name, namespace, _):
    core = client._module("client").CoreV1Api(client.api)
    call = functools.partial(client.call, core.replace_namespaced_config_map, name, namespace)
    return call, lambda: client.call(core.read_namespaced_config_map, name, namespace)


def dynamic(client, name, namespace, _):
    resource = clients.wait(client._dynamic.resources.get(api_version="v1", kind="ConfigMap"))

    def write(body):
        result = clients.wait(resource.replace(body=body, namespace=namespace))
        if result.kind == "Status":  # kubernetes_asyncio's does not raise.
            log.error("failed", extra={"error": result.to_dict()})

    return write, lambda: clients.wait(resource.get(name=name, namespace=namespace))


def lightkube(client, name, namespace, _):
    return (
        lambda body: clients.wait(client.api.replace(ConfigMap.from_dict(body))),
        lambda: clients.wait(client.api.get(ConfigMap, name, namespace=namespace)),
    )


def kr8s_(client, name, namespace, _):
    cls = (kr8s.asyncio if client.is_async else kr8s).objects.ConfigMap
    return (
        lambda body: clients.wait(cls(body, api=client.api).patch(body)),
        lambda: clients.wait(cls.get(name, namespace=namespace, api=client.api)),
    )


def pykube_(_, name, namespace, kubeconfig):
    api = pykube.HTTPClient(pykube.KubeConfig.from_file(kubeconfig))
    return (
        lambda body: pykube.ConfigMap(api, body).update(),
        lambda: pykube.ConfigMap.objects(api, namespace).get(name=name),
    )


CALLS = {
    **{name: typed for name in clients.NAMES if name.endswith("typed")},
    **{name: dynamic for name in clients.NAMES if name.endswith("dynamic")},
    **dict.fromkeys(["lightkube:sync", "lightkube:async"], lightkube),
    **dict.fromkeys(["kr8s:sync", "kr8s:async"], kr8s_),
    "pykube": pykube_,
}


@pytest.mark.parametrize("name", CALLS)
def test_write_read_and_nothing(name, thing, namespace, plane, tmp_path, wait, caplog):
    config_map = thing(CONFIG_MAP).create()
    stale = config_map.get()
    config_map.touch()
    client = clients.Client(name.replace("pykube", "kubernetes:typed"), plane.kubeconfig, tmp_path)
    write, read = CALLS[name](client, config_map.name, namespace, plane.kubeconfig)
    ref = None if name == "pykube" else client.ref(thing(client.kind, "other").create())
    kconflict.install()

    def save(body):
        try:
            write(body)
        except Exception:
            log.exception("failed")

    for then in (lambda: save(config_map.get()), read, lambda: None):
        save(stale)
        then()
        wait()
    if ref:
        assert ref.update(clients.scale_up).outcome == "updated"
    client.close()
    reports = [r for r in caplog.records if r.name == "operator"]
    assert [(r.levelname, r.conflict_namespace) for r in reports] == [
        ("WARNING", namespace),
        ("ERROR", namespace),
    ]


@pytest.mark.parametrize("name", CALLS)
def test_object_ref_that_gets_its_not_found_settles(name, web, plane, tmp_path, wait, loud):
    client = clients.Client(name.replace("pykube", "pykube:sync"), plane.kubeconfig, tmp_path)
    client.kind = CONFIG_MAP
    kconflict.install()
    web.log_conflict()
    web.thing.delete()
    with clients.raises_http(404, client):
        client.ref(web.thing).get()
    client.close()
    wait()
    assert loud() == []


@pytest.mark.parametrize("name", CALLS)
def test_object_ref_that_finds_it_gone_settles(name, web, plane, tmp_path, wait, loud):
    client = clients.Client(name.replace("pykube", "pykube:sync"), plane.kubeconfig, tmp_path)
    client.kind = CONFIG_MAP
    kconflict.install()
    web.log_conflict()
    web.thing.delete()
    assert client.ref(web.thing).remove_finalizer("example.com/a").outcome == "gone"
    client.close()
    wait()
    assert loud() == []
