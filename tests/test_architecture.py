"""The architecture page keeps up with the source."""

import re
import tomllib

from tests.support.process import ROOT

PAGE = (ROOT / "docs" / "architecture.md").read_text()
PACKAGE = ROOT / "kconflict"
SOURCES = [*PACKAGE.rglob("*.py"), ROOT / "_kconflict_pytest.py"]
QUOTED = re.findall(r"`([^`]+)`", PAGE)


def test_architecture_names_only_what_exists():
    source = " ".join(f"{path.read_text()} {path.relative_to(ROOT)}" for path in SOURCES)
    named = set(re.findall(r"\w+", " ".join(QUOTED)))
    assert named
    assert named - set(re.findall(r"\w+", source)) == set()


def test_architecture_gives_only_paths_that_exist():
    paths = [code for code in QUOTED if code.endswith(".py") or re.match(r"\w+/\w", code)]
    assert paths
    assert [path for path in paths if not any(PACKAGE.rglob(path))] == []


def test_architecture_has_the_layers_in_the_order_that_is_enforced():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    layers = settings["tool"]["importlinter"]["contracts"][0]["layers"]
    section = PAGE.partition("## The layers")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)
    shown = [set(re.findall(r"`(\w+)`", layer)) for row in rows for layer in row.split("then")]
    assert shown == [set(layer.split(" | ")) for layer in layers]
