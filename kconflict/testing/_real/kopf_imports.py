"""Import an operator anew for each `run_kopf` block."""

import os
import sys
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

import kopf

from kconflict._kopf.handlers import handlers_in
from kconflict.testing._client_config import replace
from kconflict.testing._handlers import package_of_handler
from kconflict.testing._real.mocks import Mocks

_NEVER_IMPORTED_ANEW = {"__main__", "kconflict", "kopf", *sys.stdlib_module_names}


def import_anew(
    undo: ExitStack, files: list[Path], modules: Iterable[str], registry: kopf.OperatorRegistry
) -> Mocks:
    """Have each run import the operator's modules itself, as that registers their handlers.

    Each new module gets the mocks that are on the copy that the test has imported.
    """
    named = set(map(package_of, modules)) - _NEVER_IMPORTED_ANEW
    earlier = named | _packages_with_handlers(kopf.get_default_registry())
    # A stand-in that a test has put into sys.modules has no spec, and stays.
    hidden = {
        name: sys.modules.pop(name)
        for name, module in sys.modules.copy().items()
        if package_of(name) in earlier and getattr(module, "__spec__", None)
    }
    # kopf runs a file under a name of its own, even if the test has imported that file.
    stems = {file.stem for file in files}
    scripts = {
        name: one for name, one in sys.modules.copy().items() if name.split(".")[-1] in stems
    }
    present = set(sys.modules)

    def forget() -> None:
        packages = earlier | _packages_with_handlers(registry)
        for name in sys.modules.keys() - present:
            if package_of(name) in packages or any(_is_in(name, file.parent) for file in files):
                del sys.modules[name]
                parent, _, last = name.rpartition(".")
                if parent in present:  # `from parent import last` would find it there.
                    vars(sys.modules[parent]).pop(last, None)
        sys.modules.update(hidden)

    undo.callback(forget)
    # A module is looked for in the current folder too, as with `python -m`.
    replace(undo, sys, "path", [*sys.path, *([os.getcwd()] if named else [])])
    mocks = Mocks(hidden | scripts)
    mocks.apply_at_import(undo)
    return mocks


def _is_in(name: str, folder: Path) -> bool:
    path = folder / package_of(name)
    file = Path(getattr(sys.modules[name], "__file__", None) or "")
    is_there = file.is_relative_to(path) or file == path.with_suffix(".py")
    return is_there and package_of(name) not in _NEVER_IMPORTED_ANEW


def _packages_with_handlers(registry: kopf.OperatorRegistry) -> set[str]:
    return set(filter(None, map(package_of_handler, handlers_in(registry)))) - _NEVER_IMPORTED_ANEW


def package_of(module: str) -> str:
    return module.partition(".")[0]
