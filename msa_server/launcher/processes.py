"""A process per node, on loopback."""

import asyncio
import contextlib
import logging
import os
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterable
from contextvars import Context
from dataclasses import dataclass, replace
from itertools import chain, cycle
from pathlib import Path

from msa_core.checkpoint import Checkpoint
from msa_core.errors import Unavailable
from msa_core.runtime.spinning import BRIEF_SPINNING
from msa_core.runtime.tasks import all_of, cancel
from msa_core.settings import NodeSettings
from msa_server.launcher.layout import Layout, Nodes, Span, memory_folder
from msa_server.launcher.supervision import read_report

log = logging.getLogger(__name__)

_EXIT_SECONDS = 3
_STEADY_SECONDS, _LONGEST_PAUSE_SECONDS = 15.0, 30.0
# The gateway goes first. Made to queue for a core behind its nodes, it takes seconds to answer or refuse a call.
_NICENESS = 8


@dataclass(frozen=True)
class NodePlan:
    role: str
    arguments: list[str]
    settings: NodeSettings

    def command(self) -> list[str]:
        # -P keeps the working folder, which may hold anything, off the import path.
        return [sys.executable, "-P", "-m", "msa_server", "node", self.role, "--supervised", *self.arguments]

    def variables(self) -> dict[str, str]:
        """Unlike flags, they keep a URL's password out of the process list."""
        return {f"MSA_{name.upper()}": str(value) for name, value in vars(self.settings).items() if value is not None}


