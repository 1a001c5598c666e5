"""Programs that some tests need. Without one they skip, except in CI."""

import os
import shutil
from pathlib import Path

import pytest

# Where .ci/run puts those that Debian lacks.
_TOOLS = Path(__file__).parents[2] / ".cache" / "tools" / "bin"


def program(*names):
    for name in names:
        if found := shutil.which(name) or shutil.which(name, path=_TOOLS):
            return found
    return (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{names[0]} isn't installed")
