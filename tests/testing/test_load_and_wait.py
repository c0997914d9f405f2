"""`load` and `wait_until_quiet`."""

import json
import threading
import time
from contextlib import contextmanager

import pytest
import yaml

from tests.support.objects import CONFIG_MAP, GIZMO, LEASE, SECRET, WIDGET, Thing, crd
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
        ("a: 1\nb: hunter2: [", "not valid YAML. See line 2"),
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
