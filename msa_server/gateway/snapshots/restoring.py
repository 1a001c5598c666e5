"""Reads a snapshot's records into a hidden bank, and its states onto the shards."""

from collections.abc import AsyncIterator

from msa_core.errors import Corrupt
from msa_core.proto import node, snapshot
from msa_core.runtime.tasks import all_of, any_of, stream_of
from msa_core.transport.frames import RawTensor, parcel
from msa_server import limits
from msa_server.gateway.catalog import dumps, history, log
from msa_server.gateway.catalog.banks import Bank
from msa_server.gateway.catalog.database import Database
from msa_server.gateway.catalog.log import Reach
from msa_server.gateway.indexing.indexer import Indexer
from msa_server.gateway.nodes.cluster import Cluster
from msa_server.gateway.nodes.dispatch import Dispatcher
from msa_server.gateway.text.model import ServedModel

_BATCH_RECORDS = 1024
_BATCH_BYTES = 32 << 20


class Restorer:
    def __init__(
        self, catalog: Database, cluster: Cluster, nodes: Dispatcher, model: ServedModel, indexer: Indexer
    ) -> None:
        self._catalog = catalog
        self._cluster = cluster
        self._nodes = nodes
        self._model = model
        self._indexer = indexer

    async def restore(self, bank: Bank, records: AsyncIterator[snapshot.Record], with_states: bool) -> None:
        """On return every passage is visible, though the bank is still hidden. Those without states are encoded."""
        async for batch in _batches(records):
            bank = await self._store(bank, [record for record in batch if with_states or record.HasField("document")])
        while (placed := await self._place(bank, None)).version > bank.version:
            bank = placed
        await self._indexer.catch_up(bank)

    async def _store(self, bank: Bank, batch: list[snapshot.Record]) -> Bank:
        """Returns the bank after that."""
        if documents := [record.document for record in batch if record.HasField("document")]:
            for document in documents:
                limits.require_document(document.document)
            await self._catalog.write(bank.name, dumps.store, bank, documents)
        if states := [record.states for record in batch if record.HasField("states")]:
            after = bank.version
            bank = await self._place(bank, [each.number for each in states])
            await self._deliver(bank, after, {each.number: each for each in states})
        return bank

    async def _place(self, bank: Bank, numbers: list[int] | None) -> Bank:
        chunk_tokens = bank.settings.chunk_tokens(self._model.checkpoint)
        return await self._catalog.write(bank.name, dumps.place, bank, numbers, chunk_tokens)

    async def _deliver(self, bank: Bank, after: int, states: dict[int, snapshot.States]) -> None:
        if any(len(own.tensors) != 2 for own in states.values()):
            raise Corrupt("the snapshot's states don't fit its bank's settings")
        stretch = await self._catalog.read(log.stretch, bank, bank.shards, Reach(after, bank.version, 2**62))

        async def append(shard: int) -> None:
            part = stretch.by_shard[shard]
            if bank.shards[shard].first_version > after:
                part.after = 0  # It has had nothing of this bank yet.
                del part.stamps[:]
                part.stamps.extend(await self._catalog.read(history.between, bank.uuid, 0, part.through))
            tensors = (t for addition in part.additions for t in states[addition.number].tensors)
            head = node.AppendRequest(bank=bank.to_proto(), stretch=part, layers=bank.settings.stored_layers)
            messages = list(parcel(head, (RawTensor(t.dtype, tuple(t.shape), memoryview(t.data)) for t in tensors)))
            replicas = await self._cluster.require("memory", shard)
            await any_of(self._nodes.memory(member.address).append(stream_of(messages)) for member in replicas)

        async with self._cluster.memory_work.waiting():
            await all_of(map(append, bank.shards))


async def _batches(records: AsyncIterator[snapshot.Record]) -> AsyncIterator[list[snapshot.Record]]:
    """Each is of one kind of record."""
    batch: list[snapshot.Record] = []
    size = 0
    async for record in records:
        other_kind = bool(batch) and record.WhichOneof("content") != batch[0].WhichOneof("content")
        if other_kind or len(batch) == _BATCH_RECORDS or size > _BATCH_BYTES:
            yield batch
            batch = []
            size = 0
        batch.append(record)
        size += record.ByteSize()
    yield batch
