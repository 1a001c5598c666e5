"""A running `msa serve`."""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

INT8 = "--weights=int8"
PROCESSES = ("--prefill=1", "--decode=1")
TINY = Path(__file__).parent.parent / "tests" / "data" / "tiny-msa" / "model"


class Served(NamedTuple):
    address: str
    pid: int


@contextlib.contextmanager
def serving(model: str, *flags: str, data: Path | None = None, checkout: Path | None = None) -> Iterator[Served]:
    """In float32, unless the flags round the weights. `checkout` has the code to run, if not this."""
    with tempfile.TemporaryDirectory() as temporary:
        options = [
            f"--model={model}",
            f"--data={data or temporary}",
            "--grpc-port=0",
            "--no-http",
            "--device=cpu",
            "--dtype=float32",
            *flags,
        ]
        command = [sys.executable, "-m", "msa_server", "serve", *options]
        variables = os.environ | ({"PYTHONPATH": str(checkout.resolve())} if checkout else {})  # For its nodes.
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, cwd=checkout, env=variables) as process:
            try:
                assert process.stderr
                address = next(line.split()[-1] for line in process.stderr if line.startswith("Serving gRPC"))
                yield Served(address, process.pid)
            finally:
                process.terminate()
