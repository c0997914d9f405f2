"""A planted value, in each way of being refused. The error keeps the field and the cause."""

import base64
import json
import traceback
import uuid

import pytest
import yaml
from kubernetes.client import ApiException

from kconflict import ObjectRef
from tests.support import objects
from tests.support.clients import code_of, put
from tests.support.helpers import api_client
from tests.support.objects import CONFIG_MAP, DEPLOYMENT, POD, SECRET, WIDGET, Kind, container
from tests.support.relay import Canned
from tests.support.webhook import webhook

PLANTED = "hunter2"
REMOVED = "(removed by kconflict)"
ENCODED = base64.b64encode(PLANTED.encode()).decode()
LINES = f"first}} line]\n{PLANTED}\nlast"
JOB, CLAIM = (
    Kind("batch", "Job", "jobs"),
    Kind("", "PersistentVolumeClaim", "persistentvolumeclaims"),
)
APP = container("app", env=[{"name": "PASSWORD", "value": PLANTED}])
POD_SPEC = {"restartPolicy": "Never", "containers": [APP]}
CLAIM_SPEC = {
    "accessModes": ["ReadWriteOnce"],
    "resources": {"requests": {"storage": "1Gi"}},
    "selector": {"matchLabels": {"a": PLANTED}},
}


def refusal(write):
    """The server's message, once all that can be printed of the error is seen to be clean."""
    with pytest.raises(ApiException) as raised:
        write()
    printed = "".join(traceback.format_exception(raised.value)) + repr(raised.value.body)
    assert PLANTED not in printed
    assert ENCODED not in printed
    return json.loads(raised.value.body)["message"]


def setting(path, value):
    return lambda obj: put(obj, path, value)


@pytest.mark.parametrize(
    ("kind", "body", "mutate", "kept"),
    [
        (
            JOB,
            {"spec": {"template": {"spec": POD_SPEC}}},
            setting("spec.template.spec.containers", [APP | {"image": "new"}]),
            ["spec.template: Invalid value", "field is immutable"],
        ),
        (
            POD,
            {"spec": POD_SPEC},
            lambda obj: (
                obj["spec"]["containers"][0]["env"].append({"name": "NEW"}),
                obj["spec"].update(activeDeadlineSeconds=1),
                obj["metadata"].update(labels={"a": "not valid"}),
            ),
            [
                "pod updates may not change",
                "`spec.containers[*].image`",
                '"not valid"',
                "[A-Za-z0-9]",
            ],
        ),
        (CLAIM, {"spec": CLAIM_SPEC}, setting("spec.selector", {}), ["spec is immutable"]),
        (
            DEPLOYMENT,
            {},
            setting("spec.selector.matchLabels", {"a": PLANTED}),
            ["`selector` does not match", "spec.selector: Invalid value", "field is immutable]"],
        ),
        (DEPLOYMENT, {}, setting("spec.replicas", -7), ["spec.replicas: Invalid value: -7: must"]),
        (CONFIG_MAP, {}, setting("metadata.labels", {"a": LINES}), ["a valid label must"]),
        (CONFIG_MAP, {}, setting("metadata.labels", {"a": PLANTED * 20}), ["no more than 63"]),
        (SECRET, {"data": {"a": ENCODED}}, setting("data.b", "!"), ["illegal base64 data"]),
        (WIDGET, {}, setting("spec.replicas", [PLANTED]), ["must be of type integer"]),
        (WIDGET, {}, setting("spec.replicas", LINES), ["must be of type integer"]),
    ],
    ids=lambda value: value.kind if isinstance(value, Kind) else "",
)
def test_refused_update(thing, dict_ref, kind, body, mutate, kept):
    ref = dict_ref(thing(kind).create(body))
    message = refusal(lambda: ref.update(mutate))
    assert [part for part in kept if part not in message] == []


@pytest.mark.parametrize("value", [LINES, [PLANTED], {"a": [PLANTED]}, f"{PLANTED}}} {PLANTED}"])
@pytest.mark.parametrize(
    ("kind", "body", "field"),
    [
        (SECRET, lambda value: {"stringData": value}, ".stringData"),
        (POD, lambda value: {"spec": {"containers": [APP | {"env": value}]}}, '[name="app"].env'),
    ],
    ids=["Secret", "Pod"],
)
def test_refused_apply(thing, dict_ref, kind, body, field, value):
    assert field in refusal(lambda: dict_ref(thing(kind)).apply(body(value), field_manager="a"))


