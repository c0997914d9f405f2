"""Programs in the styles of real operators, for the rivals that the check picks by itself."""

import base64
import contextlib
import hashlib
import json
import uuid

import yaml
from kubernetes import client
from kubernetes.client import ApiException
from urllib3.exceptions import HTTPError

import kconflict
from tests.support.objects import CONFIG_MAP, DEPLOYMENT, SECRET, WIDGET, crd

OURS = "example.com/ours"
PASSWORD = "hunter2"
WEB = ("example.com", "v1", "default", "widgets", "web")
CHILD = {"metadata": {"name": "child"}, "data": {"a": "1"}}
SETTINGS = {
    "visits": "0",
    "mode": "slow",
    "users": json.dumps([PASSWORD]),
    "roles": yaml.safe_dump([{"arn": "first", "groups": ["admins"]}]),
}
OBJECTS = [
    crd(WIDGET),
    CONFIG_MAP.manifest("settings", finalizers=["example.com/first", OURS]) | {"data": SETTINGS},
    SECRET.manifest("keys") | {"stringData": {"ring": PASSWORD}},
    DEPLOYMENT.manifest("web"),
    WIDGET.manifest("web") | {"spec": {"replicas": 1, "free": {"peers": [{"name": PASSWORD}]}}},
]
FAULTY, SOUND, NEEDS_REAL = [], [], []


class Clients:
    def __init__(self, server):
        api = server.api_client()
        self.server, self.api = server, api
        self.core, self.apps = client.CoreV1Api(api), client.AppsV1Api(api)
        self.custom = client.CustomObjectsApi(api)

    def read(self, name="settings"):
        return self.core.read_namespaced_config_map(name, "default")

    def patch(self, body, name="settings"):
        return self.core.patch_namespaced_config_map(name, "default", body)

    def replace(self, body):
        return self.core.replace_namespaced_config_map("settings", "default", body)

    def create(self, body):
        return self.core.create_namespaced_config_map("default", body)

    def exists(self, name):
        with ignoring(404):
            return bool(self.read(name))
        return False

    def ref(self, name="settings"):
        return kconflict.ObjectRef(self.core.read_namespaced_config_map, name, "default")

    def widget(self):
        return self.custom.get_namespaced_custom_object(*WEB)

    def widget_ref(self):
        return kconflict.ObjectRef(self.custom.get_namespaced_custom_object, *WEB)

    def deployment(self):
        return self.apps.read_namespaced_deployment("web", "default")


def faulty(*says, rival=None):
    return lambda program: FAULTY.append((program, rival, says)) or program


def sound(program=None, *, rival=None):
    if program is None:
        return lambda program: sound(program, rival=rival)
    SOUND.append((program, rival))
    return program


def needs_real(program):
    NEEDS_REAL.append(program)
    return program


@contextlib.contextmanager
def ignoring(status):
    try:
        yield
    except ApiException as error:
        if error.status != status:
            raise


def as_a_handler(function):
    """Runs it again after any failure, as kopf would."""

    def run(k):
        for _ in range(3):
            with contextlib.suppress(ApiException, HTTPError, kconflict.OutcomeUnknown):
                function(k)
                break

    run.__name__ = function.__name__
    return run


def visit(settings):
    settings.data["visits"] = str(int(settings.data["visits"]) + 1)


def condition(kind):
    return {"type": kind, "status": "True", "reason": "Done"}


def take_lock(item):
    item["data"].setdefault("holder", "rival")


def set_visits(item):
    item["data"]["visits"] = "10"


# Patches without a version.


@faulty("a rival changed /data/visits", "/data/visits was written by the rival", "ObjectRef.update")
def counts_without_a_version(k):
    k.patch({"data": {"visits": str(int(k.read().data["visits"]) + 1)}})


@faulty("Your rival", "/data/visits was written by the rival", "rival=set_visits", rival=set_visits)
def overwrites_the_users_rival(k):
    counts_without_a_version(k)


