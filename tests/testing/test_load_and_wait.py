"""`load`, `delete` and `wait_until_quiet`."""

import json
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import pytest
import yaml

from tests.support.objects import CONFIG_MAP, CRDS, GIZMO, LEASE, SECRET, WIDGET, Thing, crd
from tests.support.rest import Rest

TWO_DOCUMENTS = """
---
apiVersion: example.com/v1
kind: Widget
metadata: {name: web, namespace: shop, creationTimestamp: null}
spec: {free: {since: 2020-01-01T00:00:00Z, sign: =}}
status: {ready: true}
---
apiVersion: v1
kind: List
items: [{apiVersion: example.com/v1, kind: Gizmo, metadata: {name: one, namespace: shop}}]
"""


def test_a_folder_is_loaded_with_what_others_need_first(server, tmp_path):
    (tmp_path / "a.yaml").write_text(TWO_DOCUMENTS)
    (tmp_path / "b.yml").write_text(yaml.safe_dump_all([crd(WIDGET), crd(GIZMO) | {"status": {}}]))
    (tmp_path / "c.json").write_text(
        json.dumps({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "shop"}})
    )
    (tmp_path / "README.md").write_text("No manifest.")
    server.load(tmp_path)
    web = Thing(Rest(server.url), WIDGET, "shop", "web").get()
    assert web["spec"]["free"] == {"since": "2020-01-01T00:00:00Z", "sign": "="}
    assert web["status"] == {"ready": True}
    assert "namespace" not in Thing(Rest(server.url), GIZMO, "", "one").metadata


def test_it_merges_meets_no_fault_and_is_no_request(server):
    counter = Thing(Rest(server.url), CONFIG_MAP, "default", "a")
    server.fail_next(403)
    server.load(CONFIG_MAP.manifest("a") | {"data": {"kept": "1", "gone": "1", "never": None}})
    assert server.requests == []
    stale = counter.get()
    server.load(CONFIG_MAP.manifest("a") | {"data": {"new": "1", "gone": None}})
    assert counter.get()["data"] == {"kept": "1", "new": "1"}
    server.load(stale)
    assert counter.get()["data"].keys() == {"kept", "new", "gone"}
    assert "resourceVersion" in stale["metadata"]
    assert counter.rest.send("DELETE", counter.path).code == 403


def test_the_fake_needs_no_crd(fake):
    fake.load(WIDGET.manifest("web"), WIDGET.manifest(None, generateName="web-"))
    assert len(Rest(fake.url).get(WIDGET.collection("default"))["items"]) == 2


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        (WIDGET.manifest("web"), "no Widget in example.com/v1. Load its CRD"),
        (CONFIG_MAP.manifest("a", namespace="nowhere"), "namespace .* does not exist"),
        (CONFIG_MAP.manifest("a", labels={"a": "hunter2 !"}), "422. Check metadata.labels"),
        (CONFIG_MAP.manifest("a") | {"dat": {"a": "hunter2"}}, "There is no field dat\\."),
        (CONFIG_MAP.manifest("a", labels={"hunter2": 1}), "400. Check metadata.labels"),
        (SECRET.manifest("a") | {"data": {"a": "hunter2 !"}}, 'refused secrets "default/a"'),
    ],
)
def test_a_refusal_says_why_and_shows_no_value(real, manifest, message):
    with pytest.raises(ValueError, match=message) as caught:
        real.load(manifest)
    assert "hunter2" not in str(caught.value)


def test_a_crd_that_cannot_be_served_is_refused(real):
    with pytest.raises(ValueError, match="has taken"):
        real.load(crd(WIDGET), crd(WIDGET._replace(plural="others")))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: 1\nb: hunter2: [", "not valid YAML. See line 2: mapping values are not allowed"),
        ("a: *hunter2", "not valid YAML. See line 1"),
        ("{apiVersion: v1, kind: List, items: [{metadata: {name: a}}]}", "apiVersion and a kind"),
        ("- hunter2", "apiVersion and a kind"),
        ("{apiVersion: v1, kind: Secret}", "metadata.name"),
        ("# Nothing.", "holds no manifest"),
    ],
)
def test_a_bad_file_loads_nothing_and_is_not_quoted(fake, tmp_path, text, message):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(ValueError, match=message) as caught:
        fake.load(CONFIG_MAP.manifest("a"), str(tmp_path / "a.yaml"))
    assert ("hunter2" in str(caught.value), caught.value.__context__) == (False, None)
    assert not Thing(Rest(fake.url), CONFIG_MAP, "default", "a").exists()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda s: s.load(), ValueError, "needs a manifest"),
        (lambda s: s.load([{}]), TypeError, r"load\(\*manifests\)"),
        (lambda s: s.load("kind: Pod\n"), ValueError, "path of a YAML file"),
        (lambda s: s.load("missing.yaml"), FileNotFoundError, "missing.yaml"),
        (lambda s: s.wait_until_quiet(0), ValueError, "more than 0"),
        (lambda s: s.wait_until_quiet(timeout=None), TypeError, "number of seconds"),
        (lambda s: s.run_kopf("operator.py"), RuntimeError, "needs the real server"),
    ],
)
def test_bad_use(fake, call, error, message):
    with pytest.raises(error, match=message):
        call(fake)


