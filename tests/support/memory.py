"""A memory node on its own, called directly."""

import contextlib
import uuid

from memory_node.service import MemoryNode
from msa_core.proto import node
from msa_core.rpc.peers import Peers
from msa_core.runtime.worker import Worker
from msa_core.settings import NodeSettings
from msa_core.transport.interface import TransportOptions

BANK = node.Bank(uuid=uuid.UUID(int=1).hex, fingerprint=node.Fingerprint(weights="w", dtype="float32"))


@contextlib.asynccontextmanager
async def opened(folder, **settings):
    with contextlib.closing(Worker()) as worker:
        memory = MemoryNode(
            folder, 0, NodeSettings(**{"device": "cpu"} | settings), Peers(), TransportOptions(), worker
        )
        try:
            yield memory
        finally:
            await memory.close()
