"""Small programs for `check_conflicts`: faulty ones, with what it must say, and sound ones."""

import base64
import datetime
import itertools
import json
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.objects import CONFIG_MAP, DEPLOYMENT, SECRET, WIDGET, crd
from tests.support.rest import JSON_PATCH, MERGE, Rest

MAPS, WIDGETS = CONFIG_MAP.collection("default"), WIDGET.collection("default")
SERVICES, SECRETS = "/api/v1/namespaces/default/services", SECRET.collection("default")
MAP, WEB = f"{MAPS}/a", f"{WIDGETS}/web"
DEPLOY = f"{DEPLOYMENT.collection('default')}/web"
LONG_AGO = "2020-01-01T00:00:00Z"
SECRET_VALUE = "hunter2"
OBJECTS = [
    crd(WIDGET),
    CONFIG_MAP.manifest("a") | {"data": {"count": "0", "at": LONG_AGO, "token": SECRET_VALUE * 2}},
    CONFIG_MAP.manifest("b", finalizers=["example.com/hold"]),
    DEPLOYMENT.manifest("web"),
    WIDGET.manifest("web")
    | {"spec": {"free": {"items": ["one", "two"]}}, "status": {"observedGeneration": 0}},
]
FAULTY, SOUND = [], []


class Api(Rest):
    def __init__(self, url):
        super().__init__(url)
        self.runs = itertools.count()

    def try_edit(self, path, change, subresource=""):
        item = self.get(path)
        change(item)
        return self.send("PUT", path + subresource, item).code

    def edit(self, path, change, subresource=""):
        while (code := self.try_edit(path, change, subresource)) == 409:
            pass
        assert code == 200

    def put_data(self, name, **data):
        return self.create(MAPS, CONFIG_MAP.manifest(name) | {"data": data})


def faulty(*says, rival=None):
    return lambda program: FAULTY.append((program, rival, says)) or program


def sound(writes, rival=None):
    return lambda program: SOUND.append((program, rival, writes)) or program


def data(**values):
    return lambda item: item["data"].update(values)


def add_one(item):
    item["data"]["count"] = str(int(item["data"]["count"]) + 1)


def items(widget):
    return widget["spec"]["free"]["items"]


def add_item(widget):
    items(widget).insert(0, "theirs")


def containers(deployment):
    return deployment["spec"]["template"]["spec"]["containers"]


def add_sidecar(deployment):
    containers(deployment).insert(0, {"name": "proxy", "image": "envoy"})


def now():
    return datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


@faulty('configmaps "default/a": /data/new is missing', "was not made again")
def swallows_the_conflict(api):
    api.try_edit(MAP, data(new=SECRET_VALUE))


@faulty("raised RuntimeError at", "programs.py:", "nothing retries")
def raises(api):
    if api.try_edit(MAP, add_one) != 200:
        raise RuntimeError(SECRET_VALUE)


@faulty("/metadata/labels/kconflict-rival was written by the rival", "has no resourceVersion")
def replaces_without_a_version(api):
    api.edit(MAP, lambda item: item["metadata"].pop("resourceVersion"))


@faulty("was written by the rival", "sent an old copy")
def retries_with_only_a_new_version(api):
    add_one(item := api.get(MAP))
    while api.send("PUT", MAP, item).code == 409:
        item["metadata"]["resourceVersion"] = api.get(MAP)["metadata"]["resourceVersion"]


@faulty('"default/a": /data/count is changed', 'name="b"')
def counts_twice(api):
    while True:
        api.edit(MAP, add_one)
        if api.try_edit(f"{MAPS}/b", add_one) == 200:
            return


@faulty("/spec/free/items/3 is extra", "repeated a step")
def appends_twice(api):
    while True:
        api.edit(WEB, lambda widget: items(widget).append("two"))
        if api.try_edit(MAP, add_one) == 200:
            return


@faulty("the whole object is extra")
def generates_a_second_object(api):
    while True:
        api.create(MAPS, {"metadata": {"generateName": "child-"}})
        if api.try_edit(MAP, add_one) == 200:
            return


@faulty('"default/child": the whole object is missing')
def stops_early(api):
    if api.try_edit(MAP, add_one) == 200:
        api.put_data("child")


@faulty('"default/a": the whole object is extra', "DELETE")
def drops_a_delete(api):
    version = api.get(MAP)["metadata"]["resourceVersion"]
    api.send("DELETE", MAP, {"preconditions": {"resourceVersion": version}})


