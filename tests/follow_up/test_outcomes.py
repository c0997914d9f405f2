"""What is logged by the deadline, with real 409s."""

import asyncio
import gc
import logging
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import structlog
from kubernetes.client import ApiException, AppsV1Api, CoreV1Api

import kconflict
from tests.follow_up.conftest import Writes, log
from tests.logs.conftest import SETUPS, Sink
from tests.support.errors import STALE, conflict
from tests.support.objects import CONFIG_MAP, DEPLOYMENT, Thing
from tests.support.private import address_in, table, table_module


@pytest.fixture(autouse=True)
def undo():
    return kconflict.install()


@pytest.mark.parametrize(
    ("then", "expected"),
    [
        (lambda web: web.retry(), []),
        (lambda web: web.write(), ["WARNING"]),
        (lambda web: web.core.delete_namespaced_config_map(*web.where), []),
        (lambda web: web.read(), ["WARNING"]),
        (lambda web: None, ["ERROR"]),
        (lambda web: web.thing.touch(), ["ERROR"]),
        (lambda web: web.write(dry_run="All"), ["ERROR"]),
        (
            lambda web: web.core.delete_namespaced_config_map(*web.where, body={"dryRun": ["All"]}),
            ["ERROR"],
        ),
    ],
    ids=["retry", "write", "delete", "read", "nothing", "rival's write", "dry run", "dry delete"],
)
@pytest.mark.parametrize("logged_late", [False, True])
def test_what_follows_decides(web, wait, loud, then, expected, logged_late):
    error = web.error()
    steps = [lambda: log.error("failed", exc_info=error), lambda: then(web)]
    for step in reversed(steps) if logged_late else steps:
        step()
    wait(119)
    assert loud() == []
    wait(2)
    wait(1000)
    assert loud() == expected


def test_report_names_the_object_and_the_line(web, wait, caplog):
    caplog.set_level(logging.DEBUG, "operator")
    web.log_conflict()
    wait()
    original, report = caplog.records
    assert report.getMessage().startswith("A conflict was never retried conflict_resource=")
    assert (report.conflict_resource, report.conflict_name) == ("configmaps", "web")
    assert report.conflict_namespace == web.thing.namespace
    assert (report.name, report.pathname) == ("operator", original.pathname)
    assert report.logged_at == f"{original.pathname}:{report.lineno}"
    assert report.lineno == original.lineno


@pytest.mark.parametrize("setup", SETUPS)
def test_report_goes_where_the_record_went(setup, wait, undo, monkeypatch, caplog):
    undo()
    logger, sink = logging.getLogger("app"), Sink()
    for name, value in {"handlers": [sink], "filters": [], "propagate": False}.items():
        monkeypatch.setattr(logger, name, value)
    caplog.set_level(logging.INFO, "app")
    error, read = SETUPS[setup](logging.INFO, {"retry_within": 50}, logger, sink)
    error("failed", exc_info=conflict())
    wait(51)
    [report] = read()
    assert (report["level"], report["conflict_name"]) == ("error", "demo")
    assert "/tests/" in report["logged_at"]


def test_another_subresource_is_no_retry(api, thing, namespace, wait, loud):
    apps = AppsV1Api(api)
    writes = apps.patch_namespaced_deployment, apps.patch_namespaced_deployment_status
    thing(DEPLOYMENT, "web").create()
    for failing in writes:
        for following in writes:
            try:
                failing("web", namespace, {"metadata": {"resourceVersion": "1"}})
            except ApiException as error:
                log.error("failed: %s", error)
                following("web", namespace, {})
            wait()
    assert loud() == ["WARNING"] * 2


@pytest.mark.parametrize("form", [lambda error: error, str])
def test_same_name_in_two_namespaces_logged_by_another_thread(web, rest, wait, caplog, form):
    rest.create("/api/v1/namespaces", {"metadata": {"name": (name := f"{web.where[1]}-b")}})
    other = Writes(web.core, Thing(rest, CONFIG_MAP, name, "web").create())
    with ThreadPoolExecutor() as pool:
        errors = list(pool.map(Writes.error, (web, other)))
    for error in errors:
        log.error("failed: %s", form(error))
    web.retry()
    wait()
    assert [(r.levelname, r.conflict_namespace) for r in caplog.records] == [("ERROR", name)]


def test_same_object_on_another_server_is_no_retry(web, fake, wait, loud):
    web.log_conflict()
    CoreV1Api(fake.api_client()).create_namespaced_config_map(
        web.where[1], CONFIG_MAP.manifest("web")
    )
    wait()
    assert loud() == ["ERROR"]


def test_delete_is_followed_though_its_status_names_the_kind(web, wait, loud):
    with pytest.raises(ApiException) as raised:
        web.core.delete_namespaced_config_map(
            *web.where, body={"preconditions": {"resourceVersion": "1"}}
        )
    log.error(str(raised.value))
    web.core.delete_namespaced_config_map(*web.where)
    wait()
    assert loud() == []


