import shutil
import sys

from tests.support.process import ROOT, Process


def test_its_own_tests_pass_and_leave_the_users_cluster_alone(program, fake, tmp_path):
    """In a process of its own, as the operator configures structlog for good."""
    program("kube-apiserver")
    folder = shutil.copytree(ROOT / "examples" / "kopf_operator", tmp_path / "operator")
    with Process(sys.executable, "-m", "pytest", folder, KUBECONFIG=fake.kubeconfig) as run:
        assert run.popen.wait() == 0
    assert run.saying("3 passed")
    assert fake.requests == []
