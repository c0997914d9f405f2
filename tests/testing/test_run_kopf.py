"""`run_kopf`, and `check_conflicts` on kopf operators."""

import logging
import os
import sys

import kopf
import pytest
from kubernetes import client

from kconflict.testing import RealApiServer
from tests.support.helpers import eventually
from tests.support.objects import CONFIG_MAP, WIDGET, Thing, crd
from tests.support.rest import Rest
from tests.testing.conftest import HEAD


def check(server, path, **options):
    def scenario():
        with server.run_kopf(path):
            server.load(WIDGET.manifest("web"))
            server.wait_until_quiet()

    return server.check_conflicts(scenario, **options)


def test_a_sound_operator_passes_though_it_waits_adopts_and_handles_updates(real, operator):
    path = operator("""
        @kopf.on.startup()
        def configure(settings, **_):
            settings.persistence.diffbase_storage = kopf.AnnotationsDiffBaseStorage(prefix="a.io")

        @kopf.on.create("widgets")
        def created(**_):
            try:
                count()
            except client.ApiException:
                raise kopf.TemporaryError("conflict")

        @kopf.on.create("widgets")
        def adopts(**_):
            child = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "child"}}
            kopf.adopt(child)
            made = kconflict.ObjectRef.of(child, client.ApiClient()).create_if_absent(child)
            return made.object["metadata"]["uid"]

        @kopf.on.update("widgets")
        def updated(**_):
            return "never, unless kopf takes the rival's label for an update"

        @kopf.on.delete("widgets")
        def deleted(**_): ...
    """)
    checked = check(real, path)
    assert {(write.method, write.status) for write in checked} >= {("PUT", 409), ("PATCH", 200)}


def test_a_handler_that_is_never_retried_is_found_and_one_that_is_retried_is_not(real, operator):
    path = operator("""
        @kopf.on.event("widgets")
        def seen(type, **_):
            if type == "ADDED":
                count()

        @kopf.on.startup()
        def start(**_):
            count()
    """)
    with pytest.raises(AssertionError, match=r"(?s)1 of the 2 writes.*/data/count.*skip=1"):
        check(real, path)


def test_a_list_in_a_handlers_patch_is_found_and_kopfs_own_patches_are_no_writes(real, operator):
    path = operator("""
        @kopf.on.startup()
        def configure(settings, **_):
            settings.persistence.finalizer = "a.io/cleanup"

        @kopf.on.create("widgets")
        def created(status, patch, **_):
            patch.status["conditions"] = [*status.get("conditions", []), {"type": "Ready"}]

        @kopf.on.delete("widgets")
        def deleted(**_): ...
    """)
    with pytest.raises(AssertionError, match=r"(?s)1 of the 1 writes.*/status/conditions/0 was"):
        check(real, path)


def test_fixed_values_in_a_handlers_patch_pass_though_the_rival_sets_off_an_update(real, operator):
    path = operator("""
        @kopf.on.create("widgets")
        def created(patch, **_):
            patch.status["conditions"] = [{"type": "Ready"}]

        @kopf.on.update("widgets")
        def updated(**_):
            return time.time()
    """)
    assert len(check(real, path, rival=lambda widget: widget["spec"].update(replicas=5))) == 1


PLAIN_CREATE = """
    @kopf.on.create("widgets")
    def created(**_):
        client.CoreV1Api().create_namespaced_config_map("default", {"metadata": {"name": "b"}})
"""


def test_a_plain_create_in_a_handler_is_found(real, operator):
    with pytest.raises(AssertionError, match=r"(?s)answer was lost.*handler created has failed 20"):
        check(real, operator(PLAIN_CREATE))


@pytest.mark.parametrize("decorator", ["kopf.on.create('widgets')", "kopf.timer('widgets')"])
def test_a_handler_that_keeps_failing_ends_the_wait(real, operator, decorator, caplog):
    path = operator(f"@{decorator}\ndef broken(**_):\n    raise KeyError('hunter2')")
    with real.run_kopf(path):
        real.load(WIDGET.manifest("web"))
        with pytest.raises(TimeoutError, match=f"broken has .* KeyError at {path}:12") as caught:
            real.wait_until_quiet(timeout=200)
    assert ("hunter2" in str(caught.value), caplog.text.count("failed with an")) == (False, 20)
    real.wait_until_quiet(0.01)


def test_a_handler_that_fails_for_good_is_raised(real, operator):
    path = operator("""
        @kopf.on.create("widgets")
        def created(**_):
            count()
            raise kopf.PermanentError("as it is")
    """)
    with pytest.raises(kopf.PermanentError, match="as it is"):
        check(real, path)


def test_an_event_handler_that_fails_at_an_objects_last_event_is_raised(real, operator):
    path = operator("""
        kopf.on.create("widgets")(lambda **_: count())

        @kopf.on.event("widgets")
        def seen(spec, **_):
            spec["missing"]
    """)
    with pytest.raises(KeyError, match="missing") as caught:
        check(real, path)
    assert "seen" in caught.value.__notes__[0]


