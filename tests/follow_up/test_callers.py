"""Only a write by the code that met a conflict, or while it is handled, is its retry."""

import asyncio
import contextlib
import gc
import inspect
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from kubernetes.client import ApiException

import kconflict
from tests.follow_up.conftest import OTHER_CODE, Writes, log
from tests.follow_up.test_clients import CALLS
from tests.support import clients
from tests.support.errors import STALE, conflict
from tests.support.objects import CONFIG_MAP
from tests.support.private import callers, lists


@pytest.fixture(autouse=True)
def _installed():
    kconflict.install()


def body(thing, version):
    metadata = {"name": thing.name, "namespace": thing.namespace, "resourceVersion": version}
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata}


def save(web, version=None):
    """The helper that every write of a program shares."""
    web.core.replace_namespaced_config_map(*web.where, body(web.thing, version))


def plain(web, version):
    try:
        save(web, version)
    except ApiException:
        log.exception("failed")


def wrapped(web, version=None):
    try:
        save(web, version)
    except ApiException as error:
        raise RuntimeError("Could not save") from error


def catches_a_wrapper(web, version):
    try:
        wrapped(web, version)
    except RuntimeError:
        log.exception("failed")


def raises_again(web, version):
    try:
        try:
            save(web, version)
        except ApiException as error:
            raise error
    except ApiException as error:
        log.error(f"failed: {error}")


@contextlib.contextmanager
def logging_errors():
    try:
        yield
    except ApiException:
        log.exception("failed")


def in_a_context_manager(web, version):
    with logging_errors():
        save(web, version)


def in_a_pool(web, version):
    with ThreadPoolExecutor() as pool, logging_errors():
        pool.submit(save, web, version).result()


def in_a_task(web, version):
    async def write():
        save(web, version)

    async def reconcile():
        try:
            await asyncio.create_task(write())
        except ApiException:
            log.exception("failed")

    asyncio.run(reconcile())


def in_a_task_group(web, version):
    async def write():
        save(web, version)

    async def reconcile():
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(write())
        except ExceptionGroup:
            log.exception("failed")

    asyncio.run(reconcile())


def hands_the_client_to_a_thread(web, version):
    replace = web.core.replace_namespaced_config_map

    async def reconcile():
        with logging_errors():
            await asyncio.to_thread(replace, *web.where, body(web.thing, version))

    asyncio.run(reconcile())


OPERATORS = [
    plain,
    catches_a_wrapper,
    raises_again,
    in_a_context_manager,
    in_a_pool,
    in_a_task,
    in_a_task_group,
    hands_the_client_to_a_thread,
]


@pytest.mark.parametrize("operator", OPERATORS)
def test_same_code_is_the_retry_whoever_calls_it(operator, web, reports):
    operator(web, "1")
    save(web)
    operator(web, None)
    assert reports() == []
    operator(web, "1")
    with ThreadPoolExecutor() as pool:
        pool.submit(operator, web, None).result()
    assert reports() == []


@pytest.mark.parametrize("heartbeat", [Writes.write, save, wrapped])
@pytest.mark.parametrize("operator", OPERATORS)
def test_other_code_is_no_retry_though_it_shares_a_helper(operator, heartbeat, web, reports):
    operator(web, "1")
    heartbeat(web)
    assert reports() == OTHER_CODE


# The dynamic client of kubernetes_asyncio returns its 409, so no exception shows the code.
@pytest.mark.parametrize("name", [name for name in CALLS if name != "kubernetes_asyncio:dynamic"])
def test_every_client(name, thing, plane, tmp_path, reports):
    web = thing(CONFIG_MAP).create()
    client = clients.Client(name.replace("pykube", "pykube:sync"), plane.kubeconfig, tmp_path)
    write = replacing(client, web)

    async def finished(result):
        # kr8s's objects can be awaited too.
        return await result if client.is_async and inspect.isawaitable(result) else result

    async def reconcile(version, retry_at_once=False):
        try:
            await finished(write(version))
        except Exception:
            log.exception("failed")
            if retry_at_once:
                await finished(write(None))

    async def heartbeat():
        await finished(write(None))

    with contextlib.closing(client):
        clients.wait(reconcile("1", retry_at_once=True))
        assert reports() == []
        clients.wait(reconcile("1"))
        clients.wait(reconcile(None))
        assert reports() == []
        clients.wait(reconcile("1"))
        clients.wait(heartbeat())
        assert reports() == OTHER_CODE


