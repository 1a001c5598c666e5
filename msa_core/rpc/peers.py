"""Finds nodes by address."""

from typing import cast

from msa_core.proto import node
from msa_core.rpc.remote import Remote
from msa_core.rpc.services import DecodeService, MemoryService, NodeService, PrefillService
from msa_core.rpc.tls import Tls


class Peers:
    """Nodes in this process are called directly; any other address gets a gRPC channel."""

    def __init__(self, tls: Tls | None = None, secret: str = "") -> None:
        self._tls = tls
        self._secret = secret
        self._known: dict[str, object] = {}

    def add(self, address: str, service: object) -> None:
        self._known[address] = service

    def node(self, address: str) -> NodeService:
        return cast(NodeService, self._find(address))

    def memory(self, address: str) -> MemoryService:
        return cast(MemoryService, self._find(address))

    def prefill(self, address: str) -> PrefillService:
        return cast(PrefillService, self._find(address))

    def decode(self, address: str) -> DecodeService:
        return cast(DecodeService, self._find(address))

    async def aclose(self) -> None:
        for service in self._known.values():
            if isinstance(service, Remote):
                await service.close()

    def _find(self, address: str) -> object:
        if address not in self._known:
            self._known[address] = Remote(address, node.DESCRIPTOR.services_by_name.values(), self._tls, self._secret)
        return self._known[address]
