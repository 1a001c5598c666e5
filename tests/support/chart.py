"""Renders the Helm chart."""

import json
import subprocess
from pathlib import Path

import yaml

from tests.support.programs import program

DEPLOY = Path(__file__).parents[2] / "deploy"
CHART = DEPLOY / "helm" / "msa-server"


def helm(*arguments, **values):
    given = [f"--set-json={name}={json.dumps(value)}" for name, value in values.items()]
    return subprocess.run([program("helm"), *map(str, arguments), *given], capture_output=True, text=True, timeout=100)


def render(*files, upgrade=False, chart=CHART, **values):
    flags = (f"--is-upgrade={upgrade}", *(f"--values={file}" for file in files))
    result = helm("template", "msa", chart, *flags, **values)
    assert result.returncode == 0, result.stderr
    return [manifest for manifest in yaml.safe_load_all(result.stdout) if manifest]


def of_kind(manifests, *kinds):
    return {manifest["metadata"]["name"]: manifest for manifest in manifests if manifest["kind"] in kinds}