def replacing(client, web):
    """The client's own call, which for an async client returns what is to be awaited."""
    client.kind = CONFIG_MAP
    if client.style == "typed":
        replace = client._module("client").CoreV1Api(client.api).replace_namespaced_config_map
        return lambda version: replace(web.name, web.namespace, body(web, version))
    if client.style == "dynamic":
        resource = clients.wait(client._dynamic.resources.get(api_version="v1", kind="ConfigMap"))
        return lambda version: resource.replace(body=body(web, version), namespace=web.namespace)
    if client.package == "lightkube":
        return lambda version: client.api.replace(client.model(body(web, version)))
    return lambda version: client.model(body(web, version)).patch(body(web, version))


REF_CALLS = {
    "update": lambda ref: ref.update(lambda obj: clients.put(obj, "data", {"a": str(id(ref))})),
    "combined": lambda ref: ref.update(lambda obj: clients.put(obj, "data", {}), combine=True),
    "nothing to do": lambda ref: ref.remove_finalizer("example.com/absent"),
}


@pytest.mark.parametrize("name", CALLS)
def test_ref_of_any_client_is_a_retry_only_while_handling(name, web, plane, tmp_path, reports):
    client = clients.Client(name.replace("pykube", "pykube:sync"), plane.kubeconfig, tmp_path)
    client.kind = CONFIG_MAP
    ref = client.ref(web.thing).inner

    async def reconcile(call, while_handling):
        try:
            web.conflict()
        except ApiException:
            log.exception("failed")
            if while_handling:
                return await call(ref) if client.is_async else call(ref)
        return await call(ref) if client.is_async else call(ref)

    with contextlib.closing(client):
        for call in REF_CALLS.values():
            for while_handling, expected in ((False, OTHER_CODE), (True, [])):
                clients.wait(reconcile(call, while_handling))
                assert reports() == expected


def test_handling_goes_on_within_a_further_except_block(web, reports):
    try:
        wrapped(web, "1")
    except RuntimeError:
        log.exception("failed")
        try:
            web.core.read_namespaced_config_map("absent", web.where[1])
        except ApiException:
            web.write()
    assert reports() == []


def test_handling_the_conflict_of_another_object_is_no_retry(web, thing, reports):
    other = Writes(web.core, thing(CONFIG_MAP, "other").create())
    for one in (web, other):
        try:
            one.conflict()
        except ApiException:
            log.exception("failed")
            if one is other:
                web.write()
                other.write()
    assert reports() == OTHER_CODE


def test_write_while_handling_counts_though_the_record_comes_after_it(web, reports):
    try:
        web.conflict()
    except ApiException:
        web.write()
        log.exception("failed")
    assert reports() == []


def test_each_piece_of_code_retries_only_its_own_conflict(web, reports):
    for retried, expected in (([plain], OTHER_CODE), ([plain, raises_again], [])):
        plain(web, "1")
        raises_again(web, "1")
        for operator in retried:
            operator(web, None)
        assert reports() == expected


def test_conflicts_that_repeat_are_still_told_apart_by_their_code(web, reports):
    raises_again(web, "1")
    for _ in range(3):
        plain(web, "1")
    plain(web, None)
    assert reports() == OTHER_CODE


def test_where_the_conflicts_code_cannot_be_seen_any_code_counts(web, reports):
    log.error(str(web.error()))
    web.write()
    log.error("failed", exc_info=conflict("web"))
    web.write()
    assert reports() == []


def test_write_with_none_of_the_users_code_is_no_retry_of_the_users_code(web, reports):
    web.log_conflict()
    with ThreadPoolExecutor() as pool:
        pool.submit(web.core.patch_namespaced_config_map, *web.where, {}).result()
    assert reports() == OTHER_CODE


@pytest.mark.parametrize(("later_key", "expected"), [("a", []), ("b", OTHER_CODE)])
@pytest.mark.parametrize("write", [plain, save], ids=["logged", "raised"])
def test_only_the_same_key_of_a_guard_retries(web, reports, write, later_key, expected):
    with kconflict.ReconcileGuard() as guard:
        for key, version in (("a", "1"), (later_key, None)):
            with guard.reconciling(key):
                write(web, version)
    assert reports() == expected


