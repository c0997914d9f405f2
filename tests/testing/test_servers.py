"""The interface that FakeApiServer and RealApiServer share, on each of them."""

import asyncio
import json
import os
import pickle
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import kr8s
import pykube
import pytest
import urllib3
from kubernetes.client import ApiException, CoreV1Api

import kconflict
from kconflict import ObjectRef, OutcomeUnknown, testing
from tests.support import clients
from tests.support.objects import CONFIG_MAP, DEPLOYMENT, NODE, WIDGET, Thing, crd, install_crd
from tests.support.objects import increment as add_one
from tests.support.process import python
from tests.support.rest import MERGE, Rest


@pytest.fixture(scope="module", params=["FakeApiServer", "RealApiServer"])
def server_class(request, program):
    if request.param == "RealApiServer":
        program("kube-apiserver")
    return getattr(testing, request.param)


@pytest.fixture(scope="module")
def server(server_class):
    with server_class() as server:
        install_crd(Rest(server.url), crd(WIDGET))
        yield server


@pytest.fixture
def make(server):
    def make(kind):
        made = Thing(Rest(server.url), kind, "default", f"a{uuid.uuid4().hex}").create()
        server.requests.clear()
        return made

    return make


@pytest.fixture
def counter(make):
    return make(CONFIG_MAP)


@pytest.fixture
def ref(server, counter):
    read = CoreV1Api(server.api_client()).read_namespaced_config_map
    return ObjectRef(read, counter.name, "default")


def writes(server):
    return [(r.method, r.status) for r in server.requests if r.method != "GET"]


def add_ten(item):
    item["data"]["count"] = str(int(item["data"]["count"]) + 10)


def test_a_rivals_edits_are_kept_and_are_no_requests(server, ref, counter):
    server.conflict_next(2, rival=add_ten)
    assert ref.update(add_one).object.data == {"count": "21"}
    assert server.requests == [("GET", counter.path, 200), ("PATCH", counter.path, 409)] * 2 + [
        ("GET", counter.path, 200),
        ("PATCH", counter.path, 200),
    ]


def test_a_rival_shows_up_a_lost_update(server, counter):
    server.conflict_next(rival=lambda item: item["data"].update(theirs="1"))
    counter.rest.send("PUT", counter.path, CONFIG_MAP.manifest(counter.name))
    assert counter.get()["data"] == {"count": "0"}
    server.conflict_next(rival=lambda item: item["data"].update(theirs="1"))
    assert counter.merge({"data": {"ours": "1"}})["data"].keys() == {"count", "theirs", "ours"}


@pytest.mark.parametrize("kind", [CONFIG_MAP, DEPLOYMENT, WIDGET, NODE], ids=lambda k: k.kind)
@pytest.mark.parametrize(
    "rival", [None, lambda item: None, lambda item: item["metadata"].pop("uid")]
)
def test_a_rival_who_changes_nothing_moves_only_the_version(server, make, kind, rival):
    item = make(kind)
    server.conflict_next(2, rival)
    seen = [item.get()]
    for _ in range(2):
        assert item.rest.send("PUT", item.path, seen[-1]).code == 409
        seen.append(item.get())
    for one in seen:
        del one["metadata"]["resourceVersion"]
        one["metadata"].pop("managedFields", None)
    assert seen[0] == seen[1] == seen[2]


@pytest.mark.parametrize("subresource", ["", "/status", "/scale"])
def test_a_rival_gets_the_whole_object_and_may_edit_its_status(server, make, subresource):
    web = make(WIDGET)
    guard = {"metadata": {"resourceVersion": web.metadata["resourceVersion"]}}
    server.conflict_next(rival=lambda w: w | {"spec": {"replicas": 7}, "status": {"replicas": 5}})
    assert web.rest.send("PATCH", web.path + subresource, guard, MERGE).code == 409
    assert (web.replicas, web.get()["status"]) == (7, {"replicas": 5})


def test_a_rival_waits_for_a_write_to_an_object_that_exists(server, make):
    server.conflict_next(rival=add_ten)
    counter = make(CONFIG_MAP)
    assert counter.rest.send("PATCH", f"{counter.path}-missing", {}, MERGE).code == 404
    assert counter.merge({})["data"] == {"count": "10"}


def test_a_later_order_of_conflicts_replaces_an_earlier_one(server, ref):
    server.conflict_next(5, rival=add_ten)
    server.conflict_next(0)
    assert ref.update(add_one).attempts == 1


def test_a_rival_may_use_a_client(server, ref, counter):
    server.conflict_next(rival=lambda _: counter.recreate())
    with pytest.raises(kconflict.ObjectReplaced):
        ref.update(add_one)


def test_rivals_and_threads_lose_no_write(server, counter):
    def write(_):
        while True:
            add_ten(item := counter.get())
            if counter.rest.send("PUT", counter.path, item).code == 200:
                return

    server.conflict_next(10, rival=add_ten)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(12)))
    assert counter.get()["data"] == {"count": "220"}


