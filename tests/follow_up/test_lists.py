"""Lists, watches and the end of an object, with real 409s."""

import contextlib
import functools
import gc
import inspect

import kr8s
import pykube
import pytest
from kubernetes import watch
from kubernetes.client import ApiException, AppsV1Api, CoreV1Api, CustomObjectsApi
from lightkube.resources.core_v1 import ConfigMap

import kconflict
from tests.follow_up.conftest import log
from tests.follow_up.test_clients import CALLS
from tests.follow_up.test_process import run
from tests.support import clients
from tests.support.errors import conflict
from tests.support.helpers import eventually
from tests.support.objects import CONFIG_MAP, DEPLOYMENT, GIZMO, WIDGET, Thing
from tests.support.private import Address, lists, server_of, table

NOTHING = ("ERROR", "has not written, read, listed or watched")
READ = ("WARNING", "only read again")
LISTED = ("WARNING", "has listed the resource since")
WATCHED = ("WARNING", "had a watch")
POLLS = ("WARNING", "polls the resource")
STUCK = ("ERROR", "every retry has met")


@pytest.fixture(autouse=True)
def _installed():
    kconflict.install()


@pytest.fixture
def reported(wait, caplog):
    """What the one report since the last call has found. None if there is no report."""

    def reported():
        wait()
        records = [record for record in caplog.records if record.name == "operator"]
        caplog.clear()
        table.forget()
        if not records:
            return None
        [report] = records
        known = (NOTHING, READ, LISTED, WATCHED, POLLS, STUCK)
        [found] = [one for one in known if one[0] == report.levelname and one[1] in report.reason]
        return found

    return reported


def everything(items):
    async def collect():
        return [item async for item in items]

    return clients.wait(collect()) if hasattr(items, "__aiter__") else list(items)


def watching(events):
    """Takes the first event, and returns a function that ends the watch."""
    if inspect.isgenerator(events):
        next(events)
        return events.close

    async def first():
        await anext(events)

    async def close():
        await (events.aclose() if inspect.isasyncgen(events) else events.close())

    clients.wait(first())
    return lambda: clients.wait(close())


def typed(client, namespace):
    list_them = client._module("client").CoreV1Api(client.api).list_namespaced_config_map

    def pages():
        first = client.call(lambda: list_them(namespace, limit=1))
        token = first.metadata.to_dict().get("_continue") or first.metadata.var_continue
        return client.call(lambda: list_them(namespace, limit=1, _continue=token))

    async def watch():
        return client._module("watch").Watch().stream(list_them, namespace)

    return pages, lambda: clients.wait(watch())


def dynamic(client, namespace):
    resource = clients.wait(client._dynamic.resources.get(api_version="v1", kind="ConfigMap"))

    def pages():
        token = clients.wait(resource.get(namespace=namespace, limit=1)).metadata["continue"]
        return clients.wait(resource.get(namespace=namespace, limit=1, _continue=token))

    async def watch():
        watcher = client._module("watch").Watch()
        events = client._dynamic.watch(resource, namespace=namespace, watcher=watcher)
        if not client.is_async:
            return events
        await anext(events)  # The generator leaves it to its watcher to close the response.
        return watcher

    return pages, lambda: clients.wait(watch())


def lightkube(client, namespace):
    return (
        lambda: everything(client.api.list(ConfigMap, namespace=namespace, chunk_size=1)),
        lambda: client.api.watch(ConfigMap, namespace=namespace),
    )


def kr8s_(client, namespace):
    cls = (kr8s.asyncio if client.is_async else kr8s).objects.ConfigMap
    return (
        lambda: everything(client.api.get(cls, namespace=namespace)),
        lambda: client.api.watch(cls, namespace=namespace),
    )


def pykube_(client, namespace):
    query = pykube.ConfigMap.objects(client.api, namespace)
    return lambda: list(query.all()), lambda: iter(query.watch())


LISTS_AND_WATCHES = {one.__name__: one for one in (typed, dynamic, lightkube, kr8s_, pykube_)}


