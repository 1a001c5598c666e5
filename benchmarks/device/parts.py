"""Runs one part in a process of its own, so that a hang or a fatal CUDA error costs only that part."""

import asyncio
import contextlib
import inspect
import json
import os
import signal
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path

from benchmarks.device.workload import ON_GPU, ON_STAND_IN, Figures
from msa_core.errors import describe


class PartFailed(Exception):
    pass


def run_part(name: str, on_stand_in: bool, seconds: float) -> Figures:
    """`name` is a module of this package that has `measure(workload)`."""
    with tempfile.TemporaryDirectory() as folder:
        outcome_file = Path(folder, "outcome.json")
        command = [sys.executable, "-m", __name__, name, "stand-in" if on_stand_in else "gpu", str(outcome_file)]
        # A part that is killed can't remove its temporary files, which may be a whole bank.
        environment = os.environ | {"TMPDIR": folder}
        root = Path(__file__).parents[2]
        with subprocess.Popen(command, stdout=sys.stderr, cwd=root, env=environment, process_group=0) as process:
            try:
                process.wait(seconds)
            except subprocess.TimeoutExpired:
                raise PartFailed(f"it took longer than {seconds:.0f} s") from None
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        if not outcome_file.exists():
            raise PartFailed(f"its process ended with status {process.returncode}")
        outcome = json.loads(outcome_file.read_text())
    if "error" in outcome:
        raise PartFailed(outcome["error"])
    return outcome["figures"]


def _measure(name: str, on_stand_in: bool) -> Figures:
    if on_stand_in and name != "host":
        import_module("tests.stand_in").install()
        import_module("torch").set_num_threads(1)  # The tensors are too small to share out.
    figures = import_module(f"benchmarks.device.{name}").measure(ON_STAND_IN if on_stand_in else ON_GPU)
    return asyncio.run(figures) if inspect.iscoroutine(figures) else figures


def _main(name: str, device: str, outcome_file: str) -> None:
    try:
        outcome = {"figures": _measure(name, on_stand_in=device == "stand-in")}
    except Exception as error:
        Path(outcome_file).write_text(json.dumps({"error": describe(error)}))
        raise
    Path(outcome_file).write_text(json.dumps(outcome))


if __name__ == "__main__":
    _main(*sys.argv[1:])