def test_each_fault_goes_to_its_own_write_and_none_to_the_rival(server, ref, counter):
    server.lose_next_response()
    server.conflict_next(rival=add_ten)
    server.fail_next(403)
    with pytest.raises(ApiException, match="forbidden"):
        ref.update(add_one)
    assert counter.get()["data"] == {"count": "0"}
    with pytest.raises(OutcomeUnknown):
        ref.update(add_one)
    assert counter.get()["data"] == {"count": "11"}
    assert writes(server) == [("PATCH", 403), ("PATCH", 409), ("PATCH", 200)]


def test_faults_can_wait_for_one_resource(server, make):
    counter, web = make(CONFIG_MAP), make(DEPLOYMENT)
    server.fail_next(403, resource="deployments")
    server.conflict_next(rival=lambda d: d["spec"].update(replicas=4), resource="deployments.apps")
    server.lose_next_response(resource="deployments")
    counter.touch()
    assert web.rest.send("PATCH", web.path, {}, MERGE).code == 403
    with pytest.raises(urllib3.exceptions.ProtocolError):
        web.touch()
    assert web.replicas == 4


def test_faults_can_be_aimed_at_a_subresource_a_name_and_a_later_write(server, make):
    web, other = make(WIDGET), make(WIDGET)
    aim = {"resource": "widgets.example.com/status", "name": web.name}
    server.fail_next(403, **aim, skip=1)
    server.conflict_next(**aim, skip=1)
    server.lose_next_response(**aim, skip=1)

    def write(item, subresource):
        guard = {"metadata": {"resourceVersion": item.metadata["resourceVersion"]}}
        return item.rest.send("PATCH", item.path + subresource, guard, MERGE).code

    assert [write(web, ""), write(web, "/scale"), write(other, "/status")] == [200] * 3
    assert [write(web, "/status") for _ in range(3)] == [200, 403, 409]
    with pytest.raises(urllib3.exceptions.ProtocolError):
        write(web, "/status")
    assert write(web, "/status") == 200


def test_each_order_counts_the_writes_that_it_skips_and_a_name_can_be_a_new_one(server, counter):
    server.fail_next(403, name="new", skip=1)
    server.fail_next(500, name="new", skip=2)
    counter.touch()
    create = ("POST", counter.collection, CONFIG_MAP.manifest("new"))
    assert [counter.rest.send(*create).code for _ in range(4)] == [201, 403, 500, 409]


def test_a_dry_run_is_no_write(server, counter):
    server.fail_next(403)
    assert counter.rest.send("DELETE", f"{counter.path}?dryRun=All").code != 403
    assert counter.rest.send("DELETE", counter.path, {"dryRun": ["All"]}).code != 403
    assert counter.rest.send("DELETE", counter.path).code == 403


def test_any_failure_is_a_status_and_changes_nothing(server, counter):
    before = counter.get()
    for code in range(400, 600):
        server.fail_next(code)
    for code in range(400, 600):
        answered, status = counter.rest.send("DELETE", counter.path)
        assert (answered, status["code"], status["status"]) == (code, code, "Failure")
        assert (status["kind"], bool(status["message"])) == ("Status", True)
    assert counter.get() == before


def test_429_says_when_to_come_back(server, counter):
    server.fail_next(429)
    with pytest.raises(ApiException) as caught:
        CoreV1Api(server.api_client()).patch_namespaced_config_map(counter.name, "default", {})
    assert caught.value.headers["Retry-After"] == "1"


@pytest.mark.parametrize("kind", [CONFIG_MAP, DEPLOYMENT, NODE], ids=lambda kind: kind.kind)
def test_ordered_failures_are_worded_as_real_ones(kind, fake, plane, rest, thing):
    item, ordered = thing(kind).create(), Rest(fake.url)
    old, nobody = item.get(), Rest(plane.url, plane.token_nobody, plane.ca)
    item.touch()
    for sender, *request in (
        (Rest(plane.url, "wrong", plane.ca), "DELETE", item.path),
        (nobody, "POST", item.collection, kind.manifest("new")),
        (nobody, "PATCH", f"{item.path}/status", {}, MERGE),
        (rest, "DELETE", f"{item.path}-missing"),
        (rest, "POST", item.collection, kind.manifest(item.name)),
        (rest, "PUT", item.path, old),
    ):
        real = sender.send(*request)
        fake.fail_next(real.code)
        assert ordered.send(*request) == real


def test_a_rivals_exception_fails_the_write_and_then_the_block(server_class):
    def run():
        with server_class() as server:
            counter = Thing(Rest(server.url), CONFIG_MAP, "default", "a").create()
            server.conflict_next(rival=lambda item: item["hunter2"])
            answers.append(counter.rest.send("DELETE", counter.path))
            answers.append(counter.exists())

    answers = []
    with pytest.raises(KeyError, match="hunter2"):
        run()
    (code, status), exists = answers
    assert (code, exists) == (400, True)
    assert "rival raised KeyError" in status["message"]
    assert "hunter2" not in status["message"]


