import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from msa_core.kernels.library import usable_builds
from tests.support import tiny

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize("compiler", [False, pytest.param(True, marks=pytest.mark.long)])
def test_the_wheel_works_outside_the_checkout(compiler, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(
        ROOT, source, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "tests", "*.so")
    )
    variables = os.environ | ({} if compiler else {"CC": "no-such-compiler", "CXX": "no-such-compiler"})
    # By way of the source package, which must then hold all that the kernels need.
    command = [sys.executable, "-m", "build", *([] if compiler else ["--wheel"]), "--no-isolation", source]
    subprocess.run(command, env=variables, check=True, capture_output=True)
    [wheel] = source.glob("dist/*.whl")
    zipfile.ZipFile(wheel).extractall(site)
    assert bool([*site.rglob("*.so")]) == (compiler and bool(usable_builds()))
    page = Path("msa_server/http/page")
    assert {file.name for file in (site / page).iterdir()} == {file.name for file in (ROOT / page).iterdir()}

    # Adapting needs the packaged prose too. The script fails if any module came from the checkout.
    script = f"""
import sys
from msa_server.cli.app import main
try:
    main()
finally:
    ours = [m.__file__ for name, m in sys.modules.items() if name.startswith("msa_") or "_node." in name]
    assert not [file for file in ours if file.startswith({str(ROOT)!r}) and ".venv" not in file]
"""
    model = tiny.ordinary(tmp_path / "model").folder
    arguments = ["search", "--model", model, "--corpus", tiny.CORPUS_FILE, "--limit=1", tiny.CORPUS[27]]
    result = subprocess.run(
        [sys.executable, "-c", script, *arguments],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(site)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert "[27]" in result.stdout