def test_fields_of_another_manager_are_all_named(thing, dict_ref):
    spec = {"replicas": 4, "template": {"spec": {"containers": [{"name": "web", "image": "new"}]}}}
    ref = dict_ref(thing(DEPLOYMENT).create())
    message = refusal(lambda: ref.apply({"spec": spec}, field_manager="a"))
    assert message.endswith(
        '\n- .spec.replicas\n- .spec.template.spec.containers[name="web"].image'
    )


def test_text_that_a_schema_repeats(thing, rest, dict_ref):
    kind = Kind(f"g{uuid.uuid4().hex[:8]}.example.com", "Gadget", "gadgets")
    crd = objects.crd(kind)
    spec = crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"]
    spec["properties"]["day"] = {"type": "string", "format": "date", "pattern": "^[0-9 -]{10}$"}
    objects.install_crd(rest, crd)
    message = refusal(lambda: dict_ref(thing(kind)).create_if_absent({"spec": {"day": LINES}}))
    assert "spec.day in body should match '^[0-9 -]{10}$'" in message


@pytest.mark.parametrize("show", [json.dumps, repr, yaml.safe_dump, lambda o: json.dumps(o)[:-3]])
def test_webhook_that_prints_the_object(thing, plane, rest, dict_ref, show):
    pod = thing(POD).create({"spec": POD_SPEC})

    def denial(item):
        return {"code": 403, "message": f"rule:\n  needs an owner, but got\n{show(item['spec'])}"}

    with webhook(plane, rest, pod.namespace, denial):
        assert "needs an owner" in refusal(lambda: dict_ref(pod).add_finalizer("example.com/a"))


@pytest.mark.parametrize("has_seen", [False, True])
def test_webhook_that_prints_a_secrets_value(thing, plane, rest, dict_ref, has_seen):
    secret = thing(SECRET).create({"data": {"password": ENCODED}})
    ref, seen = dict_ref(secret), secret.get() if has_seen else None
    weak = {"code": 403, "message": f'password {PLANTED} ("{ENCODED}") is too weak'}
    with webhook(plane, rest, secret.namespace, lambda item: weak):
        assert "too weak" in refusal(lambda: ref.add_finalizer("example.com/a", seen=seen))
        new = dict_ref(thing(SECRET, "new"))
        assert "too weak" in refusal(lambda: new.create_if_absent({"stringData": {"a": PLANTED}}))


@pytest.mark.parametrize(
    "quote",
    [
        'core.Spec{Env:[]core.EnvVar{core.EnvVar{Name:"}", Value:"hunter2"}}, Next:(*bool)(nil)}',
        '[]string{"a", "hunter2"}',
        "map[a:b password:hunter2]",
    ],
)
def test_quotes_of_older_servers(counter, relayed, relay, quote):
    relay.once("PATCH", Canned(400, message=f"spec: Invalid value: {quote}: field is immutable"))
    message = refusal(lambda: relayed(counter).add_finalizer("example.com/a"))
    assert message.endswith("(removed by kconflict): field is immutable")


def test_every_client_has_the_clean_message_and_no_warning(client, web, relay):
    warning = ("Warning", f'299 - "{PLANTED}"')
    relay.once("PATCH", Canned(403, (warning,), f'no: {{"a": "{PLANTED}"}}: never'))
    with pytest.raises(Exception, match="never") as raised:
        client.ref(web).add_finalizer("example.com/a")
    assert code_of(raised.value) == 403
    assert PLANTED not in "".join(traceback.format_exception(raised.value))


def test_object_with_no_kind_is_not_echoed(relay):
    echo = f"""Object 'Kind' is missing in '{{"a": "it's {PLANTED}"}}' ({{"a": "{PLANTED}...)"""
    relay.once("POST", Canned(400, message=echo))
    ref = ObjectRef.of(WIDGET.manifest("a", namespace="default"), api_client(relay.kubeconfig))
    assert "'Kind' is missing" in refusal(lambda: ref.create_if_absent({}))


def test_stray_brackets_in_values_end_no_quote(thing, dict_ref):
    spec = {"containers": [APP | {"env": {"A": "x]", "B": "y}", "C": PLANTED}}]}
    assert ".env" in refusal(lambda: dict_ref(thing(POD)).apply({"spec": spec}, field_manager="a"))


def test_policy_keeps_its_explanation(thing, plane, rest, dict_ref):
    explanation = """
no-latest:
  tag: 'not allowed. The rule failed at path /spec/containers/0/image/'
* you may not replace example.com/app:latest during a freeze
* it must have the labels {"owner"}, drop ["ALL"], and have a size in [2, 10]"""
    pod = thing(POD).create({"spec": POD_SPEC})
    with webhook(plane, rest, pod.namespace, lambda _: {"code": 403, "message": explanation}):
        edit = setting("spec.containers", [APP | {"image": "example.com/app:latest"}])
        assert refusal(lambda: dict_ref(pod).update(edit)).endswith(explanation)


