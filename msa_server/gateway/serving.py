"""All that a gateway needs to serve one model. While the model is being changed, it has two of these."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from msa_core.rpc.peers import Peers
from msa_core.runtime.tasks import all_of
from msa_server.gateway.access.keyring import Keyring
from msa_server.gateway.answering.run import Runs
from msa_server.gateway.answering.strategy import Strategies
from msa_server.gateway.answering.view import Views
from msa_server.gateway.banks.directory import BankDirectory
from msa_server.gateway.banks.encoders import EncoderPins
from msa_server.gateway.banks.filtering import Filters
from msa_server.gateway.banks.presence import Presence
from msa_server.gateway.catalog.database import Database
from msa_server.gateway.indexing.feeder import Feeder
from msa_server.gateway.indexing.indexer import Indexer
from msa_server.gateway.indexing.pipeline import Pipeline
from msa_server.gateway.indexing.replicas import Replicas
from msa_server.gateway.indexing.steps import Steps
from msa_server.gateway.maintenance.compactor import Compactor
from msa_server.gateway.maintenance.eraser import Eraser
from msa_server.gateway.maintenance.keeper import Keeper
from msa_server.gateway.maintenance.reindexing import Reindexer
from msa_server.gateway.maintenance.statuses import BankStatuses
from msa_server.gateway.maintenance.warmer import Warmer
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


@dataclass(frozen=True)
class Shared:
    """The parts of a gateway that are the same for every model."""

    settings: GatewaySettings
    catalog: Database
    peers: Peers
    keyring: Keyring
    presence: Presence
    filters: Filters
    # The requests under way, by caller.
    callers: Counter[str]


class Serving:
    def __init__(self, shared: Shared, model: ServedModel, cluster: Cluster) -> None:
        settings, catalog, presence = shared.settings, shared.catalog, shared.presence
        self.model = model
        self.cluster = cluster
        self._calls = 0
        self._unused = asyncio.Event()

        # Calls to the nodes.
        self.affinity = Affinity()
        attempts = partial(Attempts, cluster, self.affinity, settings)
        throttle = Throttle(cluster, shared.callers)
        self.nodes = nodes = Dispatcher(cluster, shared.peers, attempts, throttle)
        streams = DecodeStreams(cluster, Feeds(shared.peers), throttle, settings.split_tokens)
        self.generations = Generations(streams, attempts, settings.stream_tokens)

        # Answering.
        pins = EncoderPins(catalog, model.checkpoint, settings.encoders, shared.keyring.require_operator)
        self.directory = directory = BankDirectory(catalog, cluster, model.checkpoint, pins)
        self.strategies = Strategies(directory, Views(catalog, cluster, presence, model, shared.filters), nodes, model)
        self.runs = Runs(model, cluster, self.generations)

        # Indexing.
        replicas = Replicas(catalog, cluster, nodes)
        feeder = Feeder(catalog, nodes, directory, Pipeline(catalog, cluster, nodes, presence, model))
        self.indexer = indexer = Indexer(catalog, cluster, Steps(catalog, replicas, feeder, directory))

        # Maintenance.
        compactor = Compactor(cluster, nodes)
        self.eraser = Eraser(catalog, cluster, compactor)
        indexer.on_vanished = self.eraser.tell_again
        self.keeper = Keeper(catalog, cluster, directory, presence, model, indexer, compactor, self.eraser)
        prompts = settings.system_prompts
        self.warmer = Warmer(catalog, cluster, nodes, directory, self.strategies, shared.keyring, prompts)
        self.statuses = BankStatuses(catalog, directory, indexer, self.keeper)
        self.reindexer = Reindexer(catalog, directory, self.keeper)
        self.taker = SnapshotTaker(catalog, nodes, presence, replicas)
        self.restorer = Restorer(catalog, cluster, nodes, model, indexer)

    async def run(self) -> None:
        """Its background loops."""
        await all_of([self.cluster.watch(), self.indexer.run(), self.keeper.rounds.run(), self.warmer.rounds.run()])

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """For a call that may use it."""
        self._calls += 1
        self._unused.clear()
        try:
            yield
        finally:
            self._calls -= 1
            if not self._calls:
                self._unused.set()

    async def await_unused(self) -> None:
        if self._calls:
            await self._unused.wait()