VALUES = """
22:30 02:42:10:11:00:02 190:20:30.15 1e-4 1E3 1.0 1. .5 -.5 +1 0o644 0644 -0644 089 0x1F 0b11 1_000
y Y n N yes No on OFF true yEs ~ null 2020-01-01 2020-01-01T00:00:00Z = << 1.2.3 1e 0x 0o9 _1 12e03
9007199254740993 "0644" 'y' 1,000 12345e678 1e-300
"""
AS_PEOPLE_WRITE = """
apiVersion: example.com/v1
kind: Widget
metadata:
  name: web\t# A tab before a comment.
spec:
  free:
    first: &same {a: 1}
    second: &same {a: 2, b: 2}
    merged: {<<: *same, b: 3}
    merged_last: {a: 0, c: 0, <<: *same}
    merged_between: &nested {a: 0, <<: [{a: 4}, *same], b: 5}
    merged_twice: {b: 0, <<: *nested, <<: {a: 6}}
    keys: {on: 1, 80: 2, 1.5: 3}
    tagged: [!!str 1, !!binary aGk=]
    values:
""" + "".join(f"    - {value}\n" for value in VALUES.split())
WITH_TABS = json.dumps(
    WIDGET.manifest("web") | {"spec": {"free": {"rate": 1e-05, "n": 2.0}}}, indent="\t"
)
ENDS_IN_A_BLOCK = AS_PEOPLE_WRITE + "    script: |\n      true"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.yaml", AS_PEOPLE_WRITE.encode()),
        ("windows.yaml", AS_PEOPLE_WRITE.replace("\n", "\r\n").encode("utf-8-sig")),
        ("utf-16.yaml", ENDS_IN_A_BLOCK.encode("utf-16")),
        ("block.yaml", ENDS_IN_A_BLOCK.encode()),
        ("kept.yaml", ENDS_IN_A_BLOCK.replace("|", "|+").encode() + b"\n\n"),
        ("flow.yaml", yaml.safe_dump(WIDGET.manifest("web"), default_flow_style=True).encode()),
        ("a.json", WITH_TABS.encode()),
        ("json.yaml", WITH_TABS.encode()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_it_stores_what_kubectl_stores(real, kubectl, tmp_path, name, content):
    (path := tmp_path / name).write_bytes(content)
    web = Thing(Rest(real.url), WIDGET, "default", "web")
    real.load(crd(WIDGET))
    assert kubectl("create", "-f", path).stderr == ""
    expected = web.get()["spec"]
    real.delete(path)
    real.load(path)
    assert json.dumps(web.get()["spec"], indent=0) == json.dumps(expected, indent=0)


TWO = [CONFIG_MAP.manifest(name) for name in "ab"]
BARE = [{"metadata": one["metadata"], "data": one["data"]} for one in TWO]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("list.yaml", yaml.safe_dump({"apiVersion": "v1", "kind": "ConfigMapList", "items": BARE})),
        ("lines.json", "\n".join(map(json.dumps, TWO))),
        ("joined.yaml", "".join(map(json.dumps, TWO))),
        ("documents.yaml", "\n---\n".join(map(json.dumps, TWO))),
    ],
    ids=lambda value: value if "\n" not in value and "{" not in value else "",
)
def test_it_finds_the_objects_that_kubectl_finds(real, kubectl, tmp_path, name, text):
    (path := tmp_path / name).write_text(text)
    real.load(path)
    assert kubectl("delete", "-f", path, "-o", "name").stdout == "configmap/a\nconfigmap/b\n"


