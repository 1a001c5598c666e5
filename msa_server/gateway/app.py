"""Builds a gateway's parts, gives each what it uses, and runs their background loops."""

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
from msa_core.runtime.precedence import Precedence
from msa_core.runtime.tasks import running
from msa_server.gateway.access.admission import Admission
from msa_server.gateway.access.guard import Guard
from msa_server.gateway.access.keyring import Keyring
from msa_server.gateway.access.rates import Rates
from msa_server.gateway.answering.run import Runs
from msa_server.gateway.answering.strategy import Strategies
from msa_server.gateway.answering.view import Views
from msa_server.gateway.api.banks import BankCalls
from msa_server.gateway.api.caches import CacheCalls
from msa_server.gateway.api.documents import DocumentCalls
from msa_server.gateway.api.inference import InferenceCalls
from msa_server.gateway.api.keys import KeyCalls
from msa_server.gateway.api.profiles import ProfileCalls
from msa_server.gateway.api.shards import ShardCalls, StartShard
from msa_server.gateway.api.snapshots import SnapshotCalls
from msa_server.gateway.banks.directory import BankDirectory
from msa_server.gateway.banks.encoders import EncoderPins
from msa_server.gateway.banks.filtering import Filters
from msa_server.gateway.banks.presence import Presence
from msa_server.gateway.catalog import banks, keys, topology
from msa_server.gateway.catalog.banks import Stage
from msa_server.gateway.catalog.database import Database
from msa_server.gateway.catalog.dialects import EVERYTHING
from msa_server.gateway.catalog.topology import State
from msa_server.gateway.indexing.feeder import Feeder
from msa_server.gateway.indexing.indexer import Indexer
from msa_server.gateway.indexing.pipeline import Pipeline
from msa_server.gateway.indexing.replicas import Replicas
from msa_server.gateway.indexing.steps import BankState, Steps
from msa_server.gateway.maintenance.compactor import Compactor
from msa_server.gateway.maintenance.eraser import Eraser
from msa_server.gateway.maintenance.keeper import Keeper
from msa_server.gateway.maintenance.reindexing import Reindexer
from msa_server.gateway.maintenance.statuses import BankStatuses
from msa_server.gateway.maintenance.warmer import Warmer
from msa_server.gateway.monitoring import Monitor
from msa_server.gateway.nodes.affinity import Affinity
from msa_server.gateway.nodes.attempts import Attempts
from msa_server.gateway.nodes.cluster import Cluster
from msa_server.gateway.nodes.decode_stream import DecodeStreams
from msa_server.gateway.nodes.dispatch import Dispatcher
from msa_server.gateway.nodes.feeds import Feeds
from msa_server.gateway.nodes.generation import Generations
from msa_server.gateway.nodes.throttle import Throttle
from msa_server.gateway.settings import GatewaySettings
from msa_server.gateway.snapshots.restoring import Restorer
from msa_server.gateway.snapshots.taking import SnapshotTaker
from msa_server.gateway.text.model import ServedModel
from msa_server.services import DEFAULT_BANK

log = logging.getLogger(__name__)

# The catalog serialises a bank's writes, so a longer queue only adds latency.
_MAX_WRITES = 128
_LAST_PURGE_SECONDS = 60


