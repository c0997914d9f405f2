"""The code in the README and the guides runs, and the quickstart does what it says."""

import re
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.support.objects import DEPLOYMENT, Thing
from tests.support.process import ROOT, Process

BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if BLOCK.search(page.read_text())
]
QUICKSTART = ROOT / "examples" / "quickstart.py"


def run(*command, **environment):
    with Process(sys.executable, *command, **environment) as process:
        code = process.popen.wait()
    return code, "\n".join(process.lines)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, plane, rest, tmp_path):
    """A page is one program. Its own assertions hold, and no expected error fails to happen."""
    web = Thing(rest, DEPLOYMENT, "default", "web").create()
    code = "\n".join(BLOCK.findall(page.read_text()))
    script = tmp_path / "page.py"
    script.write_text(
        re.sub(
            r"^( *)except ",
            r"\1    raise SystemExit('no error')\n\1except ",
            code,
            flags=re.MULTILINE,
        )
    )
    exit_code, output = run(script, KUBECONFIG=plane.kubeconfig)
    web.delete()
    assert exit_code == 0, output
    assert "never retried" not in output


def check_quickstart(code, output):
    assert code == 0, output
    count, retried, real, error = output.strip().splitlines()
    assert count.endswith("leave the count at 40")
    assert (retried, real) == (
        "A conflict that is logged and then retried shows nothing:",
        "A real failure is still an error:",
    )
    assert re.match(r"ERROR Could not create the counter: .* already exists", error)


def test_quickstart_on_the_fake_ignores_the_environments_cluster(relay):
    check_quickstart(*run(QUICKSTART, KUBECONFIG=relay.kubeconfig))
    assert not relay.requests


def test_quickstart_on_the_real_server_cleans_up(plane, rest):
    check_quickstart(*run(QUICKSTART, "--kubeconfig", plane.kubeconfig))
    assert "quickstart" not in str(rest.get("/api/v1/configmaps"))


def test_quickstart_says_what_is_wrong_with_a_kubeconfig(plane, tmp_path):
    for path in (tmp_path / "missing", plane.kubeconfig_nobody, ""):
        code, output = run(QUICKSTART, "--kubeconfig", path)
        assert code != 0
        assert "Traceback" not in output


def test_quickstart_outside_the_checkout_from_a_wheel(tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    site = tmp_path / "site"
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    assert (site / "kconflict" / "py.typed").exists()
    # Beside the script, the wheel's package comes before any installed one.
    check_quickstart(*run(shutil.copy(QUICKSTART, site)))
