"""What a program written against a release relies on."""

import enum
import inspect
import re
import tomllib
from collections import namedtuple

import pytest

from tests.support import api
from tests.support.process import ROOT

MEMBERS = dict(api.members())
RELEASED = (ROOT / "tests" / "data" / "public_api.txt").read_text().splitlines()


@pytest.mark.parametrize("line", RELEASED, ids=api.name_in)
def test_released_calls_keep_working(line):
    assert list(api.breaks(line, MEMBERS[api.name_in(line)])) == []


def test_a_new_snapshot_would_be_understood():
    for name, value in MEMBERS.items():
        assert list(api.breaks(api.declaration(name, value), value)) == []


async def _async(a): ...


class _Refusal(KeyError):
    def __init__(self, why): ...


@pytest.mark.parametrize(
    ("line", "value", "reason"),
    [
        ("f(a, *, b=1)", lambda a, *, c=2, b=1: 0, None),
        ("f(a, *, b=1)", lambda a=0, b=1, c=2, **more: 0, None),
        ("f(a, /, *args, **kwargs)", lambda z, /, *rest, new=1, **more: 0, None),
        ("f(a, b=1)", lambda a: 0, "b was removed"),
        ("f(a, b=1)", lambda a, c=1: 0, "b was removed"),
        ("f(*, b=1)", lambda *, c=1: 0, "b was removed"),
        ("f(a, b)", lambda b, a: 0, "a was removed, renamed or moved"),
        ("f(a, b=1)", lambda a, new=0, b=1: 0, "b was removed, renamed or moved"),
        ("f(a, b=1)", lambda a, *, b=1: 0, "b was removed, renamed or moved"),
        ("f(a)", lambda a, /: 0, "a was removed, renamed or moved"),
        ("f(a, *args)", lambda a, new=0, *args: 0, "args was removed"),
        ("f(**kwargs)", lambda: 0, "kwargs was removed"),
        ("f(a=1)", lambda a=2: 0, "a has another default"),
        ("f(a=1)", lambda a: 0, "a has another default"),
        ("f(a)", lambda a, b: 0, "b is new and required"),
        ("f(a)", lambda a, *, b: 0, "b is new and required"),
        ("f(a)", _async, "changed between sync and async"),
        ("async f(a)", lambda a: 0, "changed between sync and async"),
        ("C.p", lambda self: 0, "is no longer a property"),
        ("T(a)", namedtuple("T", "a b", defaults=[0]), "no longer unpacks"),
        ("E: A='a'", enum.Enum("E", {"B": "b", "A": "a"}), None),
        ("E: A='a'", enum.Enum("E", {"A": "b"}), "lost A='a'"),
        ("E  # subclass of Exception", KeyError, None),
        ("E  # subclass of ValueError", KeyError, "is no longer a ValueError"),
        ("E  # subclass of KeyError", _Refusal, "args was removed"),
    ],
)
def test_the_compatibility_check(line, value, reason):
    found = list(api.breaks(line, value))
    assert found[0].startswith(reason) if reason else found == []


@pytest.mark.parametrize("name", MEMBERS)
def test_has_a_docstring_of_its_own(name):
    value = MEMBERS[name]
    assert value.__doc__
    assert not inspect.isclass(value) or not value.__doc__.startswith(f"{value.__name__}(")


def test_reference_page_has_every_name():
    listed = re.findall(r"^::: (\S+)$", (ROOT / "docs" / "api.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(dict(api.exports()))


def test_oldest_environment_pins_the_declared_lower_bounds():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"].values()
    declared = [*project["dependencies"], *(bound for extra in extras for bound in extra)]
    pinned = (ROOT / "tests" / "oldest.txt").read_text().splitlines()
    assert {bound.replace(">=", "==") for bound in declared} <= set(pinned)