@pytest.mark.parametrize(
    ("rival", "error", "message"),
    [
        (lambda item: pytest.fail("no"), pytest.fail.Exception, "no"),
        (lambda item: item["metadata"].update(name="b"), ValueError, "refused the rival's edit"),
        (lambda item: asyncio.sleep(0), TypeError, "awaitable"),
    ],
)
def test_other_failures_of_a_rival_reach_the_test_too(rival, error, message):
    server = testing.FakeApiServer()
    server.conflict_next(rival=rival)
    with pytest.raises(error, match=message), server:
        Thing(Rest(server.url), CONFIG_MAP, "default", "a").create().touch()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda s: s.fail_next(200), ValueError, "at least 400"),
        (lambda s: s.fail_next(600), ValueError, "at most 599"),
        (lambda s: s.fail_next("403"), TypeError, "whole number"),
        (lambda s: s.fail_next(403, resource="Deployment"), ValueError, "plural"),
        (lambda s: s.lose_next_response(resource=1), TypeError, "string"),
        (lambda s: s.fail_next(403, resource="pods/"), ValueError, "deployments/status"),
        (lambda s: s.fail_next(403, name="default/a"), ValueError, "without its namespace"),
        (lambda s: s.lose_next_response(name=""), ValueError, "empty"),
        (lambda s: s.conflict_next(skip=-1), ValueError, "skip must be at least 0"),
        (lambda s: s.load({}), RuntimeError, "not running"),
        (lambda s: s.wait_until_quiet(), RuntimeError, "not running"),
        (lambda s: s.check_conflicts(print), RuntimeError, "not running"),
        (lambda s: s.conflict_next(-1), ValueError, "at least 0"),
        (lambda s: s.conflict_next(rival={}), TypeError, "function"),
        (lambda s: s.conflict_next(rival=asyncio.sleep), TypeError, "plain def"),
        (lambda s: s.url, RuntimeError, "not running"),
        (lambda s: s.kubeconfig, RuntimeError, "not running"),
    ],
)
def test_bad_use(server_class, call, error, message):
    with pytest.raises(error, match=message):
        call(server_class())


def test_a_body_may_come_in_chunks(server, counter):
    body, headers = iter([b'{"data":', b'{"count":"5"}}']), {"Content-Type": MERGE}
    urllib3.PoolManager().request("PATCH", server.url + counter.path, body=body, headers=headers)
    assert counter.get()["data"] == {"count": "5"}


@pytest.mark.parametrize("name", clients.NAMES)
def test_each_client_takes_the_kubeconfig(name, server, make, tmp_path):
    if name.endswith(":dynamic") and isinstance(server, testing.FakeApiServer):
        pytest.skip("The dynamic client asks for the list of API groups, which is a 501.")
    client = clients.Client(name, server.kubeconfig, tmp_path)
    web = make(client.kind)
    try:
        server.conflict_next(rival=lambda item: item["spec"].update(replicas=10))
        client.ref(web).update(clients.scale_up)
    finally:
        client.close()
    assert web.replicas == 11


def test_kr8s_raises_the_fourth_403_in_a_row(server, counter):
    api = kr8s.api(kubeconfig=server.kubeconfig)
    item = kr8s.objects.ConfigMap.get(counter.name, namespace="default", api=api)
    for _ in range(4):
        server.fail_next(403)
    with pytest.raises(kr8s.ServerError, match="forbidden"):
        item.patch({"data": {"count": "1"}})
    assert writes(server) == [("PATCH", 403)] * 4


def test_pykube_takes_the_kubeconfig(server, counter):
    api = pykube.HTTPClient(pykube.KubeConfig.from_file(server.kubeconfig))
    pykube.ConfigMap.objects(api).get(name=counter.name).patch({"data": {"count": "1"}})
    assert counter.get()["data"] == {"count": "1"}


LOG_IN = """
import asyncio, logging, kopf
options = dict(logger=logging.getLogger(), settings=kopf.OperatorSettings())
for login in (kopf.login_with_kubeconfig, kopf.login_via_client, kopf.login_via_pykube):
    print(login(**options).server)
"""


def test_kopf_takes_the_kubeconfig(server):
    with python(LOG_IN, KUBECONFIG=server.kubeconfig) as run:
        assert run.popen.wait() == 0
    address = json.loads(Path(server.kubeconfig).read_text())["clusters"][0]["cluster"]["server"]
    assert run.saying(address) == [address] * 3


def test_the_fakes_kubeconfig_is_private_and_goes_with_it():
    with testing.FakeApiServer() as server:
        path = server.kubeconfig
        assert (server.kubeconfig, os.stat(path).st_mode & 0o777) == (path, 0o600)
    assert not os.path.exists(os.path.dirname(path))


def test_pickles_name_the_public_module_and_those_of_1_0_0_load():
    request = testing.RecordedRequest("GET", "/", 200)
    released = b"ckconflict.testing._server\nRecordedRequest\n(VGET\nV/\nI200\ntR."
    assert pickle.loads(released) == pickle.loads(pickle.dumps(request)) == request
    assert b"_server" not in pickle.dumps(request)
