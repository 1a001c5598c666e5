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
from msa_core.errors import MsaError
from msa_core.proto import api
from msa_core.rpc.peers import Peers
from msa_core.runtime.precedence import Precedence
from msa_core.runtime.tasks import running
from msa_server.gateway.access.admission import Admission
from msa_server.gateway.access.guard import Guard
from msa_server.gateway.access.keyring import Keyring
from msa_server.gateway.access.ledger import Ledger
from msa_server.gateway.access.rates import Rates
from msa_server.gateway.api.banks import BankCalls
from msa_server.gateway.api.caches import CacheCalls
from msa_server.gateway.api.documents import DocumentCalls
from msa_server.gateway.api.encoding import EncodingCalls
from msa_server.gateway.api.inference import InferenceCalls
from msa_server.gateway.api.keys import KeyCalls
from msa_server.gateway.api.memories import MemoryCalls
from msa_server.gateway.api.models import ModelCalls
from msa_server.gateway.api.profiles import ProfileCalls
from msa_server.gateway.api.shards import ShardCalls, StartShard
from msa_server.gateway.api.snapshots import SnapshotCalls
from msa_server.gateway.banks.filtering import Filters
from msa_server.gateway.banks.presence import Presence
from msa_server.gateway.catalog import banks, keys, model_change, topology, twins
from msa_server.gateway.catalog.banks import Stage
from msa_server.gateway.catalog.database import Database
from msa_server.gateway.catalog.dialects import EVERYTHING
from msa_server.gateway.catalog.topology import State
from msa_server.gateway.changing.changer import Changer
from msa_server.gateway.changing.models import ModelNodes, ServedModels
from msa_server.gateway.changing.traffic import Traffic
from msa_server.gateway.maintenance.expirer import Expirer
from msa_server.gateway.monitoring import Monitor
from msa_server.gateway.nodes.cluster import Cluster
from msa_server.gateway.serving import Serving, Shared
from msa_server.gateway.settings import GatewaySettings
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
        model_nodes: ModelNodes | None,
    ) -> None:
        self.settings = settings
        self.catalog = catalog
        self.monitor = Monitor()
        self.keyring = Keyring(catalog)
        self.requests = Admission("requests", settings.max_requests)
        self._rates = Rates(catalog, self.keyring.every)
        self._ledger = Ledger(catalog, self.keyring.every)
        self._presence = Presence(catalog)
        filters = Filters(catalog)

        shared = Shared(settings, catalog, peers, self.keyring, self._presence, filters, self.requests.by_caller)
        self.models = models = ServedModels(shared, Serving(shared, model, cluster), model_nodes)
        self._changer = Changer(catalog, models)

        # Questions that wait for a token go before documents that wait to be split.
        questions = Precedence()
        documents = DocumentCalls(catalog, models, filters, Admission("writes", _MAX_WRITES), questions)
        self.put_documents = documents.put_documents
        self.get_document = documents.get_document
        self.list_documents = documents.list_documents
        self.delete_documents = documents.delete_documents
        self.put_corpus = documents.put_corpus
        self.corpus_sources = documents.corpus_sources

        memories = MemoryCalls(catalog, documents)
        self.remember = memories.remember

        traffic = Traffic(catalog, models)
        inference = InferenceCalls(models, traffic, memories, self.monitor, self._ledger, self.requests, questions)
        self.ask = inference.ask
        self.batch_ask = inference.batch_ask
        self.search = inference.search
        self.generate = inference.generate
        self.tokenize = inference.tokenize
        self.detokenize = inference.detokenize

        encoding = EncodingCalls(models, self._ledger, self.requests)
        self.embed = encoding.embed
        self.rerank = encoding.rerank

        whole_banks = BankCalls(catalog, models)
        self.create_bank = whole_banks.create_bank
        self.list_banks = whole_banks.list_banks
        self.delete_bank = whole_banks.delete_bank
        self.compact_bank = whole_banks.compact_bank
        self.reindex_bank = whole_banks.reindex_bank
        self._expirer = Expirer(catalog, models.wake, lambda name: self.delete_bank(api.DeleteBankRequest(name=name)))

        snapshots = SnapshotCalls(catalog, models, self._presence)
        self.snapshot_bank = snapshots.snapshot_bank
        self.restore_bank = snapshots.restore_bank

        self._shards = ShardCalls(catalog, models, start_shard)
        self.add_shard = self._shards.add_shard
        self.drain_shard = self._shards.drain_shard

        self.profile_node = ProfileCalls(models, peers).profile_node

        model_calls = ModelCalls(catalog, models, self._changer)
        self.get_models = model_calls.get_models
        self.add_model = model_calls.add_model
        self.shift_traffic = model_calls.shift_traffic
        self.retire_model = model_calls.retire_model
        self.cancel_model = model_calls.cancel_model

        caches = CacheCalls(models)
        self.get_cache_stats = caches.get_cache_stats
        self.reset_cache = caches.reset_cache
        self.evict_session = caches.evict_session

        key_calls = KeyCalls(catalog, self.keyring, self._ledger)
        self.create_key = key_calls.create_key
        self.list_keys = key_calls.list_keys
        self.update_key = key_calls.update_key
        self.rotate_key = key_calls.rotate_key
        self.delete_key = key_calls.delete_key
        self.export_accounts = key_calls.export_accounts
        self.import_accounts = key_calls.import_accounts
        self.list_usage = key_calls.list_usage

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
    def cluster(self) -> Cluster:
        """The current model's."""
        return self.models.current.cluster

    @property
    def ready(self) -> bool:
        return not self.starting and not self.draining and self.cluster.gap() is None

    def guarded(self) -> Guard:
        """The API behind key checks and rate limits."""
        return Guard(self, self.keyring, self._rates, self._ledger, self.monitor, self.settings.upload_seconds)

    def warnings(self) -> list[str]:
        """Of the nodes, and of a change of model."""
        found = [text for serving in self.models.all for text in serving.cluster.warnings()]
        if (new := self.models.next) and (gap := new.cluster.gap()):
            found.append(f"the next model can't answer: {gap}")
        if self.models.change and (trouble := self._changer.rounds.trouble.error):
            found.append(f"the change of model is stuck: {trouble}")
        return list(dict.fromkeys(found))

    async def await_shards(self, name: str | None = None) -> None:
        """Until the shards hold what requests will read of that bank, or of all. Status tells of one that is stuck."""
        with self.models.held():
            for bank in await self.catalog.read(banks.every):
                serving = self.models.holder_of(bank)
                if bank.stage == Stage.SERVING and serving and name in (None, bank.name):
                    with contextlib.suppress(MsaError):
                        await serving.indexer.wait(bank, bank.visible_version)

    async def purge_before_stopping(self) -> None:
        try:
            await asyncio.wait_for(self.models.current.keeper.purge_all(), _LAST_PURGE_SECONDS)
        except (MsaError, TimeoutError):
            log.warning("not all that was deleted has been erased; `msa compact` or the next start does that")

    async def status(self, request: api.StatusRequest) -> api.StatusResponse:
        models = self.models
        await models.probe()
        ready = self.ready  # Before the banks are read, so that `ready` never comes with a stale bank.
        return api.StatusResponse(
            ready=ready,
            model=models.current.model.checkpoint.name,
            next_model=models.next.model.checkpoint.name if models.next else "",
            nodes=[
                api.NodeStatus(role="gateway", address=self.address, pid=os.getpid(), healthy=True),
                *(member.status for member in models.members),
            ],
            shards=self._shards.statuses(),
            warnings=self.warnings() + self.catalog.warnings(),
            adapters=sorted(models.adapters()),
            banks=await models.current.statuses.of_all(),
        )

    @contextlib.asynccontextmanager
    async def background(self) -> AsyncIterator[None]:
        await self.keyring.refresh()
        async with contextlib.AsyncExitStack() as stack:
            await stack.enter_async_context(running(self.catalog.watch()))
            stack.push_async_callback(self._presence.leave)
            stack.push_async_callback(self._ledger.sync_if_possible)
            await self._ledger.sync_if_possible()
            await stack.enter_async_context(self.models.background())
            with self._changer.rounds.trouble.noting():  # The current model serves even if the next can't be opened.
                await self.models.refresh()
            for loop in (
                self.keyring.watch,
                self._rates.run,
                self._ledger.run,
                self._presence.run,
                self._changer.rounds.run,
                self._expirer.rounds.run,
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
    model_nodes: ModelNodes | None = None,
) -> AsyncIterator[Gateway]:
    """Refuses a catalog whose banks another model encoded, or that need more shards.

    Given a model that has been retired, a gateway whose nodes run elsewhere serves the one that took its place.
    """
    model = await asyncio.to_thread(ServedModel.load, checkpoint, settings.answer_prompt)
    fingerprint = model.fingerprint
    follows = not (model_nodes or settings.other_models)
    with contextlib.closing(Database(settings.catalog)) as catalog:
        if not settings.other_models:
            fingerprint = replace(fingerprint, dtype=await catalog.read(twins.require_servable, fingerprint, follows))
        if not follows:
            await catalog.write(EVERYTHING, model_change.forget_retirement, fingerprint)
        await catalog.write(EVERYTHING, topology.declare, settings.shards)
        if settings.admin_key:
            await catalog.write(keys.SCOPE, keys.install, settings.admin_key)
        if settings.keys is not None:
            await catalog.write(keys.SCOPE, keys.declare, settings.keys)

        cluster = Cluster(peers, addresses, fingerprint, partial(catalog.read, topology.read))
        gateway = Gateway(model, catalog, cluster, peers, settings, start_shard, model_nodes)
        async with gateway.background():
            yield gateway
