"""What needs the real server, but only one client."""

import copy
import dataclasses
import datetime
import itertools
import logging
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import urllib3
from kubernetes import client as k8s

import kconflict
from kconflict import ObjectRef, OutcomeUnknown
from tests.support import private
from tests.support.helpers import api_client, eventually
from tests.support.objects import (
    CONFIG_MAP,
    DEPLOYMENT,
    LEASE,
    WIDGET,
    Kind,
    increment,
    write_stale,
)
from tests.support.rbac import let_nobody_edit
from tests.support.relay import Relay
from tests.support.rest import MERGE

log = logging.getLogger("operator")


def read_and_replace(core, item):
    @kconflict.retry_on_conflict
    def write():
        config_map = core.read_namespaced_config_map(item.name, item.namespace)
        increment(config_map)
        core.replace_namespaced_config_map(item.name, item.namespace, config_map)

    return write


def widget_ref(api, widget, **options):
    read = k8s.CustomObjectsApi(api).get_namespaced_custom_object
    return ObjectRef(read, "example.com", "v1", widget.namespace, "widgets", widget.name, **options)


@pytest.mark.parametrize("way", ["ref", "decorator"])
def test_eight_threads_count_to_200_and_only_real_failures_log(
    way, counter, ref_to, api, plane, logged
):
    kconflict.install()
    core = k8s.CoreV1Api(api)

    def logging_errors(write):
        try:
            write()
        except Exception:
            log.exception("Reconciler error")

    def worker(_):
        for _ in range(25):

            def with_ref():
                return ref_to(counter).update(increment)

            logging_errors(with_ref if way == "ref" else read_and_replace(core, counter))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(worker, range(8)))
    assert counter.get()["data"] == {"count": "200"}
    logging_errors(lambda: write_stale(core, counter.name, counter.namespace))
    assert logged("ERROR") == []

    logging_errors(read_and_replace(k8s.CoreV1Api(api_client(plane.kubeconfig_nobody)), counter))
    assert len(logged("ERROR")) == 1
    manifest = CONFIG_MAP.manifest(counter.name)
    logging_errors(lambda: core.create_namespaced_config_map(counter.namespace, manifest))
    assert len(logged("ERROR")) == 2


def test_decorator_passes_on_a_lost_answer_that_the_client_does_not_resend(counter, relay):
    retries = urllib3.Retry(total=3, allowed_methods={"GET", "HEAD", "OPTIONS"})
    relay.once("PUT", "drop")
    with pytest.raises(urllib3.exceptions.ProtocolError):
        read_and_replace(k8s.CoreV1Api(api_client(relay.kubeconfig, retries=retries)), counter)()
    assert counter.get()["data"] == {"count": "1"}


def test_client_set_to_resend_everything_resends_only_reads(counter, relay):
    retries = urllib3.Retry(total=3, allowed_methods=None, status_forcelist=[503])
    core = k8s.CoreV1Api(api_client(relay.kubeconfig, retries=retries))
    relay.once("GET", "503")
    relay.once("PATCH", "503")
    with pytest.raises(OutcomeUnknown):
        ObjectRef(core.read_namespaced_config_map, counter.name, counter.namespace).update(
            increment
        )
    assert [method for method, _ in relay.requests] == ["GET", "GET", "PATCH"]
    assert counter.get()["data"] == {"count": "1"}


def test_finalizers_from_six_writers(counter, plane):
    """Each writer has a relay of its own as its server, so they race as processes would."""
    names = [f"example.com/writer-{n}" for n in range(6)]
    with ExitStack() as stack, ThreadPoolExecutor(6) as pool:
        relays = [stack.enter_context(Relay(plane)) for _ in names]

        def race(operation):
            all_have_read = threading.Barrier(6)

            def write(relay, name):
                relay.once("PATCH", all_have_read.wait)
                read = k8s.CoreV1Api(api_client(relay.kubeconfig)).read_namespaced_config_map
                return getattr(ObjectRef(read, counter.name, counter.namespace), operation)(name)

            return sum(result.attempts > 1 for result in pool.map(write, relays, names))

        assert race("add_finalizer") == 5
        assert sorted(counter.metadata["finalizers"]) == names
        counter.delete()
        assert race("remove_finalizer") == 5
    assert not counter.exists()


