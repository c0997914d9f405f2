"""What only RealApiServer has: programs, processes, watches and rights."""

import asyncio
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import urllib3
from kubernetes import watch
from kubernetes.client import CoordinationV1Api, CoreV1Api

from kconflict.testing import RealApiServer
from tests.support.helpers import api_client, eventually
from tests.support.objects import CONFIG_MAP, LEASE, WIDGET, Thing, crd, install_crd
from tests.support.process import Process
from tests.support.rest import MERGE, Rest

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
SECRETS = "/api/v1/secrets"


@pytest.fixture(scope="module")
def server(program):
    program("kube-apiserver")
    with RealApiServer() as server:
        yield server


@pytest.fixture
def temp(tmp_path, monkeypatch):
    """The temporary folder, of this process and its children."""
    (folder := tmp_path / "temp").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


def processes_in(folder):
    """Those that work in the folder, or name it."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if str(folder) in os.readlink(process / "cwd") + (process / "cmdline").read_text():
                found.append(process)
        except (OSError, UnicodeError):
            continue
    return found


def test_a_watch_passes_through_as_it_happens(server):
    counter = Thing(Rest(server.url), CONFIG_MAP, "default", "watched").create()
    list_them = CoreV1Api(server.api_client()).list_namespaced_config_map
    events = watch.Watch().stream(list_them, "default", field_selector="metadata.name=watched")
    assert next(events)["type"] == "ADDED"
    assert server.requests[-1] == ("GET", counter.collection, 200)
    server.conflict_next(rival=lambda item: item["data"].update(count="10"))
    counter.delete()
    seen = [next(events), next(events)]
    events.close()
    assert [(e["type"], e["object"].data["count"]) for e in seen] == [
        ("MODIFIED", "10"),
        ("DELETED", "10"),
    ]


def test_a_resource_that_has_been_quiet_can_be_watched(server):
    for kind in (LEASE, CONFIG_MAP):
        Thing(Rest(server.url), kind, "default", "quiet").create()
    list_them = CoordinationV1Api(server.api_client()).list_namespaced_lease
    assert next(watch.Watch().stream(list_them, "default"))["object"].metadata.name == "quiet"


@pytest.mark.parametrize("over_tls", [False, True])
def test_an_idle_watch_ends_when_its_client_hangs_up(server, over_tls):
    def open_watches():
        metrics = Rest(server.url).get("/metrics").decode()
        pattern = r'^apiserver_longrunning_requests.*"podtemplates".*"namespace".* (\d+)$'
        return sum(map(int, re.findall(pattern, metrics, re.MULTILINE)))

    core = CoreV1Api(api_client(server.kubeconfig) if over_tls else server.api_client())
    stream = core.list_namespaced_pod_template("default", watch=True, _preload_content=False)
    eventually(lambda: open_watches() == 1)
    stream.close()
    eventually(lambda: open_watches() == 0)


def test_warnings_large_answers_and_compression_pass_through(server):
    install_crd(Rest(server.url), crd(WIDGET))
    web = Thing(Rest(server.url), WIDGET, "default", "web").create()
    pool, headers = urllib3.PoolManager(), {"Content-Type": MERGE, "Accept-Encoding": "gzip"}
    patch = {"a": 1, "b": 2, "spec": {"free": {"text": "x" * 500_000}}}
    answer = pool.request("PATCH", server.url + web.path, body=json.dumps(patch), headers=headers)
    assert len(answer.headers.getlist("Warning")) == 2
    assert answer.headers["Content-Encoding"] == "gzip"
    assert json.loads(answer.data)["spec"]["free"] == patch["spec"]["free"]


def test_another_token_has_only_its_own_rights(server):
    admin, accounts = Rest(server.url), "/api/v1/namespaces/default/serviceaccounts"
    admin.create(accounts, {"metadata": {"name": "operator"}})
    token = admin.create(f"{accounts}/operator/token", {"spec": {}})["status"]["token"]
    codes = [Rest(server.url, one).send("GET", SECRETS).code for one in ("", token, "wrong")]
    assert codes == [200, 403, 401]


@pytest.mark.parametrize(
    "headers",
    [{"Origin": "https://example.com"}, {"Sec-Fetch-Site": "cross-site"}, {"Host": "example.com"}],
)
def test_a_web_page_has_no_rights(server, headers):
    assert urllib3.PoolManager().request("GET", server.url + SECRETS, headers=headers).status == 401


@linux_only
def test_another_user_needs_the_token(server, monkeypatch):
    someone_else = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: someone_else)
    assert Rest(server.url).send("GET", SECRETS).code == 401
    assert CoreV1Api(server.api_client()).list_secret_for_all_namespaces().items == []


@linux_only
def test_it_listens_on_loopback_alone_and_leaves_nothing(program, temp, monkeypatch):
    program("kube-apiserver")
    monkeypatch.setenv("ETCD_LISTEN_METRICS_URLS", "http://127.0.0.1:0")
    with RealApiServer() as server:
        [folder] = temp.iterdir()
        assert folder.stat().st_mode & 0o777 == 0o700
        assert folder in Path(server.kubeconfig).parents
        processes = processes_in(temp)
        assert len(processes) == 3
        # kube-apiserver's, and none of etcd, which would let anyone in.
        assert [address.split(":")[0] for address in listening(processes)] == ["0100007F"]
    assert not any(process.exists() for process in processes)
    assert list(temp.iterdir()) == []


def listening(processes):
    files = {os.path.realpath(fd).rpartition("/")[2] for p in processes for fd in p.glob("fd/*")}
    tables = "".join(path.read_text() for path in Path("/proc/net").glob("tcp*"))
    rows = map(str.split, tables.splitlines())
    return [row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in files]


KILLED = """
import sys, time, kconflict
with kconflict.testing.RealApiServer() as server:
    print(server.kubeconfig, "kubernetes" in sys.modules, flush=True)
    time.sleep(300)
