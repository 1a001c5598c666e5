"""Reads a snapshot's records into a hidden bank, and its states onto the shards."""

from collections.abc import AsyncIterator

from msa_core.errors import Corrupt
from msa_core.proto import node, snapshot
from msa_core.runtime.tasks import all_of, any_of, stream_of
from msa_core.transport.frames import RawTensor, parcel
from msa_server import limits
from msa_server.gateway.catalog import dumps, history, log
from msa_server.gateway.catalog.banks import Bank
from msa_server.gateway.catalog.log import Reach
from msa_server.gateway.context import Context
from msa_server.gateway.upkeep.indexer import Indexer

_BATCH_RECORDS = 1024
_BATCH_BYTES = 32 << 20


class Restore:
    def __init__(self, context: Context, indexer: Indexer, bank: Bank) -> None:
        self._context = context
        self._indexer = indexer
        self._bank = bank

    async def run(self, records: AsyncIterator[snapshot.Record]) -> None:
        """On return every passage is visible, though the bank is still hidden."""
        batch: list[snapshot.Record] = []
        size = 0
        async for record in records:
            turn = bool(batch) and record.WhichOneof("content") != batch[0].WhichOneof("content")
            if turn or len(batch) == _BATCH_RECORDS or size > _BATCH_BYTES:
                await self._store(batch)
                batch, size = [], 0
            batch.append(record)
            size += record.ByteSize()
        await self._store(batch)
        while await self._place(None) < self._bank.version:
            pass
        await self._indexer.catch_up(self._bank)

    async def _store(self, batch: list[snapshot.Record]) -> None:
        if documents := [record.document for record in batch if record.HasField("document")]:
            for document in documents:
                limits.require_document(document.document)
            await self._context.catalog.write(dumps.store, self._bank, documents)
        if states := [record.states for record in batch if record.HasField("states")]:
            await self._deliver(await self._place([s.number for s in states]), {s.number: s for s in states})

    async def _place(self, numbers: list[int] | None) -> int:
        """Returns the log's position before them."""
        context, after = self._context, self._bank.version
        chunk_tokens = self._bank.settings.chunk_tokens(context.checkpoint)
        self._bank = await context.catalog.write(dumps.place, self._bank, numbers, chunk_tokens)
        return after

    async def _deliver(self, after: int, states: dict[int, snapshot.States]) -> None:
        context, bank = self._context, self._bank
        if any(len(own.tensors) != 1 + bank.settings.pooled_kv for own in states.values()):
            raise Corrupt("the snapshot's states don't fit its bank's settings")
        stretch = await context.catalog.read(log.stretch, bank, bank.shards, Reach(after, bank.version, 2**62))

        async def append(shard: int) -> None:
            part = stretch.by_shard[shard]
            if bank.shards[shard].first_version > after:
                part.after = 0  # It has had nothing of this bank yet.
                del part.stamps[:]
                part.stamps.extend(await context.catalog.read(history.between, bank.uuid, 0, part.through))
            tensors = (t for addition in part.additions for t in states[addition.number].tensors)
            head = node.AppendRequest(bank=bank.to_proto(), stretch=part, layers=bank.settings.router_layers)
            messages = list(parcel(head, (RawTensor(t.dtype, tuple(t.shape), memoryview(t.data)) for t in tensors)))
            replicas = await context.cluster.require("memory", shard)
            await any_of(context.nodes.memory(member.address).append(stream_of(messages)) for member in replicas)

        async with context.cluster.memory_work.waiting():
            await all_of(map(append, bank.shards))
