"""What keeps the source readable."""

import ast
import collections
import re

from tests.support.process import ROOT

SOURCES = {path: ast.parse(path.read_text()) for path in (ROOT / "kconflict").rglob("*.py")}
NODES = [node for tree in SOURCES.values() for node in ast.walk(tree)]
CLASSES = [node for node in NODES if isinstance(node, ast.ClassDef)]


def test_no_two_classes_share_a_name():
    names = collections.Counter(node.name.lstrip("_") for node in CLASSES)
    assert [name for name, count in names.items() if count > 1] == []


def test_every_class_says_what_it_is_for():
    assert [node.name for node in CLASSES if not ast.get_docstring(node)] == []


def test_one_module_looks_at_the_stack():
    frames = re.compile(r"_getframe|_current_frames|\.f_(back|code|locals|globals)\b|\.tb_frame")
    assert [path.name for path in SOURCES if frames.search(path.read_text())] == ["_stack.py"]


def test_architecture_names_only_what_exists():
    page = (ROOT / "docs" / "architecture.md").read_text()
    walks = page[page.index("## One write") : page.index("## Glossary")]
    words = set(re.findall(r"\w+", "".join(path.read_text() + str(path) for path in SOURCES)))
    named = {
        word for code in re.findall(r"`([\w./]+)`", walks) for word in re.findall(r"\w+", code)
    }
    assert named - words == set()
