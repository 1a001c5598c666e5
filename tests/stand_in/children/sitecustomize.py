"""With this folder on PYTHONPATH, a process installs the stand-in when it imports torch."""

import importlib
import runpy
import sys
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]


def _install(torch):
    # If the stand-in's own package is what imports torch, the program will install it.
    if "tests.stand_in" not in sys.modules:
        sys.path.append(str(_PACKAGE.parents[1]))
        importlib.import_module("tests.stand_in").install()


# By path, because importing the package would import torch.
after_import = runpy.run_path(str(_PACKAGE / "imports.py"))["after_import"]
after_import("torch", _install)
# The stand-in can't patch a module that is half imported, so none of this package may be the first to import torch.
after_import("msa_core.kernels", lambda _: importlib.import_module("torch"))
