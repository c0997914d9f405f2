import gc
import json
import subprocess
import sys

import aiohttp
import httpx
import kopf
import kr8s
import pykube
import pytest
import requests
import tenacity
from hypothesis import given
from hypothesis import strategies as st
from kopf._cogs.clients import errors as kopf_errors
from kubernetes.client import ApiException
from lightkube.resources.core_v1 import ConfigMap

from kconflict import ConflictKind, KConflictError, RetriesExhausted, classify, is_conflict
from tests.support import clients
from tests.support.errors import STALE, STATUSES, api_error, caused, conflict, during, rows
from tests.support.objects import CONFIG_MAP
from tests.support.private import explain


def kind_of(error):
    found = classify(error)
    return found and found.kind


@pytest.mark.parametrize("row", STATUSES.values(), ids=STATUSES)
def test_captured_status_in_every_form(row):
    error = api_error(row["id"])
    as_bytes = ApiException(status=row["http_status"])
    as_bytes.body = json.dumps(row["body"]).encode()
    for form in (row["body"], json.dumps(row["body"]), error, str(error), as_bytes, str(as_bytes)):
        assert kind_of(form) == row["kind"]
    assert (
        kind_of(pykube.exceptions.HTTPError(row["http_status"], row["body"]["message"]))
        == row["kind"]
    )
    assert is_conflict(row["body"]["message"]) == (row["kind"] == "stale")


@pytest.mark.parametrize("row", rows("exception_texts"), ids=lambda row: row["client"])
def test_captured_exception_text(row):
    assert kind_of(row["text"]) == row["kind"]


@pytest.mark.parametrize("row", rows("messages"), ids=lambda row: row["why"])
def test_composed_text(row):
    assert is_conflict(row["text"]) == row["harmless"]


def test_names_the_object_alike_from_status_and_text():
    status = STATUSES["stale_put_grouped"]["body"]
    found = classify(status)
    assert (found.resource, found.name) == ("deployments.apps", "demo")
    assert found.message == status["message"]
    assert classify(status["message"]) == found


@pytest.mark.parametrize(
    ("reason", "body", "kind"),
    [
        ("Conflict", None, "stale"),
        (None, "", "stale"),
        ("Conflict", "<html>409</html>", "stale"),
        ("Conflict", '{"message": "the object has been modified"}', "stale"),
        ("Conflict", '{"kind": "Status", "reason": "Conflict"}', "stale"),
        ("AlreadyExists", None, "already_exists"),
        ("Conflict", '{"reason": "AlreadyExists"}', "already_exists"),
        ("Conflict", 'configmaps "a" already exists', "already_exists"),
        ("Conflict", json.dumps({"message": f'webhook "w" denied the request: {STALE}'}), "other"),
    ],
)
def test_409_written_by_a_users_test(reason, body, kind):
    error = ApiException(status=409, reason=reason)
    error.body = body
    assert kind_of(error) == kind


def test_409_of_another_library_is_none():
    response = requests.Response()
    response.status_code = 409
    lookalike = type("ApiException", (Exception,), {"status": 409, "body": conflict().body})
    for error in (
        requests.HTTPError(STALE, response=response),
        aiohttp.ClientResponseError(None, (), status=409),
        httpx.HTTPStatusError("409", request=None, response=httpx.Response(409)),
        lookalike(),
        {"code": 409, "message": "bucket is taken"},
        '(409)\nReason: Conflict\nHTTP response body: {"error": "duplicate"}\n',
    ):
        assert classify(error) is None


@pytest.mark.parametrize("prefix", ["", "failed: ", "body=", "Server said ", "a: b: "])
def test_status_quoted_as_bytes(prefix):
    for status, kind in (("stale_put_core", "stale"), ("already_exists", "already_exists")):
        assert classify(f"{prefix}{api_error(status).body.encode()}").kind == kind
    assert classify(f"{prefix}{api_error('forbidden').body.encode()}") is None


def test_token_request_with_another_uid_is_replaced(rest, namespace):
    accounts = f"/api/v1/namespaces/{namespace}/serviceaccounts"
    rest.create(accounts, {"metadata": {"name": "a"}})
    code, status = rest.send("POST", f"{accounts}/a/token", {"metadata": {"uid": "0"}, "spec": {}})
    assert code == 409
    assert classify(status).kind is classify(status["message"]).kind is ConflictKind.REPLACED


def test_objects_name_does_not_decide_the_kind():
    assert is_conflict(conflict("test-alreadyexists"))


def test_follows_a_cause_but_not_a_mere_context():
    assert is_conflict(caused(RuntimeError(), caused(ValueError(), conflict())))
    assert not is_conflict(during(RuntimeError(), conflict()))
    assert not is_conflict(caused(api_error("forbidden"), conflict()))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda error: RuntimeError(f"The call failed: {error}"),
        lambda error: RuntimeError(json.loads(error.body)["message"]),
        lambda error: RuntimeError(f"Server said {error.body.encode()}"),
        lambda error: RuntimeError(error.status, json.loads(error.body)),
        lambda error: RuntimeError("failed", error),
    ],
    ids=["text", "message", "body", "Status", "argument"],
)
def test_error_that_quotes_its_context_is_as_if_raised_from_it(wrap):
    for status in ("stale_put_core", "already_exists", "forbidden"):
        wrapper = during(wrap(error := api_error(status)), error)
        assert classify(wrapper) == classify(error)
        assert classify(during(Exception(f"Sync failed: {wrapper}"), wrapper)) == classify(error)
        assert classify(during(kopf.PermanentError(str(wrapper)), wrapper)) is None
        assert classify(during(KeyError("Conflict"), wrapper)) is None