def test_webhook_that_gives_only_a_reason(thing, plane, rest, dict_ref):
    pod = thing(POD).create({"spec": POD_SPEC})
    denial = {"code": 403, "reason": f'bad env ["{PLANTED}"] in {json.dumps(APP)}'}
    with webhook(plane, rest, pod.namespace, lambda _: denial):
        assert "bad env" in refusal(lambda: dict_ref(pod).add_finalizer("example.com/a"))


def test_short_value_of_a_secret_leaves_the_fields_path_whole(thing, dict_ref):
    body = {"type": "kubernetes.io/tls", "stringData": {"a": "tls", "b": "key"}}
    assert "data[tls.key]: Required" in refusal(
        lambda: dict_ref(thing(SECRET)).create_if_absent(body)
    )


@pytest.mark.parametrize("value", ["a", "0", "9", "is", "by", "valid", "must"])
def test_short_value_of_a_secret_leaves_the_servers_words_whole(thing, dict_ref, value):
    def messages(secret):
        ref = dict_ref(secret)
        edits = [setting("metadata.labels", {"x": "not!ok"}), setting("data.x", "!")]
        return [refusal(lambda edit=edit: ref.update(edit)) for edit in edits]

    expected = messages(thing(SECRET).create({"stringData": {"key": PLANTED}}))
    assert "a valid label must" in expected[0]
    secret = thing(SECRET)
    secret.merge({"stringData": {"key": value}})
    assert messages(secret) == expected


@pytest.mark.parametrize("value", ["a!", "-7", "!"])
def test_short_value_of_a_secret_is_removed_where_the_server_prints_it(thing, dict_ref, value):
    ref = dict_ref(thing(SECRET).create({"stringData": {"key": value}}))
    message = refusal(lambda: ref.update(setting("metadata.labels", {"x": value})))
    assert 'Invalid value: "(removed by kconflict)": a valid label' in message


@pytest.mark.parametrize("value", ["a", "the", "1234"])
def test_short_value_of_a_secret_is_removed_from_a_webhooks_words(
    thing, plane, rest, dict_ref, value
):
    secret = thing(SECRET).create({"stringData": {"key": value}})
    said = f"pin {value} denied request, as {value} is weak"
    denial = {"code": 422, "message": said, "details": {"causes": [{"message": said}]}}
    with (
        webhook(plane, rest, secret.namespace, lambda _: denial),
        pytest.raises(ApiException) as raised,
    ):
        dict_ref(secret).add_finalizer("example.com/hold")
    status, cleaned = json.loads(raised.value.body), said.replace(f" {value} ", f" {REMOVED} ")
    assert status["message"].endswith(f"denied the request: {cleaned}")
    assert status["details"]["causes"] == [{"message": cleaned}]


def test_short_value_of_a_secret_is_removed_from_a_message_of_unknown_origin(
    thing, dict_ref, relay
):
    ref = dict_ref(thing(SECRET).create({"stringData": {"key": "abc"}}))
    relay.once("PATCH", Canned(400, message="password abc is weak"))
    assert refusal(lambda: ref.add_finalizer("example.com/a")) == f"password {REMOVED} is weak"


@pytest.mark.parametrize("pattern", ['^[^"]{2}$', "^[^\"']{2}$", '^"[a-z]+"$', '^\\{"k":.\\}$'])
def test_pattern_with_a_double_quote_is_kept(thing, rest, dict_ref, pattern):
    kind = Kind(f"g{uuid.uuid4().hex[:8]}.example.com", "Gadget", "gadgets")
    crd = objects.crd(kind)
    spec = crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"]
    spec["properties"] |= {name: {"type": "string", "pattern": pattern} for name in ("a", "b")}
    objects.install_crd(rest, crd)
    manifest = {"spec": {"a": LINES, "b": f"x in body should match '{PLANTED}\n'"}}
    message = refusal(lambda: dict_ref(thing(kind)).create_if_absent(manifest))
    for name in ("a", "b"):
        assert f"spec.{name} in body should match '{pattern}'" in message


def test_webhook_cannot_pass_an_object_off_as_a_pattern(thing, plane, rest, dict_ref):
    pod = thing(POD).create({"spec": POD_SPEC})
    denial = {"code": 403, "message": f"env in body should match '{json.dumps(APP)}'"}
    with webhook(plane, rest, pod.namespace, lambda _: denial):
        assert "should match" in refusal(lambda: dict_ref(pod).add_finalizer("example.com/a"))