@faulty("/spec/replicas was written by the rival")
def scales_up_from_a_read(k):
    replicas = k.deployment().spec.replicas
    k.apps.patch_namespaced_deployment_scale("web", "default", {"spec": {"replicas": replicas + 1}})


@faulty("front of /metadata/finalizers")
def removes_a_finalizer_by_index(k):
    index = k.read().metadata.finalizers.index(OURS)
    k.patch([{"op": "remove", "path": f"/metadata/finalizers/{index}"}])


@faulty("/metadata/finalizers/0 was written by the rival")
def adds_the_first_finalizer_as_a_whole_list(k):
    finalizers = [*k.widget()["metadata"].get("finalizers", []), OURS]
    k.custom.patch_namespaced_custom_object(*WEB, {"metadata": {"finalizers": finalizers}})


@faulty("/spec/free/peers/0 was written by the rival")
def appends_to_a_list_of_maps(k):
    peers = [*k.widget()["spec"]["free"]["peers"], {"name": "new"}]
    k.custom.patch_namespaced_custom_object(*WEB, {"spec": {"free": {"peers": peers}}})


@faulty("/status/conditions/0 was written by the rival")
def patches_all_conditions(k):
    conditions = [*k.widget().get("status", {}).get("conditions", []), condition("Ready")]
    k.custom.patch_namespaced_custom_object_status(*WEB, {"status": {"conditions": conditions}})


@faulty("/spec/template/spec/containers/")
def patches_a_container_by_index(k):
    index = [one.name for one in k.deployment().spec.template.spec.containers].index("web")
    path = f"/spec/template/spec/containers/{index}/image"
    k.apps.patch_namespaced_deployment(
        "web", "default", [{"op": "add", "path": path, "value": "b"}]
    )


@faulty("/data/users was written by the rival")
def appends_to_json_in_a_text(k):
    k.patch({"data": {"users": json.dumps([*json.loads(k.read().data["users"]), "new"])}})


@faulty("/data/roles was written by the rival")
def appends_to_yaml_in_a_text(k):
    roles = [*yaml.safe_load(k.read().data["roles"]), {"arn": "second"}]
    k.patch({"data": {"roles": yaml.safe_dump(roles)}})


@faulty('secrets "default/keys": /data/ring was written by the rival')
def appends_to_a_secret(k):
    ring = base64.b64decode(k.core.read_namespaced_secret("keys", "default").data["ring"]).decode()
    k.core.patch_namespaced_secret("keys", "default", {"stringData": {"ring": f"{ring},new"}})


@faulty("/data/visits was written by the rival")
def counts_beside_a_text_that_it_cannot_digest(k):
    data = k.read().data
    mode = {"slow": "fast"}[data["mode"]]
    k.patch({"data": {"visits": str(int(data["visits"]) + 1), "mode": mode}})


@faulty("/data/visits was written by the rival")
def counts_on_from_the_answer_to_its_create(k):
    made = k.create({"metadata": {"name": "child"}, "data": {"visits": "0"}})
    k.patch({"data": {"visits": str(int(made.data["visits"]) + 1)}}, "child")


@faulty("/data/visits was written by the rival")
def counts_from_before_its_own_safe_write(k):
    old = k.read()
    k.ref().update(visit)
    k.patch({"data": {"visits": str(int(old.data["visits"]) + 2)}})


@faulty("/data/visits was written by the rival")
def counts_what_the_test_loads_a_second_time(k):
    k.server.load(CONFIG_MAP.manifest("settings") | {"data": {"visits": "5"}})
    counts_without_a_version(k)


@faulty("/data/ring was written by the rival")
def appends_to_a_secret_that_the_test_loads_a_second_time(k):
    k.server.load(SECRET.manifest("keys") | {"stringData": {"ring": "second"}})
    appends_to_a_secret(k)