def test_work_queue_whose_retry_runs_in_another_thread(web, reports):
    def job(version):
        try:
            save(web, version)
        except ApiException:
            log.exception("failed")
            return second.submit(job, None)

    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        first.submit(job, "1").result().result()
    assert reports() == []


def test_conflict_whose_request_was_not_seen_is_told_by_its_traceback(web, reports):
    def reconcile(write, while_handling=lambda: None):
        try:
            write()
        except ApiException:
            log.exception("failed")
            while_handling()

    def unseen():
        raise conflict("web")

    reconcile(unseen, web.write)
    assert reports() == []
    reconcile(unseen)
    web.write()
    assert reports() == OTHER_CODE


def test_write_before_the_last_conflict_softens_nothing(web, reports):
    web.log_conflict()
    web.write()
    web.log_conflict()
    assert [level for level, _ in reports()] == ["ERROR"]


def test_heartbeats_do_not_put_off_the_report_for_ever(web, wait, loud):
    for _ in range(10):
        web.log_conflict()
        wait(0)
        web.write()
        wait(30)
    assert loud() == ["WARNING"]


def test_drops_between_heartbeats_never_add_up_to_a_stuck_object(web, reports):
    for _ in range(12):
        web.log_conflict()
        web.write()
        assert reports() == OTHER_CODE


@pytest.mark.parametrize(("rerun", "expected"), [(Writes.read, []), (Writes.error, OTHER_CODE)])
def test_rerun_settles_beside_a_heartbeat_unless_it_swallows(web, reports, rerun, expected):
    with kconflict.ReconcileGuard() as guard:
        with guard.reconciling("web"):
            web.conflict()
        with guard.reconciling("web"):
            rerun(web)
            web.write()
    assert reports() == expected


def test_rerun_whose_ref_gets_over_a_conflict_has_swallowed_nothing(web, reports):
    ref = kconflict.ObjectRef(web.core.read_namespaced_config_map, *web.where)
    mutate = clients.after(web.thing.touch, lambda obj: clients.put(obj, "data", {"a": "b"}))
    with kconflict.ReconcileGuard() as guard:
        with guard.reconciling("web"):
            web.conflict()
        with guard.reconciling("web"):
            assert ref.update(mutate).attempts == 2
    assert reports() == []


def test_write_succeeds_whatever_exception_is_being_handled(web):
    class Awkward(Exception):
        @property
        def headers(self):
            raise KeyError("headers")

    ref = kconflict.ObjectRef(web.core.read_namespaced_config_map, *web.where)
    web.log_conflict()
    try:
        raise Awkward
    except Awkward:
        assert ref.add_finalizer("example.com/a").outcome == "updated"


def test_no_frame_is_held(web):
    class Local:
        pass

    def reconcile(local):
        plain(web, "1")
        web.write()
        return weakref.ref(local)

    alive = reconcile(Local())
    gc.collect()
    assert alive() is None


def test_stack_is_looked_at_only_while_a_conflict_is_open(web, thing, monkeypatch):
    other = Writes(web.core, thing(CONFIG_MAP, "other").create())
    look = mock.Mock(wraps=callers.current_caller)
    monkeypatch.setattr(callers, "current_caller", look)
    web.write()
    assert look.call_count == 0
    web.log_conflict()
    other.write()
    web.read()
    assert look.call_count == 1
    web.retry()
    web.write()
    assert look.call_count == 2


@pytest.mark.parametrize(("retry_within", "expected"), [(120, ["ERROR"] * 2), (None, [])])
def test_text_that_names_no_object_cannot_be_followed(loud, retry_within, expected):
    kconflict.install(retry_within=retry_within)
    nameless = STALE.partition('": ')[2]
    log.error("failed: %s", nameless)
    log.error("failed", extra={"error": [STALE, nameless]})
    log.error("failed", exc_info=conflict(), extra={"error": nameless})
    assert loud() == expected


def test_a_heartbeat_long_before_a_late_record_is_no_retry(web, reports, monkeypatch):
    error = web.error()
    monkeypatch.setattr(lists, "MAX_AGE", -1)
    web.write()
    log.error("failed", exc_info=error)
    assert reports() == OTHER_CODE


def test_the_retry_of_one_conflict_in_a_group_does_not_settle_another(web, reports):
    with pytest.raises(ApiException) as other:
        web.conflict()
    log.error("failed", exc_info=ExceptionGroup("both", [web.error(), other.value]))
    web.retry()
    assert reports() == OTHER_CODE
