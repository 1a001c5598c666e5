"""The proto files, under buf."""

import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.programs import program

ROOT = Path(__file__).parent.parent
BASELINE = ROOT / "proto" / "baseline.binpb"


def buf(*arguments, folder=ROOT):
    return subprocess.run([program("buf"), *arguments], cwd=folder, capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize("check", [["lint"], ["breaking", "--against", BASELINE]], ids=["lint", "breaking"])
def test_they_pass(check):
    result = buf(*check)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_baseline_has_all_that_they_have():
    result = buf("breaking", BASELINE, "--against", ".")
    assert result.returncode == 0, f"run `make proto`: {result.stdout}{result.stderr}"


def test_a_renumbered_field_is_a_break(tmp_path):
    shutil.copytree(ROOT / "proto", tmp_path / "proto")
    shutil.copy(ROOT / "buf.yaml", tmp_path)
    changed = tmp_path / "proto" / "msa" / "v1" / "api.proto"
    changed.write_text(changed.read_text().replace("bool explain = 13;", "bool explain = 99;"))
    assert '"explain"' in buf("breaking", "--against", BASELINE, folder=tmp_path).stdout
