"""What a program written against a release relies on. Add to these; change nothing."""

import ast
import inspect
import re
import tomllib

import pytest

from tests.support import api
from tests.support.process import ROOT

SOURCES = [path.read_text() for path in (ROOT / "kconflict").rglob("*.py")]


def test_signatures():
    pinned = (ROOT / "tests" / "data" / "public_api.txt").read_text().splitlines()
    assert [api.declaration(name, value) for name, value in api.members()] == pinned


def test_log_fields():
    found = set(re.findall(r'"(conflict_\w+)"', "".join(SOURCES)))
    for node in (node for source in SOURCES for node in ast.walk(ast.parse(source))):
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("log", "self._log"):
            found |= {keyword.arg for keyword in node.keywords} - {None, "to", "exc_info"}
    assert sorted(found) == [
        "attempt",
        "callback",
        "conflict_count",
        "conflict_name",
        "conflict_resource",
        "fields",
        "handler",
        "identity",
        "keep_level",
        "key",
        "lease",
        "reason",
        "stacks",
        "target",
    ]


def test_metric_and_attribute_names():
    names = r'"((?:kconflict\.(?!testing|decision|inside)|k8s\.|code\.|error\.)[a-z_.]+)"'
    assert sorted(set(re.findall(names, "".join(SOURCES)))) == [
        "code.function.name",
        "error.type",
        "k8s.namespace.name",
        "kconflict.conflict_count",
        "kconflict.conflicts",
        "kconflict.key",
        "kconflict.log.downgrades",
        "kconflict.log.escalations",
        "kconflict.name",
        "kconflict.operation",
        "kconflict.operation.duration",
        "kconflict.outcome",
        "kconflict.resource",
    ]


@pytest.mark.parametrize("name", dict(api.members()))
def test_has_a_docstring_of_its_own(name):
    value = dict(api.members())[name]
    assert value.__doc__
    assert not inspect.isclass(value) or not value.__doc__.startswith(f"{value.__name__}(")


def test_reference_page_is_current():
    assert api.PAGE.read_text() == api.reference(), "Run: python -m tests.support.api"


def test_oldest_environment_pins_the_declared_lower_bounds():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = project["dependencies"] + project["optional-dependencies"]["kopf"]
    pinned = (ROOT / "tests" / "oldest.txt").read_text().splitlines()
    assert {bound.replace(">=", "==") for bound in declared} <= set(pinned)