@pytest.mark.parametrize("name", CALLS)
def test_every_client(name, thing, namespace, plane, tmp_path, reported):
    web = thing(CONFIG_MAP, "web").create()
    thing(CONFIG_MAP, "other").create()
    stale = web.get()
    web.touch()
    client = clients.Client(name.replace("pykube", "pykube:sync"), plane.kubeconfig, tmp_path)
    write, read = CALLS[name](client, "web", namespace, plane.kubeconfig)
    list_them, events = LISTS_AND_WATCHES[CALLS[name].__name__](client, namespace)
    address = Address(server_of(plane.url), "", "v1", "configmaps", namespace, "web")

    def drop():
        try:
            write(stale)
        except Exception:
            log.exception("failed")

    for _ in range(3):
        read()
    list_them()
    drop()
    assert reported() == NOTHING
    drop()
    list_them()
    assert reported() == LISTED

    close = watching(events())
    drop()
    assert reported() == WATCHED
    close()
    if name == "lightkube:sync":  # With httpx 0.x, it never closes the response.
        gc.collect()
    eventually(lambda: not lists.mark(address).was_watched, 10)  # Some close in the background.
    drop()
    assert reported() == NOTHING

    list_them()
    drop()
    assert reported() == POLLS

    drop()
    web.delete()
    with contextlib.suppress(Exception):
        read()
    assert reported() is None
    client.close()


ALL_NAMESPACES = {
    "lightkube:sync": lambda api: api.list(ConfigMap, namespace="*"),
    "kr8s:sync": lambda api: api.get("configmaps", namespace=kr8s.ALL),
    "pykube:sync": lambda api: pykube.ConfigMap.objects(api, pykube.all),
}


@pytest.mark.parametrize("name", ALL_NAMESPACES)
def test_list_of_all_namespaces_by_another_client(name, web, plane, tmp_path, reported):
    client = clients.Client(name, plane.kubeconfig, tmp_path)
    web.log_conflict()
    assert list(ALL_NAMESPACES[name](client.api))
    assert reported() == LISTED


@pytest.mark.parametrize("kind", [GIZMO, WIDGET])
def test_kr8s_finds_a_custom_object_or_its_not_found(kind, thing, plane, reported):
    web, api = thing(kind).create(), kr8s.api(kubeconfig=plane.kubeconfig)
    cls = kr8s.objects.new_class(
        kind.kind, kind.api_version, asyncio=False, namespaced=kind.namespaced, plural=kind.plural
    )
    get = functools.partial(cls.get, web.name, namespace=web.namespace, api=api, timeout=1)
    item = get()
    for then, expected in ((lambda: None, READ), (web.delete, None)):
        with pytest.raises(kr8s.ServerError) as raised:
            item.patch({"metadata": {"resourceVersion": "1"}})
        log.error("failed", exc_info=raised.value)
        then()
        with contextlib.suppress(kr8s.NotFoundError):
            get()
        assert reported() == expected


def listing(**options):
    return lambda web: web.core.list_namespaced_config_map(web.where[1], **options)


def listing_all(selector=None):
    return lambda web: web.core.list_config_map_for_all_namespaces(
        field_selector=selector and selector.format(web.where[1]), limit=1
    )


def emptying(**options):
    return lambda web: web.core.delete_collection_namespaced_config_map(web.where[1], **options)


def watched_briefly(**options):
    return lambda web: listing(watch=True, _preload_content=False, **options)(web).close()


def failing(call):
    def then(web):
        with pytest.raises(ApiException):
            call(web)

    return then


def once_gone(call):
    def then(web):
        web.thing.delete()
        failing(call)(web)

    return then