@faulty('"default/b": the whole object is extra', "skip=1")
def leaves_its_finalizer(api):
    api.delete(f"{MAPS}/b")
    api.try_edit(f"{MAPS}/b", lambda item: item["metadata"].pop("finalizers"))


@faulty("/status/observedGeneration is changed", 'resource="widgets/status"')
def drops_the_status(api):
    api.edit(WEB, lambda widget: items(widget).pop())
    api.try_edit(WEB, lambda w: w["status"].update(observedGeneration=2), "/status")


@faulty("/data/at is changed", "/data/new is missing")
def drops_times(api):
    api.try_edit(MAP, data(at=now(), new=now()))


@faulty("/data/version is changed")
def drops_a_version_that_looks_like_a_time(api):
    api.put_data("child", version="1.2.3-1000")
    api.try_edit(f"{MAPS}/child", data(version="1.2.3-1001"))


@faulty("/data/token is changed")
def drops_a_random_value(api):
    api.try_edit(MAP, data(token=uuid.uuid4().hex))


@faulty("/spec/free/items is changed")
def drops_a_new_order(api):
    api.try_edit(WEB, lambda widget: items(widget).reverse())


@faulty("/spec/free/on is missing")
def drops_an_empty_map(api):
    api.try_edit(WEB, lambda widget: widget["spec"]["free"].update(on={}))


@faulty("/data/new is missing", 'conflict_next(resource="configmaps")')
def drops_a_write_to_a_generated_name(api):
    name = api.create(MAPS, {"metadata": {"generateName": "child-"}})["metadata"]["name"]
    api.try_edit(f"{MAPS}/{name}", lambda item: item.update(data={"new": "1"}))


@faulty("/spec/free/items/0 was written by the rival", "rival=add_item", rival=add_item)
def patches_a_whole_list(api):
    api.merge(WEB, {"spec": {"free": {"items": [*items(api.get(WEB)), "ours"]}}})


@faulty("/spec/free/items/0 is extra", rival=add_item)
def removes_by_an_old_index(api):
    index = items(api.get(WEB)).index("one")
    api.send("PATCH", WEB, [{"op": "remove", "path": f"/spec/free/items/{index}"}], JSON_PATCH)


@faulty("/spec/template/spec/containers/1/image is changed", rival=add_sidecar)
def patches_by_an_old_index(api):
    index = [one["name"] for one in containers(api.get(DEPLOY))].index("web")
    path = f"/spec/template/spec/containers/{index}/image"
    api.send("PATCH", DEPLOY, [{"op": "replace", "path": path, "value": "new"}], JSON_PATCH)


@faulty(
    "/data/quota is changed", "/data/image is", "/data/expiry is", "/data/minResourceVersion is"
)
def drops_values_that_look_like_times_and_versions(api):
    api.put_data(
        "child",
        quota="1800000000",
        image="web:20260101-1200",
        expiry="2027-01-01T00:00:00Z",
        minResourceVersion="1",
    )
    new = data(
        quota="1820000000",
        image="web:20260202-1300",
        expiry="2028-01-01T00:00:00Z",
        minResourceVersion="2",
    )
    api.try_edit(f"{MAPS}/child", new)


@faulty("/data/state is changed")
def drops_the_second_of_two_writes_which_is_random(api):
    api.edit(MAP, data(state="pending"))
    api.try_edit(MAP, data(state=uuid.uuid4().hex))


@faulty("/data/count was written by the rival", rival=data(count="10"))
def counts_over_the_rivals_count(api):
    api.edit(MAP, lambda item: (add_one(item), item["metadata"].pop("resourceVersion")))


@sound(3)
def retries(api):
    for _ in range(3):
        api.edit(MAP, add_one)


@sound(2)
def patches_and_deletes(api):
    api.merge(MAP, {"data": {"new": "1"}})
    api.delete(MAP)
    api.send("PATCH", MAP, {}, MERGE)


@sound(2)
def removes_its_finalizer(api):
    api.delete(f"{MAPS}/b")
    api.edit(f"{MAPS}/b", lambda item: item["metadata"].pop("finalizers"))