def test_an_event_handler_may_fail_if_a_later_event_or_other_code_makes_up_for_it(real, operator):
    path = operator("""
        import threading

        def mark():
            core = client.CoreV1Api()
            item = core.read_namespaced_config_map("a", "default")
            item.data["seen"] = "yes"
            core.replace_namespaced_config_map("a", "default", item)

        @kopf.on.event("widgets")
        def seen(status, patch, **_):
            patch.status["phase"] = "Seen"
            status["phase"]  # This fails at the first event, and the patch brings another.
            try:
                mark()
            except client.ApiException:
                threading.Timer(0.01, mark).start()
                raise
    """)
    assert 409 in [write.status for write in check(real, path)]


def test_an_operator_that_writes_nothing_of_its_own_fails(real, operator):
    with pytest.raises(AssertionError, match="No write was checked"):
        check(real, operator("kopf.on.delete('widgets')(lambda **_: None)"))


def test_an_operator_may_be_a_module(real, operator, tmp_path, monkeypatch):
    operator("kopf.on.startup()(lambda **_: count())", "store/handlers.py")
    operator("from store import handlers", "store/__init__.py")
    monkeypatch.chdir(tmp_path)
    for args in (("-m", "store"), ("--module=store.handlers", "-vn", "default")):
        with real.run_kopf(*args):
            pass
    assert Thing(Rest(real.url), CONFIG_MAP, "default", "a").get()["data"] == {"count": "2"}


def test_each_run_imports_its_handlers_anew_is_watching_and_leaves_nothing(real, operator):
    def state():
        root = logging.getLogger()
        registry = kopf.get_default_registry()
        return list(root.handlers), root.level, list(sys.path), dict(os.environ), registry

    handlers = """
        @kopf.on.event("widgets")
        def slow(type, **_):
            assert type == "ADDED"
            time.sleep(1.2)
            count()
    """
    operator(handlers, "shop/handlers.py")
    path = operator("from shop import handlers")
    before = state()
    for name in ("a", "b"):
        with real.run_kopf(path):
            real.load(WIDGET.manifest(name))
            real.wait_until_quiet()
    assert Thing(Rest(real.url), CONFIG_MAP, "default", "a").get()["data"] == {"count": "2"}
    assert (state(), "shop" in sys.modules) == (before, False)


def test_a_crd_and_a_namespace_may_come_inside_the_block(real, tmp_path):
    (path := tmp_path / "operator.py").write_text(
        f"{HEAD}\nkopf.on.create('example.com', 'widgets')(lambda **_: count())"
    )
    real.load(CONFIG_MAP.manifest("a"))
    with real.run_kopf(path, "--namespace=shop"):
        shop = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "shop"}}
        real.load(crd(WIDGET), shop, WIDGET.manifest("web", namespace="shop"))
        counter = Thing(Rest(real.url), CONFIG_MAP, "default", "a")
        eventually(lambda: counter.get()["data"] == {"count": "1"})


def test_arguments_can_narrow_the_namespaces(real, operator):
    path = operator("kopf.on.event('configmaps')(lambda **_: None)")
    for args, collection in (((), "/api/v1"), (("-vn", "default"), "/api/v1/namespaces/default")):
        real.requests.clear()
        with real.run_kopf(path, *args):
            paths = {request.path for request in real.requests if "configmaps" in request.path}
        assert paths == {f"{collection}/configmaps"}


@pytest.mark.parametrize(
    ("code", "args", "cause"),
    [
        ("import no_such_module", (), "no_such_module"),
        ("", (), "registers no handler"),
        ("kopf.on.startup()(lambda **_: 1 / 0)", (), "division"),
        ("kopf.on.startup(retries=1)(lambda **_: 1 / 0)", (), "retries"),
        ("", ("--no-such-flag",), "No such option"),
    ],
)
def test_an_operator_that_does_not_start_raises(real, operator, code, args, cause):
    with (
        pytest.raises(RuntimeError, match="did not start") as caught,
        real.run_kopf(operator(code), *args),
    ):
        pytest.fail("The block ran.")
    assert cause in str(caught.value.__cause__)


def test_without_the_plugin_it_reaches_no_other_cluster(program, fake, tmp_path, monkeypatch):
    program("kube-apiserver")
    monkeypatch.setenv("KUBECONFIG", fake.kubeconfig)
    monkeypatch.setattr(client.Configuration, "_default", client.Configuration(host=fake.url))
    # Longer than the path of a socket may be.
    monkeypatch.setattr("tempfile.tempdir", str(folder := tmp_path / ("x" * 100)))
    folder.mkdir()
    login = f"kopf.on.login()(lambda **_: kopf.ConnectionInfo(server={fake.url!r}, priority=99))"
    (path := tmp_path / "operator.py").write_text(
        f"{HEAD}\n{login}\nkopf.on.startup()(lambda **_: count())"
    )

    def scenario():
        with server.run_kopf(path):
            pass

    with RealApiServer() as server:
        server.load(CONFIG_MAP.manifest("a"))
        assert len(server.check_conflicts(scenario)) == 1
    assert (fake.requests, client.Configuration.get_default_copy().host) == ([], fake.url)
