"""Starts the further ranks of a tensor-parallel node, and ends them all when one fails."""

import json
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from msa_core.checkpoint import Checkpoint
from msa_core.distributed.group import Group
from msa_core.distributed.partition import Partition
from msa_core.errors import Unavailable
from msa_core.models.loader import Model, load_model
from msa_core.settings import NodeSettings
from msa_server.launcher.processes import cores
from msa_server.launcher.supervision import read_report


class Ranks:
    def __init__(self, on_failure: Callable[[str], object]) -> None:
        self.processes: list[subprocess.Popen[bytes]] = []
        self._on_failure = on_failure
        # Holds the file through which the ranks find each other, which they need for as long as they run.
        self._folder = tempfile.TemporaryDirectory(prefix="msa-ranks-")

    def load(self, checkpoint: Checkpoint, settings: NodeSettings) -> Model:
        """All ranks load at once. They meet only when each has said that it is ready, so none waits for a dead one."""
        settings = replace(settings, threads=settings.threads or max(1, cores() // settings.tp))
        torch.set_num_threads(settings.threads or 1)
        meeting = str(Path(self._folder.name, "meeting"))
        job = {"folder": str(checkpoint.folder), "name": checkpoint.name, "settings": vars(settings)}
        for rank in range(1, settings.tp):
            self.processes.append(process := _spawn())
            _tell(process, json.dumps(job | {"rank": rank, "meeting": meeting}).encode() + b"\n")
        group = Group(Partition(0, settings.tp), [partial(_tell, process) for process in self.processes])
        group.on_failure = self._on_failure
        model = load_model(checkpoint, settings, group)
        for rank, process in enumerate(self.processes, 1):
            _await_ready(rank, process)
            threading.Thread(target=self._watch, args=(rank, process, group), name="msa-rank", daemon=True).start()
        for process in self.processes:
            _tell(process, b"\n")
        group.connect(meeting, model.decoder.device, settings.stall_seconds)
        return model

    def close(self) -> None:
        for process in self.processes:
            process.kill()  # A rank has nothing to save.
            process.wait()
        self._folder.cleanup()

    def _watch(self, rank: int, process: subprocess.Popen[bytes], group: Group) -> None:
        group.fail(f"its rank {rank} exited with status {process.wait()}")
        self.close()


def _spawn() -> subprocess.Popen[bytes]:
    command = [sys.executable, "-P", "-m", "msa_server.launcher.rank"]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, process_group=0)


def _tell(process: subprocess.Popen[bytes], line: bytes) -> None:
    assert process.stdin
    process.stdin.write(line)
    process.stdin.flush()


def _await_ready(rank: int, process: subprocess.Popen[bytes]) -> None:
    assert process.stdout
    with process.stdout:
        if any(read_report(line, "ready", f"rank {rank}") for line in process.stdout):
            return
    raise Unavailable(f"rank {rank} exited with status {process.wait()} while starting")
