"""Writes a snapshot: the documents from one catalog transaction, then their states from the shards."""

import asyncio
import tempfile
from collections.abc import Iterator

from msa_core.proto import snapshot
from msa_core.rpc.services import Stream
from msa_core.transport.frames import FRAME_BYTES
from msa_server.gateway.banks.presence import Presence
from msa_server.gateway.catalog import dumps
from msa_server.gateway.catalog.banks import Bank
from msa_server.gateway.catalog.database import Database
from msa_server.gateway.indexing.feeder import COPY_CHUNKS
from msa_server.gateway.indexing.replicas import Replicas
from msa_server.gateway.nodes.dispatch import Dispatcher
from msa_server.gateway.snapshots.framing import Framer


class SnapshotTaker:
    def __init__(self, catalog: Database, nodes: Dispatcher, presence: Presence, replicas: Replicas) -> None:
        self._catalog = catalog
        self._nodes = nodes
        self._presence = presence
        self._replicas = replicas

    async def take(self, bank: Bank) -> Stream[bytes]:
        """Later writes can't change a passage's states. One that no replica has is left for the restore to encode."""
        framer = Framer()
        with self._presence.reading(bank):
            # Through a file, so that a slow reader doesn't keep the transaction open.
            with tempfile.TemporaryFile() as spool:
                chunks = await self._catalog.read(dumps.dump, bank, lambda record: spool.write(framer.frame(record)))
                spool.seek(0)
                while piece := await asyncio.to_thread(spool.read, FRAME_BYTES):
                    yield piece

            for numbers in _batches(chunks):
                sources = await self._replicas.readable(bank)
                found, data = await self._nodes.exports(bank.to_proto(), numbers, sources), bytearray()
                for number, tensors in sorted(found.passages.items()):
                    stored = [snapshot.Tensor(dtype=t.dtype, shape=t.shape, data=bytes(t.data)) for t in tensors]
                    data += framer.frame(snapshot.Record(states=snapshot.States(number=number, tensors=stored)))
                for start in range(0, len(data), FRAME_BYTES):
                    yield bytes(data[start : start + FRAME_BYTES])
        yield framer.end()


def _batches(chunks: dict[int, int]) -> Iterator[list[int]]:
    batch, size = [], 0
    for number in sorted(chunks):
        batch.append(number)
        size += chunks[number]
        if size >= COPY_CHUNKS:
            yield batch
            batch, size = [], 0
    yield batch
