"""The gateway: the public API over a catalog and a cluster."""

import asyncio
import contextlib
import logging
import os
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from msa_core.checkpoint import Checkpoint
from msa_core.checkpoint.fingerprint import Fingerprint
from msa_core.errors import MsaError
from msa_core.proto import api
from msa_core.rpc.peers import Peers
from msa_core.runtime.tasks import running
from msa_server.gateway.access.guard import Guard
from msa_server.gateway.access.keyring import KeyCalls
from msa_server.gateway.adapting.calls import RouterCalls
from msa_server.gateway.admission import Admission
from msa_server.gateway.answering.filtering import Filters
from msa_server.gateway.cache_calls import CacheCalls
from msa_server.gateway.catalog import banks, keys, topology
from msa_server.gateway.catalog.banks import Stage
from msa_server.gateway.catalog.database import Database
from msa_server.gateway.catalog.topology import State
from msa_server.gateway.cluster import Cluster
from msa_server.gateway.context import Context
from msa_server.gateway.dispatch import Dispatcher
from msa_server.gateway.documents import Documents
from msa_server.gateway.inference import Inference
from msa_server.gateway.routers import Routers
from msa_server.gateway.settings import GatewaySettings
from msa_server.gateway.shard_calls import ShardCalls
from msa_server.gateway.snapshots.calls import Snapshots
from msa_server.gateway.text.templates import Templates
from msa_server.gateway.text.tokenizer import Tokenizer
from msa_server.gateway.upkeep.indexer import BankState, Indexer
from msa_server.gateway.upkeep.keeper import Keeper
from msa_server.gateway.upkeep.presence import Presence
from msa_server.gateway.upkeep.warmer import Warmer
from msa_server.services import DEFAULT_BANK

log = logging.getLogger(__name__)

# The catalog serialises writes, so a longer queue only adds latency.
_MAX_WRITES = 128
_LAST_PURGE_SECONDS = 60


class Gateway(Inference, Documents, Snapshots, RouterCalls, ShardCalls, CacheCalls, KeyCalls):
    def __init__(self, context: Context, settings: GatewaySettings) -> None:
        super().__init__(context.catalog)
        self.requests = Admission("requests", settings.max_requests)
        self._writes = Admission("writes", _MAX_WRITES)
        self.address = "embedded"
        # Set while start-up work is left: a --corpus to load, or banks to reindex.
        self.starting = False
        # The bank that a chat answers from if it names none, and whether a --corpus fills it.
        self.default_bank = DEFAULT_BANK
        self.has_corpus = False
        self.draining = False
        # Set where they have no ports of their own for metrics.
        self.owns_nodes = False
        # Raises once nodes in this process can never serve again.
        self.nodes_failure: Callable[[], Coroutine[Any, Any, object]] = asyncio.Event().wait
        self.cluster = context.cluster
        self.context = context
        self._indexer = Indexer(context)
        self._keeper = Keeper(context, self._indexer)
        self.warmer = Warmer(context, self.keyring, settings.system_prompts)
        self._adding_shard = asyncio.Lock()

    @property
    def ready(self) -> bool:
        return not self.starting and not self.draining and self.cluster.gap() is None

    def guarded(self) -> Guard:
        """As its ports serve it."""
        return Guard(self, self.keyring, self.context.monitor)

    def bank_states(self) -> list[BankState]:
        return self._indexer.active()

    async def await_shards(self, name: str | None = None) -> None:
        """Until the shards hold what requests will read of that bank, or of all. Status tells of one that is stuck."""
        for bank in await self.context.catalog.read(banks.every):
            if bank.stage == Stage.SERVING and self.context.serves(bank) and name in (None, bank.name):
                with contextlib.suppress(MsaError):
                    await self._indexer.wait(bank, bank.visible_version)

    async def purge_before_stopping(self) -> None:
        try:
            await asyncio.wait_for(self._keeper.purge_all(), _LAST_PURGE_SECONDS)
        except (MsaError, TimeoutError):
            log.warning("not all that was deleted has been erased; `msa compact` or the next start does that")

    async def status(self, request: api.StatusRequest) -> api.StatusResponse:
        await self.cluster.probe()
        ready = self.ready  # Before the banks are read, so that `ready` never comes with a stale bank.
        return api.StatusResponse(
            ready=ready,
            model=self.context.checkpoint.name,
            nodes=[
                api.NodeStatus(role="gateway", address=self.address, pid=os.getpid(), healthy=True),
                *(member.status for member in self.cluster.members),
            ],
            shards=self._shard_statuses(),
            warnings=self.cluster.differences(),
            adapters=sorted(self.cluster.adapters()),
            banks=(await self.list_banks(api.ListBanksRequest())).banks,
        )

    @contextlib.asynccontextmanager
    async def background(self) -> AsyncIterator[None]:
        await self.cluster.probe()
        await self.keyring.refresh()
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(self.context.presence.leave)
            for loop in (
                self.context.catalog.watch,
                self.cluster.watch,
                self.keyring.watch,
                self.context.presence.run,
                self._indexer.rounds.run,
                self._keeper.rounds.run,
                self.warmer.rounds.run,
            ):
                await stack.enter_async_context(running(loop()))
            yield


async def shards_to_start(settings: GatewaySettings) -> list[int]:
    with contextlib.closing(Database(settings.catalog)) as catalog:
        shards = await catalog.write(topology.declare, settings.shards)
    return [shard for shard, record in shards.items() if record.state != State.DRAINED]


@contextlib.asynccontextmanager
async def open_gateway(
    checkpoint: Checkpoint, settings: GatewaySettings, peers: Peers, addresses: Sequence[str]
) -> AsyncIterator[Gateway]:
    """Refuses a catalog whose banks another model encoded, or that need more shards."""
    tokenizer = await asyncio.to_thread(Tokenizer, checkpoint)
    fingerprint = await asyncio.to_thread(Fingerprint.of, checkpoint)
    with contextlib.closing(Database(settings.catalog)) as catalog:
        for bank in await catalog.read(banks.every):
            if bank.stage == Stage.SERVING and not settings.other_models:
                banks.require_model(bank, fingerprint)
                fingerprint = replace(fingerprint, dtype=bank.fingerprint.dtype)
        await catalog.write(topology.declare, settings.shards)
        if settings.admin_key:
            await catalog.write(keys.install, settings.admin_key)

        cluster = Cluster(peers, addresses, fingerprint, partial(catalog.read, topology.read))
        eos = checkpoint.eos_token_ids.union([tokenizer.eos.id] if tokenizer.eos else [])
        parts = (
            Dispatcher(cluster, peers, catalog, settings),
            Presence(catalog),
            Filters(catalog),
            Routers(catalog),
        )
        context = Context(checkpoint, eos, tokenizer, Templates(tokenizer), catalog, cluster, *parts)
        gateway = Gateway(context, settings)
        async with gateway.background():
            yield gateway
