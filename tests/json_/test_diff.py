import copy
import json

import jsonpatch
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from kubernetes import client as k8s

from kconflict import ObjectRef
from tests.support.objects import WIDGET
from tests.support.private import diff, rebase

keys = st.sampled_from(["a", "b", "name", "", "/", "~", "~0", "~1", "a/b", "0", "-", "é"])
scalars = st.sampled_from([None, 0, 1, 2, 0.5, True, False, "", "0", "1", "true"])
values = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=4) | st.dictionaries(keys, inner, max_size=3)
)
documents = st.dictionaries(keys, values, max_size=4)


@st.composite
def edited(draw, value):
    """Mostly the same value, so that the edits lie deep inside it."""
    if draw(st.integers(0, 5)) == 0:
        return draw(values)
    if isinstance(value, dict):
        kept = {k: draw(edited(v)) for k, v in value.items() if draw(st.integers(0, 5))}
        return kept | draw(st.dictionaries(keys, scalars, max_size=1))
    if isinstance(value, list):
        kept = [draw(edited(item)) for item in value if draw(st.integers(0, 5))]
        at = draw(st.integers(0, len(kept)))
        return kept[:at] + draw(st.lists(scalars, max_size=1)) + kept[at:]
    return value


pairs = documents.flatmap(
    lambda old: st.tuples(st.just({"d": old}), edited(old).map(lambda new: {"d": new}))
)


def exact(value):
    """Unlike ==, this tells 1 from true."""
    return json.dumps(value, sort_keys=True)


@settings(max_examples=400)
@given(pairs)
@example(({"a": 1, "b": [0]}, {"a": True, "b": [False]}))
@example(({"a": {"b": None}}, {"a": {}}))
@example(({"a": list(range(600))}, {"a": list(range(300, 0, -1))}))
def test_applying_the_patch_gives_the_edited_object(pair):
    old, new = pair
    patch = diff(old, new)
    assert exact(apply(old, patch)) == exact(new)
    assert (patch == []) == (exact(old) == exact(new))
    assert exact(rebase(old, old, new)) == exact(new)


def apply(document, patch):
    # jsonpatch refuses to replace the object key "-", which RFC 6901 allows. Adding it is the same.
    patch = [
        op | {"op": "add"} if op["op"] == "replace" and op["path"].endswith("/-") else op
        for op in patch
    ]
    return jsonpatch.apply_patch(document, patch)


def test_the_real_server_applies_it_alike(thing, api):
    widget = thing(WIDGET).create()
    read = k8s.CustomObjectsApi(api).get_namespaced_custom_object
    ref = ObjectRef(read, "example.com", "v1", widget.namespace, "widgets", widget.name)

    @settings(max_examples=100)
    @given(pairs)
    def check(pair):
        for wanted in pair:
            ref.update(lambda obj, wanted=wanted: obj["spec"].update(free=copy.deepcopy(wanted)))
            assert exact(widget.get()["spec"]["free"]) == exact(wanted)

    check()


@pytest.mark.parametrize("new", [[0, 1, 2, 3], [2, 3], [1, 3], [1, 2, 3, 4], [1, 9, 3]])
def test_one_change_to_a_list_is_one_operation(new):
    assert len(diff({"list": [1, 2, 3]}, {"list": new})) == 1