AFTERWARDS = {
    "list": (listing(), LISTED),
    "list that is no watch": (listing(watch=False), LISTED),
    "list by label": (listing(label_selector="app=web"), LISTED),
    "list of the others": (listing(field_selector="metadata.name!=other"), LISTED),
    "list of all namespaces": (listing_all(), LISTED),
    "list of an empty namespace": (lambda web: web.core.list_namespaced_config_map(""), LISTED),
    "its namespace by a field": (listing_all("metadata.namespace={}"), LISTED),
    "its name in all namespaces": (listing_all("metadata.name=web"), LISTED),
    "its name": (listing(field_selector="metadata.name==web"), READ),
    "another name": (listing(field_selector="metadata.name=other"), NOTHING),
    "another name in all namespaces": (listing_all("metadata.name=other"), NOTHING),
    "another namespace": (lambda web: web.core.list_namespaced_config_map("default"), NOTHING),
    "another namespace by a field": (listing_all("metadata.namespace=default"), NOTHING),
    "another resource": (lambda web: web.core.list_namespaced_secret(web.where[1]), NOTHING),
    "refused list": (failing(listing(field_selector="no=such")), NOTHING),
    "watch": (watched_briefly(), WATCHED),
    "watch of its name": (watched_briefly(field_selector="metadata.name=web"), WATCHED),
    "watch of another name": (watched_briefly(field_selector="metadata.name=other"), NOTHING),
    "NotFound": (once_gone(lambda web: web.read()), None),
    "NotFound of the retry": (once_gone(lambda web: web.write()), None),
    "deletion of all": (emptying(), None),
    "deletion by label": (emptying(label_selector="app=other"), NOTHING),
    "dry deletion of all": (emptying(dry_run="All"), NOTHING),
}


@pytest.mark.parametrize("case", AFTERWARDS)
@pytest.mark.parametrize("logged_late", [False, True])
def test_what_follows_decides(web, reported, case, logged_late):
    then, expected = AFTERWARDS[case]
    error = web.error()
    steps = [lambda: log.error("failed", exc_info=error), lambda: then(web)]
    for step in reversed(steps) if logged_late else steps:
        step()
    assert reported() == expected


def test_later_page_of_an_earlier_list_is_no_list(web, thing, reported):
    thing(CONFIG_MAP, "other").create()
    first = web.core.api_client.sanitize_for_serialization(listing(limit=1)(web))
    web.log_conflict()
    listing(limit=1, _continue=first["metadata"]["continue"])(web)
    assert reported() == NOTHING


def test_watch_that_was_open_at_the_conflict_counts_though_it_ends(web, reported):
    response = listing(watch=True, _preload_content=False)(web)
    error = web.error()
    assert b"ADDED" in response.readline()  # Nothing has been read before.
    response.close()
    log.error("failed", exc_info=error)
    assert reported() == WATCHED


@pytest.mark.parametrize("end", ["break", "stop", "timeout"])
def test_watch_that_has_ended_does_not_count(web, reported, end):
    watcher, list_them = watch.Watch(), web.core.list_namespaced_config_map
    for _ in watcher.stream(list_them, web.where[1], timeout_seconds=1 if end == "timeout" else 60):
        if end == "break":
            break
        if end == "stop":
            watcher.stop()
    web.log_conflict()
    assert reported() == NOTHING


def test_watch_by_its_older_path(web, plane, rest, reported):
    url = f"{plane.url}/api/v1/watch/namespaces/{web.where[1]}/configmaps"
    api = pykube.HTTPClient(pykube.KubeConfig.from_file(plane.kubeconfig))
    with api.session.get(url, stream=True) as response:
        assert response.status_code == 200
        web.log_conflict()
    assert reported() == WATCHED
    web.log_conflict()
    assert reported() == NOTHING


def test_another_server_does_not_count(web, fake, reported):
    elsewhere = CoreV1Api(fake.api_client())
    web.log_conflict()
    for _ in range(3):
        elsewhere.list_namespaced_config_map(web.where[1])
    with pytest.raises(ApiException, match="NotFound"):
        elsewhere.read_namespaced_config_map(*web.where)
    assert reported() == NOTHING