def test_create_under_a_quota_is_retried_by_the_same_create(core, rest, namespace, wait, caplog):
    quotas, hard = f"/api/v1/namespaces/{namespace}/resourcequotas", {"configmaps": "9999"}
    rest.create(quotas, {"metadata": {"name": "quota"}, "spec": {"hard": hard}})
    rest.merge(f"{quotas}/quota/status", {"status": {"hard": hard, "used": {"configmaps": "0"}}})

    def create(name):
        try:
            core.create_namespaced_config_map(namespace, CONFIG_MAP.manifest(name))
        except ApiException as error:
            assert kconflict.classify(error).resource == "resourcequotas"  # noqa: PT017
            log.exception("failed")
            return name
        return None

    def rival(_):
        rest.merge(f"{quotas}/quota", {"metadata": {"labels": {"n": str(next(numbers))}}})

    # Nothing can get between the server's own read and write of the quota, except by numbers.
    numbers, refused = iter(range(10**6)), []
    with ThreadPoolExecutor(8) as pool:
        while len(refused) < 2:
            rivals = pool.map(rival, range(30))
            refused += filter(None, [create(f"c{next(numbers)}") for _ in range(3)])
            list(rivals)
    with pytest.raises(ApiException, match="NotFound"):  # That is no news, so it settles nothing.
        core.read_namespaced_config_map(refused[0], namespace)
    for name in refused[1:]:
        while create(name):
            pass
    wait()
    assert [(r.conflict_resource, r.conflict_name) for r in caplog.records] == [
        ("configmaps", refused[0])
    ]


def test_text_alone_is_a_warning_unless_the_object_is_written(web, wait, loud):
    text = STALE.replace("demo", "elsewhere")
    log.error("kubectl: %s", text)
    wait()
    assert loud() == ["WARNING"]
    log.error("kubectl: %s", text)
    web.core.create_namespaced_config_map(web.where[1], CONFIG_MAP.manifest("elsewhere"))
    wait()
    assert loud() == ["WARNING"]


def test_further_conflict_extends_the_deadline_though_it_is_not_logged(web, wait, loud):
    for conflicts in (web.log_conflict, web.error, web.log_conflict):
        conflicts()
        wait(100)
    web.retry()
    wait()
    assert loud() == []


@pytest.mark.parametrize("escalation", [kconflict.Escalation(), None])
@pytest.mark.parametrize("reads", [False, True])
@pytest.mark.parametrize("pause", [10, 100, 300])
def test_no_rhythm_hides_an_object(web, wait, caplog, pause, reads, escalation):
    kconflict.install(escalation=escalation)
    for _ in range(10):
        wait(pause)
        web.log_conflict()
        if reads:
            web.read()
    errors = [r.getMessage()[:10] for r in caplog.records if r.levelname == "ERROR"]
    wait(1000)
    assert errors == (["A conflict"] * 9 if (pause, reads) == (300, False) else ["failed"])
    assert {r.getMessage()[:10] for r in caplog.records if r.levelname == "ERROR"} == set(errors)


def test_silent_conflicts_do_not_put_off_the_report_for_ever(web, wait, loud):
    web.log_conflict()
    for _ in range(9):
        wait(100)
        web.error()
        web.read()
    wait(0)
    assert loud() == ["ERROR"]


def test_busy_object_that_makes_progress_stays_quiet(web, wait, loud):
    for _ in range(20):
        web.log_conflict()
        web.retry()
        wait(10)
    wait()
    assert loud() == []


def reconcile(guard, action, key="web"):
    with guard.reconciling(key):
        action()


@pytest.mark.parametrize("fails", [Writes.conflict, Writes.log_and_raise])
def test_guard_key_is_settled_by_its_own_later_success(web, wait, caplog, fails):
    with kconflict.ReconcileGuard() as guard:
        for later_key in ("web", "other"):
            reconcile(guard, lambda: fails(web))
            reconcile(guard, lambda: None, later_key)
            wait(130)
    [report] = caplog.records
    assert report.levelname == "ERROR"
    assert "/tests/" in report.logged_at


def test_run_that_swallows_a_conflict_has_retried_nothing(web, wait, loud):
    with kconflict.ReconcileGuard() as guard:
        for steps in ([web.log_conflict, web.conflict], [web.conflict, web.log_conflict]):
            for step in (*steps, lambda: None):
                reconcile(guard, step)
            wait(130)
    assert loud() == ["ERROR"] * 2


def test_rerun_that_swallows_a_conflict_in_silence_has_retried_nothing(web, wait, loud):
    with kconflict.ReconcileGuard() as guard:
        reconcile(guard, web.conflict)
        with guard.reconciling("web"):
            web.read()
            web.error()
        wait(130)
    assert loud() == ["ERROR"]