def test_create_under_a_contended_quota(thing, rest, ref_to, caplog):
    """The server retries the quota itself, so the rivals go on until it has lost once."""
    caplog.set_level(logging.DEBUG, "kconflict")
    limit = {"configmaps": "100000"}
    quota = thing(Kind("", "ResourceQuota", "resourcequotas")).create({"spec": {"hard": limit}})
    rest.merge(f"{quota.path}/status", {"status": {"hard": limit, "used": {"configmaps": "0"}}})
    done = []

    def contend():
        while not done:
            rest.send("PATCH", quota.path, {"metadata": {"labels": {"n": str(next(ticks))}}}, MERGE)

    def create():
        item = thing(CONFIG_MAP, f"item-{next(ticks)}")
        runs = itertools.count()

        def mutate(obj):
            increment(obj)
            if next(runs):
                done.append(True)

        result = ref_to(item).create_or_update(mutate, initial=CONFIG_MAP.manifest(item.name))
        assert (result.outcome, item.get()["data"]) == ("created", {"count": "1"})
        return result.attempts > 1

    ticks = itertools.count()
    with ThreadPoolExecutor(6) as pool:
        for _ in range(6):
            pool.submit(contend)
        try:
            eventually(create, 120)
        finally:
            done.append(True)
    assert {r.conflict_resource for r in caplog.records if r.name == "kconflict"} == {
        "resourcequotas"
    }


def test_generic_422_on_an_unmoved_object_is_raised(counter, ref_to, monkeypatch):
    bad = [{"op": "remove", "path": "/data/missing"}]
    monkeypatch.setattr(private.json_diff, "diff", lambda old, new: bad)
    calls = []
    with pytest.raises(k8s.ApiException, match="422"):
        ref_to(counter).update(calls.append)
    assert len(calls) == 1


def test_patch_that_only_undoes_defaulting_is_unchanged(thing, api, logged):
    web = thing(DEPLOYMENT).create()
    ref = ObjectRef(k8s.AppsV1Api(api).read_namespaced_deployment, web.name, web.namespace)

    def set_containers(deployment):
        deployment.spec.template.spec.containers = [
            k8s.V1Container(name="web", image="example.com/web")
        ]

    assert ref.update(set_containers).outcome == "unchanged"
    assert not logged("WARNING")


def test_ignored_status_is_a_warning_where_rbac_hides_the_subresource(thing, rest, plane, logged):
    widget = thing(WIDGET).create()
    let_nobody_edit(widget, rest, plane)
    ref = widget_ref(api_client(plane.kubeconfig_nobody), widget)
    result = ref.update(lambda obj: obj.update(spec={"replicas": 2}, status={"phase": "Ready"}))
    assert (result.outcome, widget.replicas) == ("updated", 2)
    [warning] = logged("WARNING")
    assert "fields=status" in warning


def test_status_in_a_create_is_a_warning(thing, api, logged):
    widget = thing(WIDGET)
    initial = WIDGET.manifest(widget.name) | {"status": {"phase": "New"}}
    widget_ref(api, widget).create_or_update(lambda obj: None, initial=initial)
    assert len(logged("WARNING")) == 1


def test_falsy_values_and_nulls_reach_the_server(thing, api):
    free = {"one": 1, "null": None, "gone": None, "a/b~c": [1, None], "nested": {"x": True}}
    widget = thing(WIDGET).create({"spec": {"free": free}})
    wanted = {"one": True, "null": 0, "new": None, "a/b~c": [None, False, ""], "nested": {}, "": []}
    widget_ref(api, widget).update(lambda obj: obj["spec"].update(free=copy.deepcopy(wanted)))
    assert repr(sorted(widget.get()["spec"]["free"].items())) == repr(sorted(wanted.items()))


@pytest.mark.parametrize("scope", [None, "/spec/free"])
def test_object_may_be_nested_200_levels_deep(thing, api, scope):
    def nested(levels, value):
        for _ in range(levels - 2):  # The object and its spec are the first two.
            value = {"a": value}
        return value

    def write(free):
        widget_ref(api, widget).update(lambda obj: obj["spec"].update(free=free), scope=scope)

    widget = thing(WIDGET).create()
    write(nested(200, "first"))
    write(nested(200, "second"))
    for levels in (201, 400, 700):
        with pytest.raises(ValueError, match="over 200 levels"):
            write(nested(levels, "third"))
    assert widget.get()["spec"]["free"] == nested(200, "second")


