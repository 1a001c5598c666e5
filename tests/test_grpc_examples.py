"""The plain gRPC clients in examples/grpc."""

import asyncio
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import tiny
from tests.support.cluster import listed, start_cluster
from tests.support.programs import program

ROOT = Path(__file__).parent.parent


def python_client(_):
    return [sys.executable, ROOT / "examples/grpc/ask.py"]


def node_client(scratch):
    shutil.copytree(ROOT / "proto", scratch / "proto")
    folder = shutil.copytree(ROOT / "examples/grpc", scratch / "examples/grpc")
    subprocess.run([program("npm"), "install", "--no-audit", "--silent"], cwd=folder, check=True, timeout=200)
    return [program("node"), folder / "ask.js"]


@pytest.mark.parametrize("client", [python_client, pytest.param(node_client, marks=pytest.mark.long)])
async def test_it_stores_a_document_and_cites_it(client, tmp_path):
    command = client(tmp_path)
    async with start_cluster(tmp_path / "data", tiny.ordinary(tmp_path / "model")) as cluster:
        output = await asyncio.to_thread(subprocess.check_output, [*command, cluster.address], text=True, timeout=100)
        assert output.endswith("Sources: tarn\n") and list(await listed(cluster.api, "bridges")) == ["tarn"]
