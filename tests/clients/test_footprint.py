"""What kconflict changes in a process, and that it puts it back. Each test has its own process."""

from tests.follow_up.test_process import run

HEAD = """
import asyncio, functools, gc, importlib, importlib.util, logging, sys, types
import kconflict

PACKAGES = "aiohttp httpx httpx2 requests urllib3".split()
PACKAGES += "kopf kr8s kubernetes kubernetes_asyncio lightkube pykube".split()

def import_clients():
    for name in [*PACKAGES, "kubernetes.client.rest", "kubernetes.aio", "kconflict.kopf"]:
        if importlib.util.find_spec(name):
            importlib.import_module(name)

def snapshot():
    found = {"meta_path": tuple(sys.meta_path), "factory": logging.getLogRecordFactory()}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in PACKAGES and ".models" not in name:
            classes = [v for v in vars(module).values() if type(v) is type and v.__module__ == name]
            for holder in (module, *classes):
                prefix = name if holder is module else f"{name}.{holder.__name__}"
                found |= {f"{prefix}.{k}": v for k, v in vars(holder).items() if callable(v)}
    return found

def changed():
    now = snapshot()
    return sorted({key.partition(".")[0] for key in before if now[key] != before[key]})
"""


def test_only_the_clients_are_wrapped_and_only_while_needed():
    program = """
        import_clients()
        before = snapshot()
        FOLLOWING = ["kopf", "kr8s", "kubernetes", "kubernetes_asyncio", "lightkube", "pykube"]
        ours = lambda: [name for name in changed() if name not in ("factory", "meta_path")]

        for install in (kconflict.install, kconflict.kopf.install):
            undo = install()
            assert ours() == FOLLOWING, changed()
            undo()
            assert changed() == []

        undo = kconflict.install()
        with kconflict.ReconcileGuard() as guard:
            undo()
            assert ours() == FOLLOWING
        assert changed() == []
        with guard:
            kconflict.install(retry_within=None)()
            assert ours() == FOLLOWING

        for make in (kconflict.ConflictFilter, kconflict.DowngradeConflicts):
            kept = make()
            kconflict.install()()
            assert ours() == FOLLOWING
            del kept
            assert changed() == []

        kconflict.install()
        undo = kconflict.install(retry_within=None)
        async_clients = ours()
        assert async_clients in (["kubernetes", "kubernetes_asyncio"], ["kubernetes_asyncio"])
        undo()
        assert kconflict.retry_on_conflict(ours)() == async_clients
        assert changed() == []
        print("done")
    """
    assert run(program, HEAD) == ["done"]


def test_another_librarys_wrapper_stays_above_or_below_ours():
    program = """
        import wrapt
        from kubernetes.client.rest import RESTClientObject as Rest

        def by_wrapt():
            wrapt.wrap_function_wrapper(Rest, "request", lambda f, _, a, k: ["theirs", *f(*a, **k)])

        def by_hand():
            inner = Rest.request
            Rest.request = functools.wraps(inner)(lambda *args: ["theirs", *inner(*args)])

        for instrument in (by_wrapt, by_hand):
            for is_above in (True, False):
                Rest.request = lambda self, method, url: ["real"]
                if not is_above:
                    instrument()
                    theirs = vars(Rest)["request"]
                undo = kconflict.install()
                if is_above:
                    instrument()
                    theirs = vars(Rest)["request"]
                undo()
                assert vars(Rest)["request"] is theirs
                assert object.__new__(Rest).request("GET", "/") == ["theirs", "real"]
        print("done")
    """
    assert run(program, HEAD) == ["done"]


def test_each_client_is_wrapped_by_the_end_of_its_import():
    program = """
        from tests.support.private import wrappers
        before = snapshot()
        undo = kconflict.install()
        for seam in wrappers.Need.FOLLOW_UP.value:
            package = seam.module.partition(".client")[0] if "rest" in seam.module else None
            package = package or seam.module.partition(".")[0]
            if importlib.util.find_spec(package):
                module = importlib.import_module(seam.module)
                holder = getattr(module, seam.class_name) if seam.class_name else module
                if "rest" in seam.module:
                    importlib.import_module(f"{package}.client").CustomObjectsApi
                assert getattr(holder, seam.method) in wrappers._wrappers, seam
        undo()
        assert not any("kconflict" in str(finder) for finder in sys.meta_path)
        print("done")
    """
    assert run(program, HEAD) == ["done"]