@faulty("/data/visits was written by the rival")
def counts_and_asserts_on_the_result(k):
    counts_without_a_version(k)
    assert k.read().data["visits"] == "1"


@faulty("/data/price was written by the rival")
def raises_a_decimal(k):
    k.server.load(CONFIG_MAP.manifest("settings") | {"data": {"price": "1.5"}})
    k.patch({"data": {"price": str(float(k.read().data["price"]) * 2)}})


@faulty("/status/")
def replaces_the_status_with_an_old_copy(k):
    widget = k.widget()
    widget["status"] = widget.get("status", {}) | {"phase": "Ready"}
    while True:
        with ignoring(409):
            return k.custom.replace_namespaced_custom_object_status(*WEB, widget)
        widget["metadata"] = k.widget()["metadata"]


@sound
def assigns_all_labels(k):
    k.ref().update(lambda settings: setattr(settings.metadata, "labels", {"app": "web"}))


@sound
def sets_a_fixed_value(k):
    if k.read().data["mode"] != "fast":
        k.patch({"data": {"mode": "fast"}})


@sound
def sets_a_fixed_list(k):
    k.custom.patch_namespaced_custom_object(*WEB, {"spec": {"free": {"peers": [{"name": "a"}]}}})


@sound
def sets_fixed_conditions(k):
    for kind in ("Progressing", "Ready"):
        status = {"phase": kind, "conditions": [condition(kind)]}
        k.custom.patch_namespaced_custom_object_status(*WEB, {"status": status})


@sound
def patches_a_fixed_index(k):
    image = {"op": "replace", "path": "/spec/template/spec/containers/0/image", "value": "b"}
    k.apps.patch_namespaced_deployment("web", "default", [image])


@sound
@needs_real
def patches_a_container_by_name(k):
    pod = {"containers": [{"name": "web", "image": "b", "env": [{"name": "A", "value": "1"}]}]}
    k.apps.patch_namespaced_deployment("web", "default", {"spec": {"template": {"spec": pod}}})


@sound
@needs_real
def applies_twice(k):
    for mode in ("a", "b"):
        manifest = CONFIG_MAP.manifest("child") | {"data": {"mode": mode}}
        k.ref("child").apply(manifest, field_manager="ours")


@sound
@needs_real
def patches_what_no_rival_may_change(k):
    k.create(CHILD | {"immutable": True})
    k.patch({"metadata": {"finalizers": [OURS]}}, "child")
    k.core.delete_namespaced_config_map("child", "default")
    k.patch({"metadata": {"finalizers": None}}, "child")


@sound
def fills_in_an_id_once(k):
    if "id" not in k.widget()["spec"]["free"]:
        k.custom.patch_namespaced_custom_object(*WEB, {"spec": {"free": {"id": uuid.uuid4().hex}}})


@sound
def counts_in_its_own_status(k):
    for _ in range(2):
        runs = k.widget().get("status", {}).get("runs", 0)
        k.custom.patch_namespaced_custom_object_status(*WEB, {"status": {"runs": runs + 1}})


@sound
def cannot_digest_another_mode(k):
    k.patch({"data": {"mode": {"slow": "fast"}[k.read().data["mode"]]}})


@sound
def guards_each_append_with_a_test(k):
    for word in ("a", "b"):
        while True:
            mode = k.read().data["mode"]
            test = {"op": "test", "path": "/data/mode", "value": mode}
            with ignoring(422):
                k.patch([test, test | {"op": "replace", "value": f"{mode},{word}"}])
                break


@sound
def compares_and_swaps_twice(k):
    for old, new in (("slow", "medium"), ("medium", "fast")):
        test = {"op": "test", "path": "/data/mode", "value": old}
        with ignoring(422):
            k.patch([test, test | {"op": "replace", "value": new}])


