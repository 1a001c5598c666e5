"""Finds nodes by address."""

from typing import Any

from msa_core.proto import node
from msa_core.rpc.channel import Channel
from msa_core.rpc.remote_node import RemoteNode
from msa_core.rpc.services import DecodeService, MemoryService, NodeService, PrefillService, TransferService
from msa_core.rpc.tls import Tls


class Peers:
    """Nodes in this process are called directly; any other address gets a gRPC channel."""

    def __init__(self, tls: Tls | None = None, secret: str = "") -> None:
        self.tls = tls
        self.secret = secret
        # Only its address says which role each has.
        self._local: dict[str, Any] = {}
        self._remote: dict[str, RemoteNode] = {}
        self._channels: list[Channel] = []

    def add(self, address: str, service: object) -> None:
        self._local[address] = service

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
        for channel in self._channels:
            await channel.close()

    def _connect(self, address: str) -> RemoteNode:
        if address not in self._remote:
            channel = Channel(address, node.DESCRIPTOR.services_by_name.values(), self.tls, self.secret)
            self._channels.append(channel)
            self._remote[address] = RemoteNode(channel)
        return self._remote[address]
