"""The gateway: the public API over a catalog and a cluster."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from pathlib import Path

from msa_core.checkpoint import Checkpoint
from msa_core.errors import Mismatch, quoted
from msa_core.fingerprint import Fingerprint
from msa_core.proto import api
from msa_core.rpc.peers import Peers
from msa_core.tasks import running
from msa_server.gateway.catalog import banks
from msa_server.gateway.catalog.database import Database
from msa_server.gateway.cluster import Cluster
from msa_server.gateway.context import Context
from msa_server.gateway.dispatch import Dispatcher
from msa_server.gateway.documents import Documents
from msa_server.gateway.indexer import Indexer
from msa_server.gateway.inference import Inference
from msa_server.gateway.text.templates import Templates
from msa_server.gateway.text.tokenizer import Tokenizer

CATALOG_FILE = "catalog.sqlite"


class Gateway(Inference, Documents):
    def __init__(self, context: Context) -> None:
        self.address = "embedded"
        # Set by whoever has a --corpus to load.
        self.awaits_corpus = False
        self.cluster = context.cluster
        self.context = context
        self._indexer = Indexer(context)

    @property
    def ready(self) -> bool:
        return not self.awaits_corpus and self.cluster.gap() is None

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
            banks=(await self.list_banks(api.ListBanksRequest())).banks,
        )

    @contextlib.asynccontextmanager
    async def background(self) -> AsyncIterator[None]:
        await self.cluster.probe()
        async with running(self.cluster.watch()), running(self._indexer.run()):
            yield


async def stored_shard_count(data: Path) -> int:
    """The fewest shards that can serve the banks in a data folder."""
    with contextlib.closing(Database(data / CATALOG_FILE)) as catalog:
        return max((bank.shard_count for bank in await catalog.read(banks.every)), default=1)


@contextlib.asynccontextmanager
async def open_gateway(
    checkpoint: Checkpoint, data: Path, peers: Peers, addresses: Sequence[str], shard_count: int
) -> AsyncIterator[Gateway]:
    """Refuses a catalog whose banks another model encoded, or that need more shards."""
    tokenizer = await asyncio.to_thread(Tokenizer, checkpoint)
    fingerprint = await asyncio.to_thread(Fingerprint.of, checkpoint)
    with contextlib.closing(Database(data / CATALOG_FILE)) as catalog:
        for bank in await catalog.read(banks.every):
            name = f"the bank {quoted(bank.name)} in {data}"
            bank.fingerprint.require(fingerprint, name, "this model")
            fingerprint = replace(fingerprint, dtype=bank.fingerprint.dtype)
            if bank.shard_count > shard_count:
                raise Mismatch(f"{name} is spread over {bank.shard_count} shards, and the cluster has {shard_count}")

        cluster = Cluster(peers, addresses, shard_count, fingerprint)
        eos = checkpoint.eos_token_ids.union([tokenizer.eos.id] if tokenizer.eos else [])
        nodes = Dispatcher(cluster, peers, catalog)
        gateway = Gateway(Context(checkpoint, eos, tokenizer, Templates(tokenizer), catalog, cluster, nodes))
        async with gateway.background():
            yield gateway
