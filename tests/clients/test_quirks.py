"""What the clients do behind our back, and what we do about it."""

import asyncio
import gc
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import aiohttp
import kr8s
import lightkube
import pykube
import pytest
import urllib3
from kubernetes import client as k8s
from kubernetes.stream import stream
from kubernetes_asyncio import client as k8s_asyncio

from kconflict import AsyncObjectRef, ObjectRef, OutcomeUnknown
from tests.support import clients
from tests.support.clients import put, scale_up
from tests.support.helpers import api_client, write_kubeconfig
from tests.support.objects import SECRET, WIDGET, increment
from tests.support.private import requester
from tests.support.rbac import let_nobody_edit
from tests.support.relay import Canned, busy

PASSWORD = "aHVudGVyMi1odW50ZXIy"


def test_write_is_sent_once_after_a_pod_exec(counter, relay):
    api = api_client(relay.kubeconfig)
    core = k8s.CoreV1Api(api)
    with suppress(Exception):  # There is no such Pod, but the client has been changed by now.
        stream(core.connect_get_namespaced_pod_exec, "none", counter.namespace, command="ls")
    assert {"call_api", "request"} & vars(api).keys()
    relay.once("DELETE", "drop")
    with pytest.raises(OutcomeUnknown):
        ObjectRef(core.read_namespaced_config_map, counter.name, counter.namespace).delete()
    assert len(relay.writes) == 1


def test_pykube_that_is_set_to_resend_sends_a_write_once(counter, relay):
    config = pykube.KubeConfig.from_file(relay.kubeconfig)
    adapter = pykube.http.KubernetesHTTPAdapter(config, max_retries=urllib3.Retry(3))
    ref = ObjectRef.of(counter.get(), pykube.HTTPClient(config, http_adapter=adapter))
    relay.once("DELETE", "drop")
    with pytest.raises(OutcomeUnknown):
        ref.delete()
    assert len(relay.writes) == 1


@pytest.mark.parametrize("header", ["Content-Type", "content-type"])
@pytest.mark.parametrize(
    "client", [name for name in clients.NAMES if "typed" in name], indirect=True
)
def test_default_content_type_does_not_override_ours(client, web, header):
    client.api.set_default_header(header, "application/merge-patch+json")
    ref = client.ref(web)
    assert ref.update(scale_up).outcome == "updated"
    assert ref.apply({"metadata": {"labels": {"a": "1"}}}, field_manager="a").outcome == "updated"
    assert ref.delete().outcome == "deleted"
    assert client.api.default_headers[header] == "application/merge-patch+json"


def test_the_clients_own_wait_after_a_429_does_not_outlast_the_timeout(counter, relay):
    core = k8s.CoreV1Api(api_client(relay.kubeconfig, client_go_retries=True))
    relay.begin_outage(busy(600))
    with pytest.raises(k8s.ApiException, match="429"):
        ObjectRef(core.read_namespaced_config_map, counter.name, counter.namespace).get()
    assert len(relay.requests) == 1


def test_403_does_not_close_the_session_of_kr8s(thing, rest, plane):
    widgets = [thing(WIDGET, f"w{n}").create() for n in range(16)]
    let_nobody_edit(widgets[0], rest, plane)

    async def main():
        api = await kr8s.asyncio.api(kubeconfig=plane.kubeconfig_nobody)
        await api.version()
        session = api._session

        def edit(obj):
            return obj.update(spec={"replicas": 2}, status={"a": 1})

        await asyncio.gather(*(AsyncObjectRef.of(one.get(), api).update(edit) for one in widgets))
        assert api._session is session

    asyncio.run(main())
    assert [widget.replicas for widget in widgets] == [2] * 16


def test_kr8s_logs_in_again_after_a_401(counter, relay, tmp_path):
    kubeconfig = write_kubeconfig(tmp_path / "kubeconfig", relay.url, relay.plane.token)
    ref = ObjectRef.of(counter.get(), kr8s.api(kubeconfig=kubeconfig))
    for _ in range(2):
        relay.once("PATCH", Canned(401))
    assert ref.add_finalizer("example.com/a").outcome == "updated"


def test_read_that_hangs_is_tried_again(client, web, relay, monkeypatch):
    ref = client.ref(web)
    ref.get()
    monkeypatch.setattr(requester, "_LONGEST_FIRST_READ", 0.2)
    relay.once("GET", "freeze")
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: ref.update(scale_up), range(3)))
    assert ([result.attempts for result in results], web.replicas) == ([1] * 3, 4)


def record_timeouts(ref, monkeypatch):
    """Return a list that gets the timeout of each request that `ref` sends."""
    timeouts, send = [], ref._client.adapter.send

    def recording(request):
        timeouts.append(request.timeout)
        return send(request)

    monkeypatch.setattr(ref._client.adapter, "send", recording)
    return timeouts


def test_write_that_starts_late_gets_the_whole_timeout(counter, relayed, clock, monkeypatch):
    def slow(obj):
        clock.sleep(3.9)
        increment(obj)

    ref = relayed(counter)
    timeouts = record_timeouts(ref, monkeypatch)
    ref.update(slow, timeout=4)
    assert timeouts[-1] == 4


def with_timeout(package, kubeconfig, timeout):
    """A client, with the default timeout for None."""
    options = {} if timeout is None else {"timeout": timeout}
    if package == "lightkube":
        return lightkube.Client(lightkube.KubeConfig.from_file(kubeconfig), **options)
    if package == "pykube":
        return pykube.HTTPClient(pykube.KubeConfig.from_file(kubeconfig), **options)
    api = kr8s.api(kubeconfig=kubeconfig)
    if timeout is not None:
        api.timeout = timeout
    return api


