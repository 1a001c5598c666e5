"""Builds each kind of node. Importing this imports torch."""

import contextlib
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from decode_node.service import DecodeNode
from memory_node.service import MemoryNode
from msa_core.checkpoint import Checkpoint
from msa_core.models.loader import Model, load_model
from msa_core.rpc.peers import Peers
from msa_core.runtime.tasks import running
from msa_core.runtime.worker import Worker
from msa_core.settings import NodeSettings
from msa_server.launcher.ranks import Ranks
from prefill_node.service import PrefillNode

# Of the memory that a decode node would take for its pool. Prompts need more room to work in.
_PREFILL_CACHE_SHARE = 0.5


class Host:
    """A process's nodes. They share one worker thread and one copy of the weights."""

    def __init__(self, settings: NodeSettings, peers: Peers, stack: contextlib.AsyncExitStack) -> None:
        self._settings = settings
        self._peers = peers
        self._stack = stack
        self._worker = stack.enter_context(contextlib.closing(Worker(settings.threads, settings.stall_seconds)))

    async def load(self, checkpoint: Checkpoint) -> Model:
        load: Callable[[Checkpoint, NodeSettings], Model] = load_model
        if self._settings.tp > 1:
            load = self._stack.enter_context(contextlib.closing(Ranks())).load
        return await self._worker.run(load, checkpoint, self._settings)

    def memory(self, data: Path, shard: int, settings: NodeSettings) -> MemoryNode:
        memory = MemoryNode(data, shard, settings, self._peers, self._worker)
        self._stack.push_async_callback(memory.close)
        return memory

    async def prefill(self, model: Model, cache_share: float = _PREFILL_CACHE_SHARE) -> PrefillNode:
        prefill = await self._worker.run(PrefillNode, model, self._settings, self._peers, self._worker, cache_share)
        await self._stack.enter_async_context(running(self._worker.tending(prefill.run())))
        return prefill

    async def decode(self, model: Model) -> DecodeNode:
        decode = await self._worker.run(DecodeNode, model, self._settings, self._peers, self._worker)
        await self._stack.enter_async_context(running(self._worker.tending(decode.engine.run())))
        return decode


@contextlib.asynccontextmanager
async def hosting(settings: NodeSettings, peers: Peers) -> AsyncIterator[Host]:
    async with contextlib.AsyncExitStack() as stack:
        yield Host(settings, peers, stack)
