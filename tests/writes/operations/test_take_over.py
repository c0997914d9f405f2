"""`apply` on an object that an earlier release created with plain writes."""

import pytest
from kubernetes.client import ApiException, AutoscalingV1Api, AutoscalingV2Api, CoreV1Api

from kconflict import ObjectRef
from tests.support.objects import CONFIG_MAP, DEPLOYMENT, GIZMO, container

OPTIONS = {"field_manager": "op", "take_over": ["old"]}


def created_by_old(item, body=None):
    item.rest.create(
        f"{item.collection}?fieldManager=old", item.kind.manifest(item.name) | (body or {})
    )
    return item


def deployment(image, *names):
    spec = DEPLOYMENT.manifest("")["spec"]
    del spec["replicas"]
    env = [{"name": name, "value": "1"} for name in names]
    spec["template"]["spec"]["containers"] = [container("web", image=image, env=env)]
    return {"spec": spec}


def managers(item):
    return sorted(
        (entry["manager"], entry["operation"]) for entry in item.metadata["managedFields"]
    )


def test_deployment_ends_as_the_manifest_says(thing, rest, dict_ref, relay, logged):
    web = created_by_old(thing(DEPLOYMENT), deployment("a", "KEEP", "OLD"))
    rest.merge(f"{web.path}/status", {"status": {"replicas": 3}}, "old")
    rest.merge(f"{web.path}/scale", {"spec": {"replicas": 5}}, "autoscaler")
    web.touch()
    ref = dict_ref(web)
    assert ref.apply(deployment("b", "KEEP"), **OPTIONS).outcome == "updated"
    stored = web.get()
    [app] = stored["spec"]["template"]["spec"]["containers"]
    assert (app["image"], [one["name"] for one in app["env"]]) == ("b", ["KEEP"])
    assert (stored["spec"]["replicas"], stored["status"]["replicas"]) == (5, 3)
    assert "rival" in stored["metadata"]["labels"]

    relay.requests.clear()
    assert ref.apply(deployment("b", "KEEP"), **OPTIONS).outcome == "unchanged"
    assert (len(relay.writes), logged("WARNING")) == (1, [])


def test_service_gets_its_new_port_and_keeps_its_address(api, namespace):
    def service(port):
        head = {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "web"}}
        return head | {"spec": {"ports": [{"name": "http", "port": port}]}}

    old = CoreV1Api(api).create_namespaced_service(namespace, service(80))
    new = (
        ObjectRef.of(old, api)
        .apply(service(81), field_manager="op", take_over=["OpenAPI-Generator"])
        .object
    )
    assert ([port.port for port in new.spec.ports], new.spec.cluster_ip) == (
        [81],
        old.spec.cluster_ip,
    )


def test_defaulted_field_goes_back_to_its_default(thing, dict_ref):
    web = created_by_old(thing(DEPLOYMENT))
    web.rest.merge(web.path, {"spec": {"replicas": 4}}, "old")
    assert dict_ref(web).apply(deployment("a"), **OPTIONS).object["spec"]["replicas"] == 1


def test_status_without_a_subresource_stays(thing, dict_ref, relay):
    gizmo = created_by_old(thing(GIZMO), {"status": {"ready": True}, "spec": {"free": {"a": 1}}})
    for outcome, writes in (("updated", 2), ("unchanged", 3)):
        result = dict_ref(gizmo).apply({"spec": {"replicas": 2}}, **OPTIONS)
        assert (result.outcome, len(relay.writes)) == (outcome, writes)
        assert (result.object["spec"], result.object["status"]) == (
            {"replicas": 2},
            {"ready": True},
        )


def test_every_client_retries_it_and_may_name_itself(client, thing, relay):
    item = created_by_old(thing(client.kind))
    relay.once("PATCH", item.touch)
    spec = item.kind.manifest("")["spec"] | {"replicas": 7}
    result = client.ref(item).apply({"spec": spec}, field_manager="old", take_over=["old"])
    assert (result.outcome, result.attempts, item.replicas) == ("updated", 2, 7)
    assert managers(item) == [("old", "Apply"), ("rival", "Update")]


def test_only_plain_writes_of_the_named_managers_are_taken(thing, dict_ref):
    settings = created_by_old(thing(CONFIG_MAP))
    ref = dict_ref(settings)
    ref.apply({"data": {"applied": "1"}}, field_manager="old")
    settings.merge({"data": {"theirs": "1"}})
    assert ref.apply({}, **OPTIONS).object["data"] == {"applied": "1", "theirs": "1"}
    with pytest.raises(ApiException, match="rival"):
        ref.apply({"data": {"theirs": "2"}}, **OPTIONS)


