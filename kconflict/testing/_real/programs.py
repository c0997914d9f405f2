"""Find kube-apiserver and etcd, installing them from conda-forge once."""

import asyncio
import importlib.util
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_VERSION = "1.34"
_ETCD_VERSION = "3.4"
_USE_ASSETS = (
    "set KUBEBUILDER_ASSETS to a folder that has kube-apiserver and etcd, as in "
    '`export KUBEBUILDER_ASSETS="$(setup-envtest use -p path)"`.'
)


def find(program: str) -> Path:
    folder = Path(os.environ.get("KUBEBUILDER_ASSETS") or _installed() / "bin").absolute()
    if not os.access(folder / program, os.X_OK):
        raise RuntimeError(
            f"{folder} has no executable {program}. Leave KUBEBUILDER_ASSETS unset and install "
            f'"kconflict[testing]", or {_USE_ASSETS}'
        )
    return folder / program


def _installed() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute()
    prefix = cache / "kconflict" / f"control-plane-{_VERSION}"
    # Written last, so that an interrupted install is not taken for a whole one.
    if (prefix / ".complete").exists():
        return prefix
    if importlib.util.find_spec("rattler") is None:
        raise RuntimeError(
            "RealApiServer needs kube-apiserver and etcd. To have them installed, "
            f'pip install "kconflict[testing]". Or {_USE_ASSETS}'
        )
    try:
        _install_once(prefix)
    except Exception as error:
        raise RuntimeError(
            f"Could not install kube-apiserver and etcd from conda-forge into {prefix} ({error}). "
            "That is tested on Linux on x86-64, and untested on Apple Silicon. "
            f"Try again, or {_USE_ASSETS}"
        ) from error
    return prefix


def _install_once(prefix: Path) -> None:
    import fcntl  # Windows has none, and must still be able to import the fake.

    prefix.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{prefix}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if (prefix / ".complete").exists():
            return  # Another process installed it while it held the lock.
        shutil.rmtree(prefix, ignore_errors=True)
        # In a thread, as an async test has an event loop running in this one.
        with ThreadPoolExecutor(1) as pool:
            pool.submit(asyncio.run, _download(prefix)).result()
        (prefix / ".complete").touch()


async def _download(prefix: Path) -> None:
    import rattler

    downloads = prefix / "downloads"
    records = await rattler.solve(
        ["conda-forge"],
        [f"kubernetes-server={_VERSION}", f"etcd={_ETCD_VERSION}"],
        gateway=rattler.Gateway(downloads),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, prefix, cache_dir=downloads, show_progress=False)
    shutil.rmtree(downloads)
