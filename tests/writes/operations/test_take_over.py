"""`apply` on an object that an earlier release created with plain writes."""

import random
from contextlib import suppress

import pytest
from kubernetes.client import ApiException, AutoscalingV1Api, AutoscalingV2Api, CoreV1Api

from kconflict import ObjectRef, OutcomeUnknown
from tests.support.objects import (
    CONFIG_MAP,
    DEPLOYMENT,
    GIZMO,
    WIDGET,
    Kind,
    container,
    crd,
    install_crd,
)
from tests.support.relay import Canned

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
    entries = item.metadata["managedFields"]
    return sorted((one["manager"], one["operation"]) for one in entries if "subresource" not in one)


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
    assert relay.writes == []
    assert ref.apply({}, **OPTIONS).outcome == "created"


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


class Story:
    """Random writes to one object. `written` has the operator's own, since its first apply."""

    def __init__(self, item, api, seed):
        self.item, self.api, self.random = item, api, random.Random(seed)
        self.written, self.finalizers = set(), set()

    def ref(self):
        item = self.item
        return ObjectRef.of(item.kind.manifest(item.name, namespace=item.namespace), self.api)

    def body(self, fields):
        return {"data": fields} if self.item.kind is CONFIG_MAP else {"spec": {"free": fields}}

    def fields(self, stored):
        if self.item.kind is CONFIG_MAP:
            return stored.setdefault("data", {})
        return stored.setdefault("spec", {}).setdefault("free", {})

    def config(self):
        return self.body({"config": str(self.random.random())})

    def apply(self, manager="op"):
        body = self.random.choice([self.config(), self.config(), {}])
        self.ref().apply(body, field_manager=manager, force=True, take_over=["OpenAPI-Generator"])

    def update(self):
        self.written.add(key := f"token{len(self.written)}")
        self.ref().update(lambda obj: self.fields(obj).update({key: "1"}))

    def add_finalizer(self):
        self.finalizers.add(name := f"example.com/f{len(self.finalizers)}")
        self.ref().add_finalizer(name)

    def rival_patches(self):
        self.item.merge(self.random.choice([self.config(), self.body({"config": None})]))

    def rival_applies(self):
        self.ref().apply(self.config(), field_manager="rival", force=True)

    def rival_replaces(self):
        """As `kubectl replace` does, with a manifest that has no labels, annotations or owners."""
        stored = self.item.get()
        self.fields(stored)["config"] = "replaced"
        kept = ("name", "resourceVersion", "finalizers")
        stored["metadata"] = {key: stored["metadata"].get(key) for key in kept}
        assert self.item.rest.send("PUT", f"{self.item.path}?fieldManager=r", stored).code == 200

    def rival_clears_the_owners(self):
        self.item.merge({"metadata": {"managedFields": [{}]}})

    def check(self):
        stored = self.item.get()
        assert self.written <= self.fields(stored).keys()
        assert self.finalizers == set(stored["metadata"].get("finalizers", ()))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("is_old", [False, True])
@pytest.mark.parametrize("kind", [CONFIG_MAP, GIZMO])
def test_nothing_that_is_written_after_the_first_apply_is_erased(thing, api, kind, is_old, seed):
    story = Story(thing(kind), api, f"{kind.kind} {is_old} {seed}")
    if is_old:
        story.ref().create_if_absent(story.body({"leftover": "1"}))
    story.apply()
    assert "leftover" not in story.fields(story.item.get())
    steps = [story.apply, story.apply, story.update, story.add_finalizer]
    steps += [story.rival_patches, story.rival_applies, story.rival_replaces]
    if seed == 0:
        steps.append(story.rival_clears_the_owners)
    for step in story.random.choices(steps, k=30):
        step()
        story.check()


def token_outlives_the_next_apply(item, ref):
    item.rest.merge(item.path, {"data": {"token": "1"}}, "old")
    item.merge({"data": {"config": "theirs"}})
    return "token" in ref.apply({"data": {"config": "1"}}, force=True, **OPTIONS).object["data"]