@sound
def waits_until_its_object_is_gone(k):
    k.create(CHILD)
    k.patch([{"op": "add", "path": "/metadata/finalizers", "value": [OURS]}], "child")
    k.ref("child").add_finalizer("example.com/second")
    k.core.delete_namespaced_config_map("child", "default")
    for name in (OURS, "example.com/second"):
        k.ref("child").remove_finalizer(name)
    assert not k.exists("child")


@sound(rival=take_lock)
def yields_the_lock(k):
    k.ref().update(lambda settings: settings.data.setdefault("holder", "us"))


@sound(rival=lambda item: item["metadata"].update(labels={"no such": "label !"}))
@needs_real
def has_a_rival_that_the_server_refuses(k):
    k.ref().update(visit)


@sound
def hashes_the_labels(k):
    labels = k.ref().update(visit).object.metadata.labels
    k.create(CHILD | {"data": {"hash": hashlib.sha256(repr(labels).encode()).hexdigest()}})


# A version, and several reads.


@faulty("the program's last read", "old copy")
def puts_a_new_version_on_an_old_copy(k):
    @kconflict.retry_on_conflict
    def write():
        settings = k.read()
        settings.data["new"] = "1"
        settings.metadata.resource_version = k.read().metadata.resource_version
        k.replace(settings)

    write()


@faulty("the program's last read", "/data/visits was written by the rival")
def works_out_its_edit_outside_the_ref(k):
    visits = str(int(k.read().data["visits"]) + 1)
    k.ref().update(lambda settings: settings.data.update(visits=visits))


@faulty("the program's last read", "/spec/free/peers/0 was written by the rival")
def edits_a_listed_copy(k):
    [listed] = k.custom.list_namespaced_custom_object(*WEB[:4])["items"]
    peers = [*listed["spec"]["free"]["peers"], {"name": "new"}]
    k.widget_ref().update(lambda widget: widget["spec"]["free"].update(peers=peers))


@sound
def looks_and_then_updates(k):
    for word in ("a", "b"):
        if k.read().data["mode"]:
            k.ref().update(lambda item, w=word: item.data.update(mode=f"{item.data['mode']},{w}"))


@sound
def moves_through_states(k):
    def finish(settings):
        if settings.data["mode"] == "running":
            settings.data.update(mode="done", result="1")

    k.ref().update(lambda settings: settings.data.update(mode="running"))
    k.ref().update(finish)


@sound
def cannot_digest_a_change_of_its_own_state(k):
    def finish(settings):
        settings.data.update(mode={"running": "done"}[settings.data["mode"]], result="1")

    k.ref().update(lambda settings: settings.data.update(mode="running"))
    k.ref().update(finish)


@sound
def uses_every_method_of_a_ref(k):
    ref = k.widget_ref()
    ref.add_finalizer(OURS)
    ref.update(lambda widget: widget["spec"].update(replicas=widget["spec"]["replicas"] * 2))
    for kind in ("Progressing", "Ready"):
        ref.set_condition(kind, True, reason="Done")
    ref.update_status(lambda w: w["status"].update(seen=w["metadata"]["generation"]))
    ref.remove_finalizer(OURS)


@sound
def uses_the_decorator(k):
    @kconflict.retry_on_conflict
    def write():
        visit(settings := k.read())
        k.replace(settings)

    k.read()
    write()


@faulty("Your rival", "last read", "/data/holder was written by the rival", rival=take_lock)
def judges_a_lock_on_one_read_and_takes_it_on_the_next(k):
    if "holder" not in k.read().data:
        k.ref().update(lambda settings: settings.data.update(holder="us"))


@sound(rival=take_lock)
def looks_and_then_judges_the_lock_again(k):
    if "holder" not in k.read().data:
        yields_the_lock(k)


# Failures, and what a retry makes of them.


@faulty("the answer was lost", "repeated its GET", '"default/second"', "from what is stored")
@as_a_handler
def finds_its_first_object_and_skips_the_rest(k):
    if not k.exists("child"):
        k.create(CHILD)
        k.create({"metadata": {"name": "second"}})