@pytest.mark.parametrize(
    "final",
    [KConflictError(), RetriesExhausted(""), tenacity.RetryError(None), kopf.PermanentError()],
)
def test_does_not_follow_through_a_final_error(final):
    assert classify(caused(RuntimeError(), caused(final, conflict()))) is None


def test_never_raises():
    class Broken(ApiException):
        def __getattribute__(self, name):
            raise RuntimeError(name)

    looped = RuntimeError()
    looped.__cause__ = looped
    deep = '{"kind":"Status","a":' + "[" * 50_000
    gc.collect()  # Or other tests' garbage could be finalized where the parser has no stack left.
    for value in (
        Broken(),
        looped,
        deep,
        None,
        409,
        object(),
        [STALE],
        {"kind": "Status", "code": []},
    ):
        assert classify(value) is None


FRAGMENTS = [STALE, "(409)\nReason: ", '{"kind":"Status"', "[", "]", ", ", ": ", "('", "b'", "\n"]


@given(st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=3)).map("".join))
def test_text_that_ends_in_a_real_failure_is_never_a_conflict(text):
    assert not is_conflict(f"{text}\ndisk full")


def test_import_loads_no_client():
    check = "import sys, kconflict, kconflict.testing; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", check], text=True).split()
    assert {"kubernetes", "kopf", "lightkube", "kr8s"}.isdisjoint(loaded)


def typed_writes(client, item):
    core = client._module("client").CoreV1Api(client.api)
    name, namespace = item["name"], item["namespace"]
    return (
        lambda: client.call(core.replace_namespaced_config_map, name, namespace, item["body"]),
        lambda: client.call(core.create_namespaced_config_map, namespace, item["new"]),
    )


def dynamic_writes(client, item):
    resource = client._dynamic.resources.get(api_version="v1", kind="ConfigMap")
    return (
        lambda: resource.replace(item["body"]),
        lambda: resource.create(item["new"], namespace=item["namespace"]),
    )


def lightkube_writes(client, item):
    return (
        lambda: client.api.replace(ConfigMap.from_dict(item["body"])),
        lambda: client.api.create(ConfigMap.from_dict(item["new"])),
    )


def kr8s_writes(client, item):
    return (
        lambda: kr8s.objects.ConfigMap(item["body"], api=client.api).patch(item["body"]),
        lambda: kr8s.objects.ConfigMap(item["new"], api=client.api).create(),
    )


def pykube_writes(client, item):
    api = pykube.HTTPClient(pykube.KubeConfig.from_file(item["kubeconfig"]))
    return (
        lambda: pykube.ConfigMap(api, item["body"]).update(),
        lambda: pykube.ConfigMap(api, item["new"]).create(),
    )


def kopf_writes(client, item):
    async def send(method, url, body):
        async with aiohttp.request(method, url, json=body) as response:
            await kopf_errors.check_response(response)

    return (
        lambda: clients.wait(send("PUT", f"{item['url']}/{item['name']}", item["body"])),
        lambda: clients.wait(send("POST", item["url"], item["new"])),
    )


WRITERS = {
    "kubernetes": ("kubernetes:typed", typed_writes),
    "dynamic": ("kubernetes:dynamic", dynamic_writes),
    "kubernetes_asyncio": ("kubernetes_asyncio:typed", typed_writes),
    "lightkube": ("lightkube:sync", lightkube_writes),
    "kr8s": ("kr8s:sync", kr8s_writes),
    "pykube": ("kubernetes:typed", pykube_writes),
    "kopf": ("kubernetes:typed", kopf_writes),
}
if "kubernetes.aio:typed" in clients.NAMES:
    WRITERS["aio"] = ("kubernetes.aio:typed", typed_writes)


@pytest.mark.parametrize("writer", WRITERS)
def test_real_errors_of_each_client(writer, thing, relay, tmp_path):
    """Each is recognised as it is raised and as text, whatever the client chains to it."""
    config_map = thing(CONFIG_MAP).create()
    item = {
        "name": config_map.name,
        "namespace": config_map.namespace,
        "body": config_map.get(),
        "new": CONFIG_MAP.manifest(config_map.name, namespace=config_map.namespace),
        "kubeconfig": relay.kubeconfig,
        "url": relay.url + config_map.collection,
    }
    config_map.touch()
    name, writes = WRITERS[writer]
    client = clients.Client(name, relay.kubeconfig, tmp_path)
    kinds = (ConflictKind.STALE, ConflictKind.ALREADY_EXISTS)
    for write, kind in zip(writes(client, item), kinds, strict=True):
        with pytest.raises(Exception, match=config_map.name) as raised:
            write()
        for form in (raised.value, str(raised.value)):
            found = classify(form)
            assert (found.kind, found.resource, found.name) == (kind, "configmaps", config_map.name)
        assert bool(explain(raised.value)) == (kind is ConflictKind.STALE)
    client.close()