def test_it_needs_no_libyaml(tmp_path):
    (path := tmp_path / "a.yaml").write_text(
        "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: a}\ndata: {at: 22:30}"
    )
    (tmp_path / "tab.yaml").write_text("kind: ConfigMap\t# A comment.")
    code = f"""if True:
        import sys, urllib.request
        sys.modules["yaml._yaml"] = None
        import yaml, kconflict.testing
        assert not yaml.__with_libyaml__
        with kconflict.testing.FakeApiServer() as server:
            server.load({str(path)!r})
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({{}}))
            print(direct.open(server.url + "/api/v1/namespaces/default/configmaps/a").read())
            server.load({str(tmp_path / "tab.yaml")!r})
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert '"at":"22:30"' in done.stdout
    assert r"See line 1: found character '\t'" in done.stderr


def test_a_misspelt_field_is_refused_in_an_object_that_exists_too(real):
    real.load(crd(WIDGET), WIDGET.manifest("web"))
    with pytest.raises(ValueError, match=r"There is no field spec\.replica\.") as caught:
        real.load(WIDGET.manifest("web") | {"spec": {"replica": 'unknown field "hunter2"'}})
    assert "hunter2" not in str(caught.value)


def test_a_faults_name_meets_a_create_of_kubectls(real, kubectl):
    real.fail_next(403, name="second")
    assert [kubectl("create", "configmap", one).returncode for one in ("first", "second")] == [0, 1]


def policy_manifests():
    head = {"apiVersion": "admissionregistration.k8s.io/v1", "metadata": {"name": "deny"}}
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["*"], "resources": ["secrets"]}
    spec = {"matchConstraints": {"resourceRules": [rule]}, "validations": [{"expression": "false"}]}
    binding = {"policyName": "deny", "validationActions": ["Deny"]}
    yield head | {"kind": "ValidatingAdmissionPolicy", "spec": spec}
    yield head | {"kind": "ValidatingAdmissionPolicyBinding", "spec": binding}


def test_a_policy_is_in_force_from_its_load_until_the_server_is_put_back(real):
    def create():
        return rest.send("POST", SECRET.collection("default"), SECRET.manifest("a")).code

    def scenario():
        codes.append(create())
        real.load(*policy_manifests())
        codes.append(create())

    rest, codes = Rest(real.url), []
    real.check_conflicts(scenario)
    assert codes[:4] == [201, 422, 201, 422]
    policies = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicies"
    assert (create(), rest.get(policies)["items"]) == (201, [])


def test_a_scenario_may_just_fill_a_quota(real):
    hard = {"hard": {"count/secrets": "5"}}
    quota = {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "a"}, "spec": hard}
    real.load(quota | {"status": hard | {"used": {"count/secrets": "0"}}})
    secrets = [Thing(Rest(real.url), SECRET, "default", f"s{n}") for n in range(5)]
    assert len(real.check_conflicts(lambda: [secret.create() for secret in secrets])) == 5


def test_delete_meets_no_fault_and_does_not_wait_for_finalizers(server):
    held, plain = CONFIG_MAP.manifest("held", finalizers=["a.io/b"]), CONFIG_MAP.manifest("plain")
    server.load(held, plain)
    server.fail_next(403)
    server.delete(held, plain)
    assert server.requests == []
    [left] = Rest(server.url).get(CONFIG_MAP.collection("default"))["items"]
    assert (left["metadata"]["name"], "deletionTimestamp" in left["metadata"]) == ("held", True)
    with pytest.raises(ValueError, match='no configmaps "default/plain" to delete'):
        server.delete(plain)
    assert Rest(server.url).send("DELETE", CONFIG_MAP.collection("default") + "/held").code == 403


def test_delete_takes_a_namespace_with_its_contents_and_a_crd(server):
    shop = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "shop"}}
    manifests = [crd(WIDGET), shop, WIDGET.manifest("web", namespace="shop")]
    paths = [f"{CRDS}/widgets.example.com", "/api/v1/namespaces/shop"]
    paths.append(CONFIG_MAP.collection("shop") + "/a")
    for _ in range(2):
        server.load(*manifests, CONFIG_MAP.manifest("a", namespace="shop"))
        server.delete(*manifests)
        assert list(filter(Rest(server.url).exists, paths)) == []


@contextmanager
def write_under_way(server, item):
    """Its rival holds it up for the length of the block."""
    arrived, go_on = threading.Event(), threading.Event()
    server.conflict_next(rival=lambda _: (arrived.set(), go_on.wait()))
    writer = threading.Thread(target=item.touch)
    writer.start()
    arrived.wait()
    try:
        yield go_on.set
    finally:
        go_on.set()
        writer.join()


def test_the_timeout_names_what_is_written_and_a_lease_is_not_that(fake):
    counter, lease = (
        Thing(Rest(fake.url), k, "default", "a").create() for k in (CONFIG_MAP, LEASE)
    )
    with write_under_way(fake, lease):
        fake.wait_until_quiet(0.02, timeout=0.01)
        with write_under_way(fake, counter), pytest.raises(TimeoutError) as caught:
            fake.wait_until_quiet(0.01, timeout=0.1)
    assert 'because of writes to configmaps "default/a".' in str(caught.value)


def test_quiet_counts_from_the_call_and_from_the_last_write(fake):
    counter = Thing(Rest(fake.url), CONFIG_MAP, "default", "a").create()
    with write_under_way(fake, counter) as release:
        began = time.monotonic()
        threading.Timer(0.2, release).start()
        fake.wait_until_quiet(0.1)
        fake.wait_until_quiet(0.1)
        assert time.monotonic() - began >= 0.4