@faulty("answer was lost", "repeated its GET", '"default/second"')
def skips_the_rest_and_so_reads_no_more_often(k):
    def reconcile():
        if not k.exists("child"):
            k.create(CHILD)
            assert k.exists("child")
            k.create({"metadata": {"name": "second"}})

    try:
        reconcile()
    except HTTPError:
        reconcile()
    except ApiException as error:
        if error.status == 409:
            reconcile()


@faulty("answered with 503", "/data/signed is missing", "fail_next(503", "skip=1")
@as_a_handler
def remembers_a_step_in_a_variable(k):
    if is_new := "key" not in k.read().data:
        k.patch({"data": {"key": "2"}})
    k.patch({"data": {"checked": "2", **({"signed": "2"} if is_new else {})}})


@faulty("answered with 503", "/data/visits is changed", "ObjectRef.update alone is no cure")
@as_a_handler
def counts_safely_but_again_in_a_retry(k):
    k.ref().update(visit)
    k.core.patch_namespaced_secret("keys", "default", {"stringData": {"new": "1"}})


@faulty("answered with 503", "repeated its PATCH", "/data/sent is changed")
def sends_other_content_in_its_retry(k):
    sent = []
    as_a_handler(lambda k: sent.append("a") or k.patch({"data": {"sent": "".join(sent)}}))(k)


@sound
def notes_its_failure_on_the_same_object_and_stops(k):
    try:
        k.patch({"data": {"state": "done"}})
    except ApiException:
        k.patch({"data": {"state": "failed"}})


@sound
@as_a_handler
def decides_each_step_from_what_is_stored(k):
    for name in ("child", "second"):
        if not k.exists(name):
            k.create({"metadata": {"name": name}})


# Creates.


@faulty("A rival created the object first", "raised", "create_if_absent", "fail_next(409")
def looks_and_then_creates(k):
    if not k.exists("child"):
        k.create(CHILD)


@faulty("A rival created the object first", "/data/mode is changed")
def lists_and_gives_up_after_already_exists(k):
    with ignoring(409):
        listed = k.core.list_namespaced_config_map("default").items
        if "child" not in [one.metadata.name for one in listed]:
            k.create(CHILD)
        k.patch({"data": {"mode": "fast"}})


@faulty("A rival created the object first")
def looks_for_the_child_of_a_new_owner_in_a_new_namespace(k):
    k.server.load({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "shop"}})
    k.server.load(CONFIG_MAP.manifest("owner", namespace="shop"))
    uid = k.core.read_namespaced_config_map("owner", "shop").metadata.uid
    with ignoring(404):
        child = k.core.read_namespaced_config_map("child", "shop")
        assert child.metadata.owner_references[0].uid == uid
        return
    owner = {"apiVersion": "v1", "kind": "ConfigMap", "name": "owner", "uid": uid}
    k.core.create_namespaced_config_map(
        "shop", CONFIG_MAP.manifest("child", ownerReferences=[owner])
    )


@faulty("A rival created the object first", "/data/mode is changed")
def takes_already_exists_for_a_failure(k):
    mode = "found"
    if not k.exists("child"):
        mode = "failed"
        with ignoring(409):
            mode = k.create(CHILD) and "created"
    k.patch({"data": {"mode": mode}})


@faulty("A rival created the object first")
def looks_for_what_the_test_has_deleted(k):
    k.server.load(CONFIG_MAP.manifest("child"))
    k.server.delete(CONFIG_MAP.manifest("child"))
    looks_and_then_creates(k)


@faulty("the answer was lost", "/data/mode is changed", "lose_next_response(")
@as_a_handler
def is_stuck_on_its_own_create(k):
    k.create(CHILD)
    k.patch({"data": {"mode": "fast"}})


