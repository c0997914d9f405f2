"""The architecture page keeps up with the source."""

import re

from tests.support.process import ROOT

SOURCES = list((ROOT / "kconflict").rglob("*.py"))


def test_architecture_names_only_what_exists():
    page = (ROOT / "docs" / "architecture.md").read_text()
    walks = page[page.index("## One write") : page.index("## Glossary")]
    words = set(re.findall(r"\w+", "".join(path.read_text() + str(path) for path in SOURCES)))
    named = {
        word for code in re.findall(r"`([\w./]+)`", walks) for word in re.findall(r"\w+", code)
    }
    assert named - words == set()
