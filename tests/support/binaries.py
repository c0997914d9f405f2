"""Find kube-apiserver, kube-scheduler and etcd, installing them from conda-forge once."""

import asyncio
import os
from pathlib import Path

PACKAGES = ["kubernetes-server=1.34", "etcd"]
HELP = (
    "Set KUBEBUILDER_ASSETS to a folder with kube-apiserver, kube-scheduler and etcd. Without it "
    "they are installed from conda-forge, which has them for Linux on x86-64."
)


class Unavailable(Exception):
    pass


def find(program):
    folder = Path(os.environ.get("KUBEBUILDER_ASSETS") or _installed())
    if not (folder / program).is_file():
        raise Unavailable(f"{folder} has no {program}. {HELP}")
    return str(folder / program)


def _installed():
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    prefix = cache / "kconflict" / "control-plane-1.34"
    # Written last, so that an interrupted install is not taken for a whole one.
    done = prefix / ".complete"
    if not done.exists():
        try:
            asyncio.run(_install(prefix))
        except Exception as error:
            raise Unavailable(f"Could not install a control plane ({error}). {HELP}") from error
        done.touch()
    return prefix / "bin"


async def _install(prefix):
    import rattler

    records = await rattler.solve(
        ["conda-forge"], PACKAGES, virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(records, prefix, show_progress=False)