def test_rerun_that_finds_the_object_there_already_is_a_retry(web, wait, loud):
    def create():
        with pytest.raises(ApiException, match="AlreadyExists"):
            web.core.create_namespaced_config_map(web.where[1], CONFIG_MAP.manifest("web"))

    with kconflict.ReconcileGuard() as guard:
        for step in (web.conflict, create):
            reconcile(guard, step)
        wait(130)
    assert loud() == []


def test_rerun_whose_own_retry_finds_nothing_to_do_is_a_retry(web, wait, loud):
    steps = iter([web.conflict, web.read])
    with kconflict.ReconcileGuard() as guard:
        for step in (web.conflict, kconflict.retry_on_conflict(lambda: next(steps)())):
            reconcile(guard, step)
        wait(130)
    assert loud() == []


@pytest.mark.parametrize(("rerun", "expected"), [([0, 1, 2], []), ([0, 1], ["ERROR"])])
def test_runs_that_overlap_on_one_object_each_settle_their_own(web, wait, loud, rerun, expected):
    with kconflict.ReconcileGuard() as guard:
        with ExitStack() as running:
            errors = {key: web.error() for key in range(3)}
            for key, error in errors.items():
                log.error("failed", exc_info=error)
                running.enter_context(guard.reconciling(key))
                running.callback(throw, error)
        for key in rerun:
            reconcile(guard, lambda: None, key)
        wait(130)
    assert loud() == expected


def throw(error):
    raise error


@pytest.mark.parametrize("pause", [10, 100])
def test_conflict_that_is_logged_and_raised_is_one_error_when_stuck(web, wait, loud, pause):
    with kconflict.ReconcileGuard(stall_after=10_000) as guard:
        for _ in range(10):
            wait(pause)
            reconcile(guard, web.log_and_raise)
    assert loud() == ["ERROR"]


def test_report_that_the_logger_cannot_take_goes_to_stderr(web, wait, capsys, monkeypatch):
    web.log_conflict()
    monkeypatch.setattr(log, "filters", [lambda record: record.request_id])
    wait()
    assert capsys.readouterr().err.startswith("A conflict was never retried conflict_resource=")


@pytest.mark.parametrize("is_async", [False, True])
def test_later_attempt_settles_what_an_earlier_one_logged(web, wait, loud, is_async):
    def run(*steps):
        steps = iter(steps)

        async def step():
            next(steps)()

        if is_async:
            asyncio.run(kconflict.retry_on_conflict(step)())
        else:
            kconflict.retry_on_conflict(lambda: next(steps)())()
        wait(130)

    run(web.log_and_raise, web.log_and_raise, web.conflict, web.read)
    assert loud() == []
    run(web.log_conflict)
    assert loud() == ["ERROR"]


def test_conflict_that_does_not_fit_keeps_its_level(wait, caplog, monkeypatch):
    monkeypatch.setattr(table_module, "MAX_OWED", 2)
    for name in ("a", "b", "c", "a"):
        log.error(name, exc_info=conflict(name))
    assert caplog.messages == ["c"]
    wait()
    log.error("room again", exc_info=conflict("d"))
    assert len(caplog.messages) == 3


def test_table_keeps_no_exception_or_context(undo):
    undo()
    structlog.configure(processors=[kconflict.DowngradeConflicts()])
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.INFO))
    error = conflict()
    structlog.get_logger().bind(error=error).error("failed")
    alive = weakref.ref(error)
    del error
    gc.collect()
    assert (alive(), len(table._entry_of)) == (None, 1)


def test_none_and_undo_turn_it_off(web, wait, loud, undo):
    web.log_conflict()
    undo()
    kconflict.install(retry_within=None)
    web.log_conflict()
    wait()
    assert loud() == []


@pytest.mark.parametrize(
    "prefix", ["", "/k8s/clusters/c-1", "/api/endpoints/1/kubernetes", "/api/v1/clusters/a"]
)
@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("/api/v1/namespaces/apis/pods/web/status", ("pods", "apis", "web", "status")),
        ("/apis/a.io/alpha/namespaces/n/apis/web", ("apis.a.io", "n", "web", "")),
        ("/api/v1/nodes/a%3Ab", ("nodes", None, "a:b", "")),
    ],
)
def test_server_may_have_a_path(prefix, path, expected):
    place = address_in(f"https://Host:443{prefix}{path}").key
    assert place == (f"host{prefix}", *expected)


@pytest.mark.parametrize("retry_within", [120, None])
@pytest.mark.parametrize("form", [lambda error: error, str])
def test_409_that_a_step_and_its_loop_both_log_counts_once(web, wait, caplog, form, retry_within):
    kconflict.install(retry_within=retry_within)
    for _ in range(10):
        assert caplog.records == []
        wait(15)
        try:
            web.log_and_raise()
        except ApiException as error:
            log.error("The round failed: %s", form(error))
    assert [record.conflict_count for record in caplog.records] == [10]


def test_any_number_of_like_conflicts_on_one_object_fit(wait, loud):
    for _ in range(2_000):
        log.error("failed", exc_info=conflict())
    assert (loud(), len(table._entry_of)) == ([], 1)