def test_edit_of_more_keys_than_the_server_takes_operations(counter, ref_to):
    data = {f"k{n}": "" for n in range(10_001)}
    ref_to(counter).update(lambda config_map: config_map.data.update(data))
    assert len(counter.get()["data"]) == 10_002


def test_lease_time_without_microseconds(thing, api):
    lease = thing(LEASE).create({"spec": {"holderIdentity": "a"}})
    ref = ObjectRef(k8s.CoordinationV1Api(api).read_namespaced_lease, lease.name, lease.namespace)
    noon = datetime.datetime(2030, 1, 1, 12, tzinfo=datetime.UTC)
    outcomes = [
        ref.update(lambda obj: setattr(obj.spec, "renew_time", noon)).outcome for _ in range(2)
    ]
    assert outcomes == ["updated", "unchanged"]


def test_delete_outcome_of_kinds_that_answer_with_the_object(thing, api, namespace):
    core = k8s.CoreV1Api(api)
    spec = {"containers": [{"name": "a", "image": "a"}]}
    for name, extra, outcome in (
        ("pending", {}, "deleted"),
        ("bound", {"nodeName": "n"}, "deleting"),
    ):
        pod = thing(Kind("", "Pod", "pods"), name).create({"spec": spec | extra})
        assert ObjectRef(core.read_namespaced_pod, name, namespace).delete().outcome == outcome
        assert pod.exists() == (outcome == "deleting")
    assert ObjectRef(core.read_namespace, namespace).delete().outcome == "deleting"


def test_create_in_a_missing_namespace_is_the_clients_404(api):
    ref = ObjectRef(k8s.CoreV1Api(api).read_namespaced_config_map, "nowhere", "nowhere")
    with pytest.raises(k8s.ApiException, match=r"namespaces \W+nowhere"):
        ref.create_or_update(increment, initial=CONFIG_MAP.manifest("nowhere"))


def test_edits_that_other_subresources_and_namespaces_would_ignore(thing, api, namespace):
    core = k8s.CoreV1Api(api)
    pod = thing(Kind("", "Pod", "pods")).create(
        {"spec": {"containers": [{"name": "a", "image": "a"}]}}
    )
    debugger = ObjectRef(core.read_namespaced_pod_ephemeralcontainers, pod.name, namespace)
    added = [k8s.V1EphemeralContainer(name="debug", image="b")]
    assert (
        debugger.update(lambda obj: setattr(obj.spec, "ephemeral_containers", added)).outcome
        == "updated"
    )
    with pytest.raises(ValueError, match="/ephemeralcontainers ignores"):
        debugger.update(lambda obj: setattr(obj.spec.containers[0], "image", "b"))
    with pytest.raises(ValueError, match="finalize"):
        ObjectRef(core.read_namespace, namespace).update(lambda obj: obj.spec.finalizers.clear())


def test_result_that_the_model_rejects_does_not_hide_the_write(thing, api, namespace, logged):
    event = thing(Kind("", "Event", "events")).create({"involvedObject": {"namespace": namespace}})
    ref = ObjectRef(k8s.EventsV1Api(api).read_namespaced_event, event.name, namespace)
    result = ref.delete()
    assert (result.outcome, result.object["kind"], len(logged("WARNING"))) == (
        "deleted",
        "Event",
        1,
    )


def test_result_is_decoded_once_and_only_if_it_is_used(counter, api, monkeypatch, logged):
    calls, deserialize = [], api.deserialize
    monkeypatch.setattr(api, "deserialize", lambda *args: calls.append(1) or deserialize(*args))
    ref = ObjectRef(k8s.CoreV1Api(api).read_namespaced_config_map, counter.name, counter.namespace)
    first, second, third = (ref.update(increment) for _ in range(3))
    assert (len(calls), repr(first)) == (3, repr(third))
    assert first.object is first.object
    assert (first.object.data, len(calls)) == ({"count": "1"}, 4)
    assert dataclasses.replace(second, attempts=2).object.data == {"count": "2"}
    assert not hasattr(second, "objects")

    deserialize = None  # As if the model rejected it.
    assert pickle.loads(pickle.dumps(third)).object["data"] == {"count": "3"}
    assert "rejects the result" in logged("WARNING")[0]
