"""That the benchmark runs and delivers what was sent. It is no test of speed."""

import json
import subprocess
import sys

import pytest

from tests.support.transports import needs_nixl


@pytest.mark.long
@needs_nixl
def test_it_gives_a_figure_for_each_transport_and_baseline():
    command = [sys.executable, "-m", "benchmarks.transfer", "--tokens=200", "--turns=1", "--shuffled"]
    figures = json.loads(subprocess.run(command, capture_output=True, check=True, timeout=200).stdout)
    assert figures["bytes"] == 200 * 36 * 4096
    assert all(figures[name] > 0 for name in ("grpc", "shared", "nixl", "memcpy", "socket"))