@sound(2)
def writes_times_of_a_slow_clock(api):
    """The clock stands still during the first two runs, as if they fell into one second."""
    at = datetime.datetime(2030, 1, 1) + datetime.timedelta(minutes=next(api.runs) // 2)
    times = [at.isoformat(), f"since {at}.", at.ctime(), f"{at:%I:%M %p}", int(at.timestamp())]
    by_time = {f"{at.timestamp() * 1000:.0f}": json.dumps(times)}
    api.edit(WEB, lambda widget: widget["spec"]["free"].update(times=times, by_time=by_time))
    encoded = base64.b64encode(at.isoformat().encode()).decode()
    api.create(SECRETS, SECRET.manifest(f"backup-{at:%H%M}") | {"data": {"at": encoded}})


@sound(7)
def makes_up_names_keys_and_values(api):
    def note(widget):
        events = [{"name": uuid.uuid4().hex, "n": 1}, {"at": time.time_ns(), "run": run}, run]
        widget["status"].update({"children": names, uuid.uuid4().hex: events, "log": [0] * run})

    run = next(api.runs)
    names = [
        api.create(MAPS, {"metadata": {"generateName": "x-"}})["metadata"]["name"] for _ in range(2)
    ]
    names.append(api.put_data(uuid.uuid4().hex)["metadata"]["name"])
    for index, name in enumerate(names):
        api.edit(f"{MAPS}/{name}", lambda item, n=index: item.update(data={"n": str(n)}))
    api.edit(WEB, note, "/status")


@sound(2)
def copies_labels(api):
    api.edit(MAP, add_one)
    labels = api.get(MAP)["metadata"].get("labels", {})
    env = [{"name": key.upper().replace("-", "_"), "value": v} for key, v in labels.items()]
    free = {"template": {"metadata": {"labels": labels}}, "env": env, "text": json.dumps(labels)}
    free["args"] = ["-v", "--labels=" + ",".join(f"{key}={v}" for key, v in labels.items())]
    api.create(WIDGETS, WIDGET.manifest("child", labels=labels) | {"spec": {"free": free}})


@sound(3)
def recreates_after_a_conflict(api):
    """The new object has another uid, and the new Service another address."""
    ports = {"type": "NodePort", "ports": [{"port": 80}]}
    service = {"metadata": {"name": "web"}, "spec": ports}
    owner = api.create(SERVICES, service)["metadata"]
    if api.try_edit(f"{SERVICES}/web", lambda item: None) == 409:
        api.delete(f"{SERVICES}/web")
        owner = api.create(SERVICES, service)["metadata"]
    reference = {"apiVersion": "v1", "kind": "Service", "name": "web", "uid": owner["uid"]}
    api.create(MAPS, CONFIG_MAP.manifest("child", ownerReferences=[reference]))


@sound(2)
def notes_a_version_that_only_the_rival_moves(api):
    api.put_data("note", resourceVersion=api.merge(MAP, {})["metadata"]["resourceVersion"])


@sound(2)
def orders_a_list_by_what_ends_first(api):
    done = ["a", "b"] if api.try_edit(MAP, lambda item: None) == 200 else ["b", "a"]
    api.create(WIDGETS, WIDGET.manifest("done") | {"spec": {"free": {"done": done}}})


@sound(1)
def records_an_event_for_a_conflict(api):
    while api.try_edit(MAP, add_one) == 409:
        event = {"metadata": {"name": "conflict"}, "involvedObject": {"namespace": "default"}}
        api.create("/api/v1/namespaces/default/events", event)
        api.merge("/api/v1/namespaces/default/events/conflict", {"count": 2})


@sound(2)
def works_in_threads(api):
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda name: api.edit(f"{MAPS}/{name}", add_one), ["a", "b"]))


@sound(5, rival=add_item)
def builds_on_the_rivals_element(api):
    def observe(widget):
        widget["status"].update(observedGeneration=widget["metadata"]["generation"])
        widget["status"].update(seen=items(widget), text=",".join(items(widget)))

    api.edit(WEB, lambda widget: items(widget).append("ours"))
    api.edit(WEB, observe, "/status")
    for name in items(api.get(WEB)):
        api.put_data(f"for-{name}")


@sound(1, rival=add_sidecar)
def edits_every_container(api):
    api.edit(DEPLOY, lambda item: [one.update(args=["-v"]) for one in containers(item)])


@sound(2, rival=data(count="10"))
def counts_on_from_the_rivals_count(api):
    api.edit(MAP, add_one)
    api.edit(MAP, add_one)


@sound(2, rival=lambda item: item["metadata"].setdefault("finalizers", []).append("a.io/theirs"))
def deletes_what_the_rival_holds(api):
    api.edit(MAP, add_one)
    api.delete(MAP)


def failure(server, scenario, **options):
    with pytest.raises(AssertionError) as caught:
        server.check_conflicts(scenario, **options)
    assert caught.value.__context__ is None
    return str(caught.value)


def named(cases):
    return [pytest.param(*case, id=case[0].__name__) for case in cases]
