"""The first rank's side of a node of several: meets the others, having started them if nobody else has."""

import json
import secrets
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from msa_core.checkpoint import Checkpoint
from msa_core.checkpoint.config import DecoderConfig
from msa_core.distributed.group import Group
from msa_core.distributed.meeting import LOOPBACK, Meeting
from msa_core.distributed.mesh import Mesh
from msa_core.errors import Mismatch, Unavailable
from msa_core.models.loader import Model, load_model
from msa_core.runtime.device import pick_devices
from msa_core.settings import NodeSettings
from msa_server.launcher.lines import Line, answer_all
from msa_server.launcher.processes import cores
from msa_server.launcher.rank import file_store, traits
from msa_server.launcher.site import Site
from msa_server.launcher.torchrun import MEETING_SECONDS


class Ranks:
    def __init__(self, site: Site, on_failure: Callable[[str], object]) -> None:
        self._site = site
        self._on_failure = on_failure
        self._processes: list[subprocess.Popen[bytes]] = []
        self._lines: list[Line] = []
        self._closed = False
        self._connected = False
        # Holds the file through which the ranks that it starts find each other. They need it for as long as they run.
        self._folder = tempfile.TemporaryDirectory(prefix="msa-ranks-")

    def load(self, checkpoint: Checkpoint, settings: NodeSettings) -> Model:
        """All ranks load at once. They connect only when each is ready, so that none waits for a dead one."""
        mesh = Mesh.of(DecoderConfig.of(checkpoint), settings)
        if world := self._site.world:
            meeting = Meeting(world.open_store(), 0, mesh.size, world.own_host(), self._site.ranks_secret)
            device = pick_devices(settings.device, world.local_size)[world.local_rank]
        else:
            settings = replace(settings, threads=settings.threads or max(1, cores() // mesh.size))
            torch.set_num_threads(settings.threads or 1)
            device, *others = pick_devices(settings.device, mesh.size)
            meeting = self._spawn(checkpoint, settings, others)
        deadline = time.monotonic() + MEETING_SECONDS
        self._lines = answer_all(meeting, lambda missing: self._require_coming(missing, deadline))

        group = Group(mesh, 0, [line.write for line in self._lines])
        group.on_failure = self._on_failure
        model = load_model(checkpoint, replace(settings, device=str(device)), group)
        for rank, line in enumerate(self._lines, 1):
            group.addresses[rank] = _await_ready(rank, line, traits(model))
        for rank, line in enumerate(self._lines, 1):
            threading.Thread(target=self._listen, args=(rank, line, group), name="msa-rank", daemon=True).start()
            line.say("connect")
        group.connect(meeting, device, settings.stall_seconds)
        self._connected = True
        return model

    def close(self) -> None:
        self._closed = True
        self._hang_up()
        for process in self._processes:
            process.kill()  # A rank has nothing to save.
            process.wait()
        self._folder.cleanup()

    def _spawn(self, checkpoint: Checkpoint, settings: NodeSettings, devices: list[torch.device]) -> Meeting:
        site = self._site
        path = str(Path(self._folder.name, "meeting"))
        meeting = Meeting(file_store(path), 0, 1 + len(devices), LOOPBACK, secrets.token_hex())
        job = {
            "checkpoint": [str(checkpoint.folder), checkpoint.name],
            "site": [site.host, site.tls and [str(file) for file in vars(site.tls.files).values()], site.secret],
            "meeting": [path, meeting.size, meeting.secret],
        }
        for rank, device in enumerate(devices, 1):
            command = [sys.executable, "-P", "-m", "msa_server.launcher.rank"]
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, process_group=0)
            self._processes.append(process)
            own = job | {"rank": rank, "settings": vars(replace(settings, device=str(device)))}
            assert process.stdin
            process.stdin.write(json.dumps(own).encode() + b"\n")
            process.stdin.flush()
        return meeting

    def _require_coming(self, missing: list[int], deadline: float) -> None:
        for rank, process in enumerate(self._processes, 1):
            if rank in missing and process.poll() is not None:
                raise Unavailable(f"rank {rank} exited with status {process.returncode} while starting")
        if self._closed or time.monotonic() > deadline:
            raise Unavailable(f"rank {missing[0]} hasn't come in {MEETING_SECONDS} s")

    def _listen(self, rank: int, line: Line, group: Group) -> None:
        for report in line.hear():
            group.on_report(report)
        group.fail(f"its rank {rank} has gone")
        self._hang_up()  # The others may be waiting for it.

    def _hang_up(self) -> None:
        for line in self._lines:
            line.hang_up("stop" if self._closed and self._connected else "fail")


def _await_ready(rank: int, line: Line, own: list[list[str]]) -> str:
    """Returns where it serves its KV."""
    words: list[Any] = next(line.hear(), ["error", "it has exited"])
    if words[0] == "error":
        raise Unavailable(f"rank {rank} can't start: {words[1]}")
    _, address, theirs = words
    for (name, expected), (_, found) in zip(own, theirs, strict=True):
        if found != expected:
            raise Mismatch(f"rank {rank} differs from rank 0 in its {name}: {found} against {expected}")
    return str(address)