def test_conflict_whose_request_was_not_seen_may_be_in_any_list(web, reported):
    log.error("failed", exc_info=conflict("unseen"))
    listing()(web)
    assert reported() == LISTED
    log.error("failed", exc_info=conflict("unseen"))
    with pytest.raises(ApiException, match="NotFound"):  # It may be in another namespace.
        web.core.read_namespaced_config_map("unseen", web.where[1])
    assert reported() == READ


def test_only_a_list_after_the_last_conflict_counts(web, reported):
    web.log_conflict()
    listing()(web)
    web.error()
    assert reported() == NOTHING


def test_stuck_object_is_an_error_whatever_looks_at_it(web, wait, reported):
    with listing(watch=True, _preload_content=False)(web):
        web.log_conflict()
        for _ in range(9):
            wait(100)
            web.error()
            listing()(web)
        assert reported() == STUCK


def test_collections_are_bounded_but_for_those_that_matter(web, reported, monkeypatch):
    monkeypatch.setattr(lists._recent, "limit", 2)
    web.log_conflict()
    listing_all()(web)
    for number in range(10):
        web.core.list_namespaced_config_map(f"other-{number}")
    assert len(lists._collections) == 4
    assert reported() == LISTED


@pytest.mark.parametrize("logged_late", [False, True])
@pytest.mark.parametrize("end", ["delete", "read", "read the status"])
def test_end_of_the_object_settles_any_subresource(api, thing, reported, end, logged_late):
    apps, web = AppsV1Api(api), thing(DEPLOYMENT, "web").create()
    where = web.name, web.namespace
    with pytest.raises(ApiException) as raised:
        apps.patch_namespaced_deployment_status(*where, {"metadata": {"resourceVersion": "1"}})
    if not logged_late:
        log.error("failed", exc_info=raised.value)
    if end == "delete":
        apps.delete_namespaced_deployment(*where)
    else:
        web.delete()
        reads = {
            "read": apps.read_namespaced_deployment,
            "read the status": apps.read_namespaced_deployment_status,
        }
        with pytest.raises(ApiException, match="NotFound"):
            reads[end](*where)
    if logged_late:
        log.error("failed", exc_info=raised.value)
    assert reported() is None


@pytest.mark.parametrize(("version", "suffix"), [("v9", ""), ("v1", "/nothing")])
def test_404_of_a_path_that_is_not_served_settles_nothing(api, thing, reported, version, suffix):
    custom, web = CustomObjectsApi(api), thing(WIDGET, "web").create()
    where = web.namespace, "widgets"
    with pytest.raises(ApiException) as raised:
        custom.patch_namespaced_custom_object(
            WIDGET.group, "v1", *where, "web", {"metadata": {"resourceVersion": "1"}}
        )
    log.error("failed", exc_info=raised.value)
    url = f"{api.configuration.host}/apis/{WIDGET.group}/{version}/namespaces/{'/'.join(where)}"
    token = {"Authorization": next(iter(api.configuration.api_key.values()))}
    try:
        answer = api.rest_client.request("GET", f"{url}/web{suffix}", headers=token)
    except ApiException as error:
        answer = error
    assert answer.status == 404
    assert reported() == READ


def test_at_exit(web, plane, rest):
    namespaces = [f"{web.where[1]}-{number}" for number in range(3)]
    for namespace in namespaces:
        rest.create("/api/v1/namespaces", {"metadata": {"name": namespace}})
        Thing(rest, CONFIG_MAP, namespace, "web").create()
    program = f"""
        from kubernetes import client, config, watch
        from tests.support.objects import write_stale
        kconflict.install()
        core = client.CoreV1Api(config.new_client_from_config({plane.kubeconfig!r}))
        twice, thrice, watched = namespaces = {namespaces}
        for namespace in [twice] * 2 + [thrice] * 3:
            core.list_namespaced_config_map(namespace)
        events = watch.Watch().stream(core.list_namespaced_config_map, watched)
        next(events)
        for namespace in namespaces:
            try:
                write_stale(core, "web", namespace)
            except Exception:
                logging.exception("failed")
        events.close()
    """
    assert [line.split()[0] for line in run(program)] == ["ERROR", "WARNING", "WARNING"]