@faulty("the answer was lost", "the whole object is extra", "generateName")
@as_a_handler
def generates_a_name(k):
    k.create({"metadata": {"generateName": "job-"}})


@faulty("the answer was lost", "the whole object is extra")
@as_a_handler
def makes_up_a_name(k):
    k.create({"metadata": {"name": f"job-{uuid.uuid4().hex}"}})


@sound
def reports_a_failed_create_and_stops(k):
    k.create(CHILD)
    k.patch({"data": {"mode": "fast"}})


@sound
def reports_a_failed_create_in_another_object(k):
    for child in (CHILD, {"metadata": {"generateName": "job-"}}):
        try:
            k.create(child)
        except HTTPError:
            k.create({"metadata": {"name": "report"}})


@sound
def reports_a_failed_create_and_goes_on(k):
    made = 0
    for _ in range(2):
        with contextlib.suppress(HTTPError):
            made += bool(k.create({"metadata": {"generateName": "job-"}}))
    k.patch({"data": {"made": str(made)}})


@sound
@as_a_handler
def takes_already_exists_for_success(k):
    with ignoring(409):
        k.create(CHILD)
    k.patch({"data": {"mode": "fast"}})


@sound
@as_a_handler
def looks_again_after_any_failure(k):
    if not k.exists("child"):
        k.create(CHILD)


@sound
@as_a_handler
def finds_its_generated_child_by_a_label(k):
    if not k.core.list_namespaced_config_map("default", label_selector="job=ours").items:
        k.create({"metadata": {"generateName": "job-", "labels": {"job": "ours"}}})


@sound
def notes_whether_it_created(k):
    k.patch({"data": {"child": str(k.ref("child").create_if_absent(CHILD).outcome)}})


@sound
@as_a_handler
def creates_or_updates(k):
    k.ref("child").create_or_update(lambda child: setattr(child, "data", {"a": "2"}), initial=CHILD)


def renew_child(k):
    """Replace the child, as one does with an object that cannot be changed."""
    if k.exists("child"):
        k.core.delete_namespaced_config_map("child", "default")
    return k.create(CHILD).metadata.uid


@faulty("A rival created the object first", "The scenario raised")
def looks_and_then_deletes_and_creates(k):
    if k.core.read_namespaced_secret("keys", "default").data:
        k.core.delete_namespaced_secret("keys", "default")
    k.core.create_namespaced_secret("default", {"metadata": {"name": "keys"}})


@faulty("A rival created the object first", "/metadata/annotations/child is changed")
def does_not_point_at_its_renewed_child(k):
    def point_at_new_child(k):
        k.patch({"metadata": {"annotations": {"child": renew_child(k)}}})

    as_a_handler(point_at_new_child)(k)
    k.server.wait_until_quiet(0.01)
    with ignoring(409):  # As in an `on.event` handler, which kopf does not run again.
        point_at_new_child(k)


@sound
def points_at_its_renewed_child(k):
    for _ in range(2):
        as_a_handler(lambda k: k.patch({"metadata": {"annotations": {"child": renew_child(k)}}}))(k)
        k.server.wait_until_quiet(0.01)


@sound
def keeps_the_token_of_its_first_step(k):
    for _ in range(2):
        k.ref().update(lambda item: item.data.setdefault("token", uuid.uuid4().hex) and None)
        k.ref().update(visit)
        k.server.wait_until_quiet(0.01)


@sound
def deletes_and_creates_without_looking(k):
    with ignoring(404):
        k.core.delete_namespaced_config_map("child", "default")
    k.create(CHILD)


@sound
def deletes_and_creates_anew(k):
    k.create(CHILD)
    k.core.delete_namespaced_config_map("child", "default")
    assert not k.exists("child")
    k.create(CHILD)


@sound
def refuses_any_child_that_exists(k):
    if k.exists("child"):
        raise RuntimeError("The name is taken.")
    k.create(CHILD)