def plan(model: list[str], data: Path, settings: NodeSettings, layout: Layout, shards: list[int]) -> list[NodePlan]:
    """Deals out devices, prefill and decode first. Nodes share a device's memory, and a role's cores, evenly."""
    fewest = 0 if layout.mixed else 1
    counts = {"prefill": layout.prefill or fewest, "decode": layout.decode or fewest, "mixed": layout.mixed}
    nodes = [(role, model) for role, count in counts.items() for _ in range(count)]
    nodes += [("memory", arguments) for shard in shards for arguments in _replicas(data, layout, shard)]
    spans = {
        "prefill": layout.prefill_span,
        "decode": layout.decode_span,
        "mixed": layout.decode_span,
        "memory": Span(),
    }
    pack = cycle(layout.devices or [settings.device])
    hands = [[next(pack) for _ in range(spans[role].ranks)] for role, _ in nodes]
    sharing, peers = Counter(chain(*map(set, hands))), Counter(role for role, _ in nodes)
    plans = []
    for (role, arguments), hand in zip(nodes, hands, strict=True):
        # A role's only process keeps torch's default, which counts physical cores.
        processes = peers[role] * spans[role].ranks
        own = replace(
            settings,
            device=",".join(hand) if layout.devices else settings.device,
            memory_fraction=settings.memory_fraction / max(sharing[device] for device in hand),
            threads=settings.threads or (max(1, cores() // processes) if processes > 1 else None),
            **spans[role]._asdict(),
        )
        plans.append(NodePlan(role, arguments, own))
    return plans


def _replicas(data: Path, layout: Layout, shard: int) -> list[list[str]]:
    return [[f"--data={memory_folder(data, replica)}", f"--shard={shard}"] for replica in range(layout.replicas or 1)]


@contextlib.asynccontextmanager
async def node_processes(
    checkpoint: Checkpoint, data: Path, settings: NodeSettings, layout: Layout, shards: list[int]
) -> AsyncIterator[Nodes]:
    """Yields once all of them serve."""
    plans = plan(_flags_of(checkpoint), data, settings, layout, shards)
    memory = _Processes(layout)
    models = {checkpoint: _Processes(layout)}

    async def start_shard(shard: int) -> list[str]:
        return await memory.start(replace(plans[-1], arguments=flags) for flags in _replicas(data, layout, shard))

    async def start_model(model: Checkpoint) -> list[str]:
        """On the devices of the first model's nodes."""
        alike = [
            NodePlan(node.role, _flags_of(model), node.settings.for_another_model())
            for node in plans
            if node.role != "memory"
        ]
        models[model] = _Processes(layout)
        try:
            return await models[model].start(alike)
        except BaseException:
            await stop_model(model)
            raise

    async def stop_model(model: Checkpoint) -> list[str]:
        addresses = await models[model].stop() if model in models else []
        models.pop(model, None)
        return addresses

    try:
        started = await all_of(
            (memory if node.role == "memory" else models[checkpoint]).start([node]) for node in plans
        )
        yield Nodes(list(chain(*started)), start_shard, start_model, stop_model)
    finally:
        await all_of(group.stop() for group in (memory, *models.values()))


def _flags_of(checkpoint: Checkpoint) -> list[str]:
    return [f"--model={checkpoint.name}", *([f"--revision={checkpoint.revision}"] if checkpoint.revision else [])]


class _Processes:
    """Nodes that are kept alive until they are stopped together."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._addresses: list[str] = []
        self._processes: set[asyncio.subprocess.Process] = set()
        self._keepers: list[asyncio.Task[None]] = []

    async def start(self, nodes: Iterable[NodePlan]) -> list[str]:
        return await all_of(map(self._start, nodes))

    async def stop(self) -> list[str]:
        await cancel(*self._keepers)
        await all_of(map(_stop, self._processes))
        return self._addresses

    async def _start(self, node: NodePlan) -> str:
        address = await _address(node.role, process := await self._spawn(node))
        self._keepers.append(asyncio.create_task(self._keep_alive(node, process, address), context=Context()))
        self._addresses.append(address)
        return address

    async def _spawn(self, node: NodePlan, port: str = "0") -> asyncio.subprocess.Process:
        # The launcher's own flags, given as variables, aren't meant for its nodes.
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("MSA_") or k == "MSA_CACHE_DIR"}
        process = await asyncio.create_subprocess_exec(
            *node.command(),
            *self._layout.flags,
            f"--grpc-port={port}",
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            env=BRIEF_SPINNING | inherited | node.variables() | {"MSA_NODE_SECRET": self._layout.secret},
            # Ctrl-C is for the launcher, which then ends them. In a session of their own, Linux would ignore niceness.
            process_group=0,
        )
        self._processes.add(process)
        with contextlib.suppress(OSError):  # It may have exited already.
            os.setpriority(os.PRIO_PROCESS, process.pid, os.getpriority(os.PRIO_PROCESS, 0) + _NICENESS)
        return process

    async def _keep_alive(self, node: NodePlan, process: asyncio.subprocess.Process, address: str) -> None:
        """On the same port, so that it rejoins by itself. One that keeps dying is started ever more slowly."""
        pause = 0.0
        while True:
            began = time.monotonic()
            await process.wait()
            self._processes.discard(process)
            await _stop(process)
            pause = min(2 * pause + 0.25, _LONGEST_PAUSE_SECONDS) if time.monotonic() - began < _STEADY_SECONDS else 0.0
            log.warning(
                "the %s node %d exited with status %s, and is restarted", node.role, process.pid, process.returncode
            )
            await asyncio.sleep(pause)
            try:
                process = await self._spawn(node, address.rpartition(":")[2])
                await _address(node.role, process)
            except (Unavailable, OSError) as error:
                log.warning("%s", error)


async def _address(role: str, process: asyncio.subprocess.Process) -> str:
    assert process.stdout
    while line := await process.stdout.readline():
        if address := read_report(line, "address", f"a {role} node"):
            return address
    raise Unavailable(f"a {role} node exited with status {await process.wait()} while starting")


async def _stop(process: asyncio.subprocess.Process) -> None:
    assert process.stdin
    process.stdin.close()
    try:
        await asyncio.wait_for(process.wait(), _EXIT_SECONDS)
    except TimeoutError:
        process.kill()
        await process.wait()


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