def test_missing_object_is_created_and_bad_names_are_refused(thing, dict_ref, relay):
    ref = dict_ref(thing(CONFIG_MAP))
    for bad in (True, [1], [""]):
        with pytest.raises((TypeError, ValueError), match="take_over"):
            ref.apply({}, field_manager="op", take_over=bad)
    assert (ref.apply({}, **OPTIONS).outcome, len(relay.writes)) == ("created", 1)


@pytest.mark.parametrize("ours", [{}, {"old": 1}])
def test_others_key_in_a_map_that_the_manifest_drops_stays(thing, dict_ref, ours):
    gizmo = created_by_old(thing(GIZMO), {"spec": {"free": {"tuning": ours}}})
    gizmo.merge({"spec": {"free": {"tuning": {"theirs": 1}}}})
    result = dict_ref(gizmo).apply({"spec": {"replicas": 2}}, **OPTIONS)
    assert result.object["spec"] == {"replicas": 2, "free": {"tuning": {"theirs": 1}}}


def owner(name):
    return {"apiVersion": "v1", "kind": "ConfigMap", "name": name, "uid": name}


def test_later_writes_of_the_operator_are_not_taken(counter, ref_to):
    ref = ref_to(counter)
    options = {"field_manager": "op", "take_over": ["OpenAPI-Generator"]}
    ref.apply({"data": {"a": "1"}}, **options)
    ref.add_finalizer("example.com/cleanup")
    ref.update(lambda obj: obj.data.update(b="2"))
    assert ref.apply({"data": {"a": "1"}}, **options).outcome == "unchanged"
    assert counter.get()["data"] == {"count": "0", "a": "1", "b": "2"}
    assert counter.metadata["finalizers"] == ["example.com/cleanup"]


@pytest.mark.parametrize("kind", [CONFIG_MAP, GIZMO])
@pytest.mark.parametrize("named", [[], ["a"], ["a", "b"], ["c"]])
def test_only_named_finalizers_and_owners_are_taken(thing, dict_ref, kind, named):
    def metadata(names):
        finalizers = [f"example.com/{name}" for name in names]
        return {"finalizers": finalizers, "ownerReferences": [owner(name) for name in names]}

    def stored():
        found = item.metadata
        finalizers = {name.removeprefix("example.com/") for name in found.get("finalizers", [])}
        assert finalizers == {one["uid"] for one in found.get("ownerReferences", [])}
        return finalizers

    item = thing(kind)
    old = {"name": item.name, "labels": {"old": "1"}, **metadata(["a", "b"])}
    ref = dict_ref(created_by_old(item, {"metadata": old}))
    ref.apply({"metadata": {"labels": {"new": "1"}, **metadata(named)}}, **OPTIONS)
    assert (stored(), item.metadata["labels"]) == ({"a", "b", *named}, {"new": "1"})
    ref.apply({"metadata": {"labels": {"new": "1"}}}, **OPTIONS)
    assert stored() == {"a", "b"} - set(named)


@pytest.mark.parametrize("patched_through_v2", [True, False])
def test_old_manager_that_wrote_through_another_api_version(api, namespace, patched_through_v2):
    spec = {"maxReplicas": 3, "scaleTargetRef": {"kind": "Deployment", "name": "web"}}
    spec["scaleTargetRef"]["apiVersion"] = "apps/v1"
    old = spec | {"minReplicas": 2, "targetCPUUtilizationPercentage": 50}
    AutoscalingV1Api(api).create_namespaced_horizontal_pod_autoscaler(
        namespace, {"metadata": {"name": "web"}, "spec": old}, field_manager="old"
    )
    v2 = AutoscalingV2Api(api)
    if patched_through_v2:
        patch = {"spec": {"behavior": {"scaleDown": {"stabilizationWindowSeconds": 60}}}}
        v2.patch_namespaced_horizontal_pod_autoscaler("web", namespace, patch, field_manager="old")
    ref = ObjectRef(v2.read_namespaced_horizontal_pod_autoscaler, "web", namespace)
    new = ref.apply({"spec": spec | {"maxReplicas": 4}}, **OPTIONS).object.spec
    assert (new.behavior, new.min_replicas, new.max_replicas) == (None, 1, 4)