class Gateway:
    """Has each call of the public API, and the state of the process that serves them."""

    def __init__(
        self,
        model: ServedModel,
        catalog: Database,
        cluster: Cluster,
        peers: Peers,
        settings: GatewaySettings,
        start_shard: StartShard | None,
    ) -> None:
        self.model = model
        self.catalog = catalog
        self.cluster = cluster
        self.monitor = Monitor()
        self.keyring = Keyring(catalog)
        self.upload_seconds = settings.upload_seconds
        self._rates = Rates(catalog, self.keyring.every)
        self.requests = Admission("requests", settings.max_requests)

        # Calls to the nodes.
        affinity = Affinity()
        attempts = partial(Attempts, cluster, affinity, settings)
        throttle = Throttle(cluster, self.requests.by_caller)
        self.nodes = nodes = Dispatcher(cluster, peers, attempts, throttle)
        streams = DecodeStreams(cluster, Feeds(peers), throttle, settings.split_tokens)
        self.generations = Generations(streams, attempts, settings.stream_tokens)

        # What is known of banks.
        pins = EncoderPins(catalog, model.checkpoint, settings.encoders, self.keyring.require_operator)
        self._directory = directory = BankDirectory(catalog, cluster, model.checkpoint, pins)
        self.presence = presence = Presence(catalog)
        filters = Filters(catalog)

        # Answering. Questions that wait for a token go before documents that wait to be split.
        questions = Precedence()
        views = Views(catalog, cluster, presence, model, filters)
        self.strategies = strategies = Strategies(directory, views, nodes, model)
        runs = Runs(model, cluster, self.generations)

        # Indexing.
        replicas = Replicas(catalog, cluster, nodes)
        feeder = Feeder(catalog, nodes, directory, Pipeline(catalog, cluster, nodes, presence, model))
        self._indexer = indexer = Indexer(catalog, cluster, Steps(catalog, replicas, feeder, directory))

        # Maintenance.
        compactor = Compactor(cluster, nodes)
        eraser = Eraser(catalog, cluster, compactor)
        indexer.on_vanished = eraser.tell_again
        self._keeper = keeper = Keeper(catalog, cluster, directory, presence, model, indexer, compactor, eraser)
        self.warmer = Warmer(catalog, cluster, nodes, directory, strategies, self.keyring, settings.system_prompts)
        self._statuses = statuses = BankStatuses(catalog, directory, indexer, keeper)
        reindexer = Reindexer(catalog, directory, keeper)
        taker = SnapshotTaker(catalog, nodes, presence, replicas)
        restorer = Restorer(catalog, cluster, nodes, model, indexer)

        inference = InferenceCalls(model, strategies, runs, self.monitor, self.requests, questions)
        self.ask = inference.ask
        self.batch_ask = inference.batch_ask
        self.search = inference.search
        self.generate = inference.generate

        documents = DocumentCalls(
            catalog, directory, model, filters, indexer, Admission("writes", _MAX_WRITES), questions
        )
        self.put_documents = documents.put_documents
        self.get_document = documents.get_document
        self.list_documents = documents.list_documents
        self.delete_documents = documents.delete_documents
        self.put_corpus = documents.put_corpus
        self.corpus_sources = documents.corpus_sources

        whole_banks = BankCalls(catalog, directory, model, statuses, indexer, keeper, eraser, reindexer)
        self.create_bank = whole_banks.create_bank
        self.list_banks = whole_banks.list_banks
        self.delete_bank = whole_banks.delete_bank
        self.compact_bank = whole_banks.compact_bank
        self.reindex_bank = whole_banks.reindex_bank

        snapshots = SnapshotCalls(catalog, directory, presence, model, statuses, keeper, eraser, taker, restorer)
        self.snapshot_bank = snapshots.snapshot_bank
        self.restore_bank = snapshots.restore_bank

        self._shards = ShardCalls(catalog, cluster, keeper, start_shard)
        self.add_shard = self._shards.add_shard
        self.drain_shard = self._shards.drain_shard

        self.profile_node = ProfileCalls(cluster, peers).profile_node

        caches = CacheCalls(cluster, nodes, affinity)
        self.get_cache_stats = caches.get_cache_stats
        self.reset_cache = caches.reset_cache
        self.evict_session = caches.evict_session

        key_calls = KeyCalls(catalog, self.keyring)
        self.create_key = key_calls.create_key
        self.list_keys = key_calls.list_keys
        self.delete_key = key_calls.delete_key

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

    @property
    def ready(self) -> bool:
        return not self.starting and not self.draining and self.cluster.gap() is None

    def guarded(self) -> Guard:
        """The API behind key checks and rate limits."""
        return Guard(self, self.keyring, self._rates, self.monitor, self.upload_seconds)

    def bank_states(self) -> list[BankState]:
        return self._indexer.active()

    async def await_shards(self, name: str | None = None) -> None:
        """Until the shards hold what requests will read of that bank, or of all. Status tells of one that is stuck."""
        for bank in await self.catalog.read(banks.every):
            if bank.stage == Stage.SERVING and self._directory.serves(bank) and name in (None, bank.name):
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
            model=self.model.checkpoint.name,
            nodes=[
                api.NodeStatus(role="gateway", address=self.address, pid=os.getpid(), healthy=True),
                *(member.status for member in self.cluster.members),
            ],
            shards=self._shards.statuses(),
            warnings=self.cluster.warnings() + self.catalog.warnings(),
            adapters=sorted(self.cluster.adapters()),
            banks=await self._statuses.of_all(),
        )

    @contextlib.asynccontextmanager
    async def background(self) -> AsyncIterator[None]:
        await self.cluster.probe()
        await self.keyring.refresh()
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(self.presence.leave)
            for loop in (
                self.catalog.watch,
                self.cluster.watch,
                self.keyring.watch,
                self._rates.run,
                self.presence.run,
                self._indexer.run,
                self._keeper.rounds.run,
                self.warmer.rounds.run,
            ):
                await stack.enter_async_context(running(loop()))
            yield


async def shards_to_start(settings: GatewaySettings) -> list[int]:
    with contextlib.closing(Database(settings.catalog)) as catalog:
        shards = await catalog.write(EVERYTHING, topology.declare, settings.shards)
    return [shard for shard, record in shards.items() if record.state != State.DRAINED]


@contextlib.asynccontextmanager
async def open_gateway(
    checkpoint: Checkpoint,
    settings: GatewaySettings,
    peers: Peers,
    addresses: Sequence[str],
    start_shard: StartShard | None = None,
) -> AsyncIterator[Gateway]:
    """Refuses a catalog whose banks another model encoded, or that need more shards."""
    model = await asyncio.to_thread(ServedModel.load, checkpoint)
    fingerprint = await asyncio.to_thread(Fingerprint.of, checkpoint)
    with contextlib.closing(Database(settings.catalog)) as catalog:
        for bank in await catalog.read(banks.every):
            if bank.stage == Stage.SERVING and not settings.other_models:
                banks.require_model(bank, fingerprint)
                fingerprint = replace(fingerprint, dtype=bank.fingerprint.dtype)
        await catalog.write(EVERYTHING, topology.declare, settings.shards)
        if settings.admin_key:
            await catalog.write(keys.SCOPE, keys.install, settings.admin_key)

        cluster = Cluster(peers, addresses, fingerprint, partial(catalog.read, topology.read))
        gateway = Gateway(model, catalog, cluster, peers, settings, start_shard)
        async with gateway.background():
            yield gateway
