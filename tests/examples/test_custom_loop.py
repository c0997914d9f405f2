import shutil
import sys

from tests.support.process import ROOT, Process


def test_its_own_test_passes(program, tmp_path):
    program("kube-apiserver")
    folder = shutil.copytree(ROOT / "examples" / "custom_loop", tmp_path / "controller")
    with Process(sys.executable, "-m", "pytest", folder) as run:
        assert run.popen.wait() == 0
    assert run.saying("1 passed")
