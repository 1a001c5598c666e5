"""A running `msa serve`."""

import contextlib
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

TINY = Path(__file__).parent.parent / "tests" / "data" / "tiny-msa" / "model"


class Served(NamedTuple):
    address: str
    pid: int


@contextlib.contextmanager
def serving(model: str, *flags: str) -> Iterator[Served]:
    with tempfile.TemporaryDirectory() as data:
        options = [
            f"--model={model}",
            f"--data={data}",
            "--grpc-port=0",
            "--no-http",
            "--device=cpu",
            "--dtype=float32",
            *flags,
        ]
        command = [sys.executable, "-m", "msa_server", "serve", *options]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            try:
                assert process.stderr
                address = next(line.split()[-1] for line in process.stderr if line.startswith("Serving gRPC"))
                yield Served(address, process.pid)
            finally:
                process.terminate()
