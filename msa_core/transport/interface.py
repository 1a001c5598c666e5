"""What a transport does for a receiver, and which ones a node may use."""

import importlib.util
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

from msa_core.errors import InvalidArgument, Unsupported, quoted
from msa_core.proto import node
from msa_core.rpc.peers import Peers
from msa_core.settings import NodeSettings
from msa_core.transport.rows import Rows

# The best first, with the names that users know them by.
NAMES = {
    node.TRANSPORT_CUDA_IPC: "shared",
    node.TRANSPORT_SHARED_MEMORY: "shared",
    node.TRANSPORT_NIXL: "nixl",
    node.TRANSPORT_GRPC: "grpc",
}


class Landing(NamedTuple):
    piece: node.Piece
    rows: Rows


class Transport(Protocol):
    async def read(self, address: str, landings: Sequence[Landing]) -> None:
        """Fills the rows from the sender at `address`. However it ends, nothing is written to them afterwards."""
        ...


class Unreadable(Exception):
    """The sender answers, but this transport doesn't reach its memory."""


@dataclass(frozen=True)
class TransportOptions:
    # `auto`, or the one name that a handoff must use.
    wanted: str = "auto"
    # How long a piece that is ready may take to arrive.
    seconds: float = NodeSettings.transfer_seconds
    # NIXL neither encrypts nor checks its callers, so a node that does takes it only if the operator names it.
    guarded: bool = False
    # The node listens on loopback only, and so must its transports.
    loopback: bool = True

    @classmethod
    def of(cls, settings: NodeSettings, peers: Peers, loopback: bool) -> "TransportOptions":
        wanted = settings.kv_transport
        if wanted not in ("auto", *NAMES.values()):
            raise InvalidArgument(f"the KV transport must be auto, shared, nixl or grpc, not {quoted(wanted)}")
        if lacking := _lacks(wanted):
            raise Unsupported(f"--kv-transport {wanted} needs {lacking}")
        # Beyond loopback, a node without TLS has been told that it may be insecure.
        guarded = peers.tls is not None or (loopback and bool(peers.secret))
        return cls(wanted, settings.transfer_seconds, guarded, loopback)

    @cached_property
    def allowed(self) -> list["node.Transport"]:
        """The best first. gRPC is always among them."""
        names = {self.wanted, "grpc"}
        if self.wanted == "auto":
            names |= {"shared"} if self.guarded else {"shared", "nixl"}
        return [transport for transport, name in NAMES.items() if name in names and not _lacks(name)]

    @property
    def preferred(self) -> str:
        return NAMES[self.allowed[0]]


def _lacks(name: str) -> str | None:
    if name == "shared" and not hasattr(os, "memfd_create"):
        return "Linux"
    if name == "nixl" and not importlib.util.find_spec("nixl"):
        return "the `nixl` extra, or `pip install nixl`"
    return None