"""


@linux_only
def test_nothing_outlives_a_killed_test(program, temp):
    program("kube-apiserver")
    command = [sys.executable, "-c", KILLED]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, process_group=0) as test:
        kubeconfig, imported_the_client = test.stdout.readline().split()
        was_running = os.path.exists(kubeconfig) and len(processes_in(temp)) == 3
        os.killpg(test.pid, signal.SIGKILL)
    # The client reads KUBECONFIG on import, which a test may want to set first.
    assert (was_running, imported_the_client) == (True, "False")
    eventually(lambda: not processes_in(temp) and not list(temp.iterdir()))


@linux_only
@pytest.mark.parametrize(
    ("api_server", "message"),
    [
        ("#!/bin/sh\nsleep 300 &\necho unknown flag\nexit 3", "(?s)code 3.*unknown flag"),
        ("not a program", "built for this system"),
        (None, "no executable kube-apiserver.*KUBEBUILDER_ASSETS"),
    ],
)
def test_a_failed_start_says_why_and_leaves_nothing(
    api_server, message, program, temp, tmp_path, monkeypatch
):
    (tmp_path / "etcd").symlink_to(program("etcd"))
    if api_server:
        (tmp_path / "kube-apiserver").write_text(api_server)
        (tmp_path / "kube-apiserver").chmod(0o755)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KUBEBUILDER_ASSETS", ".")
    with pytest.raises(RuntimeError, match=message), RealApiServer():
        pass
    assert list(temp.iterdir()) == []
    eventually(lambda: not processes_in(temp))


@pytest.fixture
def nothing_installed(tmp_path, monkeypatch):
    monkeypatch.delenv("KUBEBUILDER_ASSETS", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "kconflict" / "control-plane-1.34"


def test_without_assets_or_the_extra_the_error_names_both(nothing_installed, monkeypatch):
    monkeypatch.setitem(sys.modules, "rattler", None)
    with pytest.raises(RuntimeError, match=r"kconflict\[testing\].*ASSETS"), RealApiServer():
        pass


def test_a_failed_install_says_what_to_do_also_in_an_async_test(nothing_installed, monkeypatch):
    async def offline(channels, specs, **kwargs):
        assert specs == ["kubernetes-server=1.34", "etcd=3.4"]
        raise OSError("offline")

    async def start():
        with RealApiServer():
            pass

    monkeypatch.setattr("rattler.solve", offline)
    with pytest.raises(RuntimeError, match=r"\(offline\).*untested on Apple.*KUBEBUILDER_ASSETS"):
        asyncio.run(start())
    assert not (nothing_installed / ".complete").exists()


INSTALL = """
import sys
from tests.support.private import programs

async def download(prefix):
    print("downloading")
    sys.stdin.read()
    (prefix / "bin").mkdir(parents=True)
    (prefix / "bin" / "etcd").touch(0o755)

programs._download = download
print(programs.find("etcd"))
"""


@linux_only
def test_first_uses_side_by_side_install_once_over_an_interrupted_install(nothing_installed):
    (nothing_installed / "bin").mkdir(parents=True)
    command = [sys.executable, "-uc", INSTALL]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as first:
        assert first.stdout.readline() == b"downloading\n"
        with Process(*command) as second:
            waiting = f"-> FLOCK ADVISORY WRITE {second.popen.pid} "
            eventually(lambda: waiting in " ".join(Path("/proc/locks").read_text().split()))
            first.communicate()
            assert (first.returncode, second.popen.wait()) == (0, 0)
    assert second.lines == [str(nothing_installed / "bin" / "etcd")]
