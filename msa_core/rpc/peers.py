"""Finds nodes by address."""

import asyncio
from typing import Any

from msa_core.proto import node
from msa_core.rpc.channel import Channel
from msa_core.rpc.remote_node import RemoteNode
from msa_core.rpc.services import DecodeService, MemoryService, NodeService, PrefillService, TransferService
from msa_core.rpc.tls import Tls

# Addresses come and go with their pods.
_IDLE_SECONDS = 600.0


class Peers:
    """Nodes in this process are called directly; any other address gets a gRPC channel.

    An unused channel is closed in time, so ask for a node when it is needed, and don't keep it.
    """

    def __init__(self, tls: Tls | None = None, secret: str = "", idle_seconds: float = _IDLE_SECONDS) -> None:
        self.tls = tls
        self.secret = secret
        # Only its address says which role each has.
        self._local: dict[str, Any] = {}
        self._remote: dict[str, tuple[RemoteNode, Channel]] = {}
        self._idle_seconds = idle_seconds
        self._closing: set[asyncio.Task[None]] = set()

    def add(self, address: str, service: object) -> None:
        self._local[address] = service

    def remove(self, address: str) -> None:
        del self._local[address]

    def node(self, address: str) -> NodeService:
        return self._local.get(address) or self._connect(address)

    def memory(self, address: str) -> MemoryService:
        return self._local.get(address) or self._connect(address)

    def prefill(self, address: str) -> PrefillService:
        return self._local.get(address) or self._connect(address)

    def decode(self, address: str) -> DecodeService:
        return self._local.get(address) or self._connect(address)

    def transfer(self, address: str) -> TransferService:
        return self._local[address].sender if address in self._local else self._connect(address)

    async def aclose(self) -> None:
        await asyncio.gather(*self._closing, *(channel.close() for _, channel in self._remote.values()))

    def _connect(self, address: str) -> RemoteNode:
        if address not in self._remote:
            self._close_idle()
            channel = Channel(address, node.DESCRIPTOR.services_by_name.values(), self.tls, self.secret)
            self._remote[address] = (RemoteNode(channel), channel)
        return self._remote[address][0]

    def _close_idle(self) -> None:
        for address, (_, channel) in list(self._remote.items()):
            if channel.idle_seconds > self._idle_seconds:
                del self._remote[address]
                self._closing.add(closing := asyncio.create_task(channel.close()))
                closing.add_done_callback(self._closing.discard)