@pytest.mark.parametrize(
    "faults", [["drop"], [None, "drop"], [None, "cut"], [None, Canned(409)], [None, Canned(403)]]
)
@pytest.mark.parametrize("creator", [None, "old", "someone"])
def test_first_apply_that_is_cut_short_still_counts(thing, dict_ref, relay, creator, faults):
    item = thing(CONFIG_MAP)
    if creator:
        item.rest.create(f"{item.collection}?fieldManager={creator}", item.kind.manifest(item.name))
    for fault in faults:
        relay.once("PATCH", fault)
    # Only after a hand-over is the apply itself the second write.
    with suppress(OutcomeUnknown, *([ApiException] if creator == "old" else [])):
        dict_ref(item).apply({"data": {"config": "1"}}, **OPTIONS)
    assert token_outlives_the_next_apply(item, dict_ref(item))


def test_object_that_was_applied_without_take_over_is_marked(counter, dict_ref):
    ref, manifest = dict_ref(counter), {"data": {"config": "1"}}
    ref.apply(manifest, field_manager="op")
    assert ref.apply(manifest, **OPTIONS).outcome == "unchanged"
    assert token_outlives_the_next_apply(counter, ref)


def test_cleared_owners_do_not_bring_the_hand_over_back(counter, dict_ref):
    ref = dict_ref(counter)
    ref.apply({"data": {"config": "1"}}, **OPTIONS)
    counter.merge({"metadata": {"managedFields": [{}]}})
    ref.apply({"data": {"theirs": "1"}}, field_manager="rival")
    assert token_outlives_the_next_apply(counter, ref)


def test_wrong_name_can_be_corrected(thing, dict_ref):
    ref, manifest = dict_ref(created_by_old(thing(CONFIG_MAP))), {"data": {"count": "1"}}
    with pytest.raises(ApiException, match="old"):
        ref.apply(manifest, field_manager="op", take_over=["odl"])
    assert ref.apply(manifest, **OPTIONS).object["data"] == {"count": "1"}


@pytest.mark.parametrize("kind", [CONFIG_MAP, DEPLOYMENT, WIDGET])
@pytest.mark.parametrize("is_marked", [True, False])
def test_two_appliers_come_to_rest(thing, dict_ref, relay, logged, kind, is_marked):
    item = thing(kind)
    ref, manifest = dict_ref(item), kind.manifest(item.name)
    if not is_marked:
        relay.once("PATCH", None)
        relay.once("PATCH", item.touch)
    created = ref.apply(manifest, **OPTIONS)
    assert (created.outcome, created.attempts) == ("created", 1)
    ref.apply(manifest, field_manager="other", take_over=["old"])
    assert ref.apply(manifest, **OPTIONS).outcome == "unchanged"
    before = item.metadata
    assert not {"annotations", "deletionGracePeriodSeconds"} & before.keys()
    assert before.get("generation", 1) == 1
    for manager in ("op", "other"):
        ref.apply(manifest, field_manager=manager, take_over=["old"])
    assert (item.metadata, logged("WARNING")) == (before, [])


@pytest.mark.parametrize("when", ["after a failed apply", "just before each apply"])
def test_key_that_is_added_after_the_hand_over_stays(thing, dict_ref, relay, when):
    gizmo = created_by_old(thing(GIZMO), {"spec": {"free": {"a": {"old": 1}, "b": {"old": 1}}}})
    ref, manifest = dict_ref(gizmo), {"spec": {"replicas": 2}}

    def add_to(name):
        gizmo.rest.merge(gizmo.path, {"spec": {"free": {name: {"new": 1}}}}, "old")

    if when == "after a failed apply":
        relay.once("PATCH", None)
        relay.once("PATCH", Canned(403))
        with pytest.raises(ApiException):
            ref.apply(manifest, **OPTIONS)
        add_to("a")
        add_to("b")
    else:
        for fault in (None, lambda: add_to("a"), None, lambda: add_to("b")):
            relay.once("PATCH", fault)
    result = ref.apply(manifest, **OPTIONS)
    assert result.outcome == "updated"
    assert result.object["spec"]["free"] == {"a": {"new": 1}, "b": {"new": 1}}


def test_marker_follows_the_api_version(thing, rest, api):
    kind = Kind("example.com", "Versioned", "versioneds")
    definition = crd(kind)
    versions = definition["spec"]["versions"]
    versions.append(versions[0] | {"name": "v0", "storage": False})
    install_crd(rest, definition)
    item = thing(kind)
    for version in ("example.com/v0", "example.com/v1"):
        manifest = kind.manifest(item.name, namespace=item.namespace) | {"apiVersion": version}
        ObjectRef.of(manifest, api).apply(manifest | {"spec": {"replicas": 1}}, **OPTIONS)
        assert [entry["apiVersion"] for entry in item.metadata["managedFields"]] == [version] * 2