@pytest.mark.parametrize("package", ["lightkube", "pykube", "kr8s"])
@pytest.mark.parametrize(("own", "expected"), [(None, 60), (7, 7), (20, 20), (90, 60)])
def test_only_a_timeout_that_the_user_set_cuts_a_write_short(
    counter, relay, monkeypatch, package, own, expected
):
    ref = ObjectRef.of(counter.get(), with_timeout(package, relay.kubeconfig, own))
    timeouts = record_timeouts(ref, monkeypatch)
    assert ref.add_finalizer("example.com/a", timeout=60).outcome == "updated"
    assert timeouts[-1] == expected


@pytest.mark.parametrize("own", [7, (3, 4), (None, 7), aiohttp.ClientTimeout(total=7)])
def test_each_form_of_a_read_calls_timeout(fake, own):
    async def main():
        async with k8s_asyncio.ApiClient(k8s_asyncio.Configuration(host=fake.url)) as api:
            read = k8s_asyncio.CoreV1Api(api).read_namespaced_secret
            return AsyncObjectRef(read, "a", "default", _request_timeout=own)

    assert asyncio.run(main())._client.adapter.own_timeout == 7


def locals_in(error):
    shown = traceback.TracebackException.from_exception(error, capture_locals=True)
    del shown.stack[0]  # The test's own frame.
    return "".join(shown.format())


@pytest.mark.parametrize("fault", ["drop", "503", Canned(403), Canned(409), "mutate"])
def test_traceback_has_no_secret_in_its_locals(client, thing, relay, fault):
    if client.is_custom:
        pytest.skip("This client does not reach Secrets.")
    secret = thing(SECRET).create({"data": {"password": PASSWORD}})
    ref, manifest = client.ref(secret).inner, {"data": {"other": PASSWORD}}
    relay.choose_fault = lambda method, path: fault if method == "PATCH" else None

    def mutate(obj):
        put(obj, "data.copy", clients.dig(obj, "data.password"))
        assert fault != "mutate"

    writes = [lambda: ref.update(mutate, seen=secret.get(), attempts=2)]
    if fault != "mutate":
        writes.append(lambda: ref.apply(manifest, field_manager="a", attempts=1))
    for write in writes:
        secret.merge({"data": {"copy": None, "other": None}})
        with pytest.raises(Exception) as raised:  # noqa: PT011
            clients.wait(write())
        shown = locals_in(raised.value)
        assert "kconflict" in shown
        assert shown.count(PASSWORD) == shown.count(f"manifest = {manifest}")  # The lambda's.


def test_clearing_locals_spares_the_callers_frames_and_other_tasks(fake):
    async def main():
        failed, release = asyncio.get_running_loop().create_future(), asyncio.Event()

        async def other_task():
            try:
                raise LookupError
            except LookupError as error:
                failed.set_exception(error)
            await release.wait()
            return "alive"

        task = asyncio.create_task(other_task())
        async with k8s_asyncio.ApiClient(k8s_asyncio.Configuration(host=fake.url)) as api:
            ref = AsyncObjectRef(k8s_asyncio.CoreV1Api(api).read_namespaced_secret, "a", "default")
            with pytest.raises(LookupError):
                await ref.create_or_update(lambda obj: failed, initial={})
        release.set()
        return await task

    assert asyncio.run(main()) == "alive"


def test_apply_of_a_wrong_type_does_not_quote_the_value(thing, dict_ref):
    with pytest.raises(k8s.ApiException, match=r"\.pin: expected string") as raised:
        dict_ref(thing(SECRET)).apply({"stringData": {"pin": 987654321}}, field_manager="a")
    assert "987654321" not in str(raised.value)


def test_hook_on_the_clients_credentials_holds_for_writes(counter, relay):
    api = api_client(relay.kubeconfig)
    api.update_params_for_auth = lambda headers, *_, **__: headers.update({"X-Hook": "ran"})
    ObjectRef.of(counter.get(), api).add_finalizer("example.com/a")
    assert [headers["X-Hook"] for headers, _ in relay.sent] == ["ran"]


@pytest.mark.parametrize(("timeout", "tries"), [(30, [5, 10, 15]), (2, [0.5, 1.5]), (0.5, [1])])
def test_last_try_of_a_read_gets_most_of_the_time(
    counter, relayed, clock, monkeypatch, timeout, tries
):
    def hang(request):
        clock.sleep(request.timeout)
        raise TimeoutError

    ref = relayed(counter)
    monkeypatch.setattr(ref._client.adapter, "send", hang)
    with pytest.raises(TimeoutError):
        ref.get(timeout=timeout)
    assert clock.sleeps == tries


def test_class_that_kr8s_has_made_is_not_kept_alive(thing, plane):
    widget, api = thing(WIDGET).create(), kr8s.api(kubeconfig=plane.kubeconfig)

    def reconcile():
        cls = kr8s.objects.new_class("Widget", "example.com/v1", asyncio=False)
        ref = ObjectRef(cls.get, widget.name, namespace=widget.namespace, api=api)
        result = ObjectRef.of(ref.update(scale_up).object).update(scale_up)
        ref.update(scale_up, seen=result)
        return weakref.ref(cls)

    classes = [reconcile() for _ in range(3)]
    gc.collect()
    assert ([cls() for cls in classes], widget.replicas) == ([None] * 3, 10)
