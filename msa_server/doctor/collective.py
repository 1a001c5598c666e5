"""Whether processes on several devices can exchange tensors, as the ranks of a tensor-parallel node do."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from msa_server.doctor.check import Failure

REMEDY = (
    "Only tensor parallelism needs this. Run again with NCCL_DEBUG=INFO; the usual cures are a larger /dev/shm "
    "in a container, and NCCL_P2P_DISABLE=1"
)
_POLL_SECONDS = 0.1
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def check_collective(devices: Sequence[torch.device], seconds: float = 120) -> str:
    """A rank that hangs can't be interrupted, so each is a process of its own."""
    variables = {"NCCL_SOCKET_IFNAME": _LOOPBACK, "GLOO_SOCKET_IFNAME": _LOOPBACK} | dict(os.environ)
    with tempfile.TemporaryDirectory(prefix="msa-doctor-") as folder, contextlib.ExitStack() as stack:
        logs = [Path(folder, f"rank-{rank}.log") for rank in range(len(devices))]
        ranks = []
        for rank, (device, log) in enumerate(zip(devices, logs, strict=True)):
            arguments = map(str, (Path(folder, "meeting"), rank, len(devices), device))
            command = [sys.executable, "-P", "-m", "msa_server.doctor.collective_rank", *arguments]
            output = stack.enter_context(log.open("w"))
            process = stack.enter_context(subprocess.Popen(command, env=variables, stdout=output, stderr=output))
            stack.callback(process.kill)
            ranks.append(process)
        if "NCCL_DEBUG" in variables:
            stack.callback(_show, logs)
        _await_ranks(ranks, logs, seconds)
    return f"a sum and a send arrive whole among {', '.join(map(str, devices))}"


def _await_ranks(ranks: Sequence[subprocess.Popen[bytes]], logs: Sequence[Path], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while True:
        statuses = [process.poll() for process in ranks]
        for rank, status in enumerate(statuses):
            if status:
                last_line = logs[rank].read_text(errors="replace").strip().rpartition("\n")[2]
                raise Failure(f"rank {rank} exited with status {status}: {last_line}. {REMEDY}")
        if None not in statuses:
            return
        if time.monotonic() > deadline:
            raise Failure(f"the ranks hadn't finished after {seconds:g} s. {REMEDY}")
        time.sleep(_POLL_SECONDS)


def _show(logs: Sequence[Path]) -> None:
    for log in logs:
        sys.stderr.write(log.read_text(errors="replace"))
