"""Builds each kind of node. Importing this imports torch."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import NoReturn

from decode_node.handoff.pull import RemotePrefiller
from decode_node.service import DecodeNode
from decode_node.speculation.speculator import speculator_for
from memory_node.service import MemoryNode
from msa_core.checkpoint import Checkpoint
from msa_core.engine.builder import start_engine
from msa_core.engine.engine import Engine
from msa_core.errors import Unavailable
from msa_core.models.loader import Model, load_model
from msa_core.rpc.peers import Peers
from msa_core.runtime.device import pick_device
from msa_core.runtime.tasks import running
from msa_core.runtime.worker import Worker
from msa_core.settings import NodeSettings
from msa_core.transport.interface import TransportOptions
from msa_server.launcher.ranks import Ranks
from msa_server.launcher.site import Site
from prefill_node.routing.registry import Routers
from prefill_node.service import PrefillNode


class Host:
    """A process's nodes. They share one worker thread and one copy of the weights."""

    def __init__(
        self, settings: NodeSettings, peers: Peers, site: Site, worker: Worker, stack: contextlib.AsyncExitStack
    ) -> None:
        self._settings = settings
        self._peers = peers
        self._site = site
        self._transports = TransportOptions.of(settings, peers, site.is_loopback)
        self._worker = worker
        self._stack = stack

    def guest(self, settings: NodeSettings, stack: contextlib.AsyncExitStack) -> "Host":
        """For nodes on the same thread that end with `stack`, while the others go on."""
        return Host(settings, self._peers, self._site, self._worker, stack)

    async def load(self, checkpoint: Checkpoint) -> Model:
        load: Callable[[Checkpoint, NodeSettings], Model] = load_model
        if self._settings.tp * self._settings.pp > 1:
            load = self._stack.enter_context(contextlib.closing(Ranks(self._site, self._worker.fail))).load
        model = await self._worker.run(load, checkpoint, self._settings)
        self._worker.watch(model.decoder.device)
        return model

    def memory(self, data: Path, shard: int, settings: NodeSettings) -> MemoryNode:
        memory = MemoryNode(data, shard, settings, self._peers, self._transports, self._worker)
        self._stack.push_async_callback(memory.close)
        self._worker.watch(pick_device(settings.device))
        return memory

    async def prefill(self, model: Model) -> PrefillNode:
        routers = await self._worker.run(Routers, model)
        engine = await start_engine(model, self._settings, self._worker, prefills=True, decodes=False)
        return await self._prefill_node(engine, routers)

    async def decode(self, model: Model) -> DecodeNode:
        engine = await self._decoding_engine(model, prefills=False)
        return DecodeNode(engine, RemotePrefiller(engine, self._peers, self._transports), None)

    async def prefill_and_decode(self, model: Model, alone: bool = True) -> tuple[PrefillNode, DecodeNode]:
        """Both on one engine, so a prompt's KV is computed in the blocks that its answer goes on in.

        Unless they are `alone`, the gateway may have another node run a prompt.
        """
        routers = await self._worker.run(Routers, model)
        engine = await self._decoding_engine(model, prefills=True)
        prefill = await self._prefill_node(engine, routers)
        remote = None if alone else RemotePrefiller(engine, self._peers, self._transports)
        return prefill, DecodeNode(engine, remote, prefill.prefiller)

    async def failure(self) -> NoReturn:
        """Raises once its device, one of its ranks or an engine's loop has failed. The process should then exit."""
        loop = asyncio.get_running_loop()
        failed = asyncio.Event()
        self._worker.on_failure = lambda: loop.call_soon_threadsafe(failed.set)
        try:
            if not self._worker.failure:
                await failed.wait()
        finally:
            self._worker.on_failure = lambda: None
        raise Unavailable(f"the node has failed: {self._worker.failure}")

    async def _decoding_engine(self, model: Model, prefills: bool) -> Engine:
        speculator = await self._worker.run(speculator_for, model, self._settings)
        return await start_engine(
            model, self._settings, self._worker, prefills=prefills, decodes=True, speculator=speculator
        )

    async def _prefill_node(self, engine: Engine, routers: Routers) -> PrefillNode:
        prefill = PrefillNode(engine, routers, self._settings, self._peers, self._transports)
        await self._stack.enter_async_context(running(prefill.run()))
        self._stack.push_async_callback(prefill.flush)
        return prefill


@contextlib.asynccontextmanager
async def hosting(settings: NodeSettings, peers: Peers, site: Site | None = None) -> AsyncIterator[Host]:
    async with contextlib.AsyncExitStack() as stack:
        worker = stack.enter_context(contextlib.closing(Worker(settings.threads, settings.stall_seconds)))
        yield Host(settings, peers, site or Site(), worker, stack)
