"""Reads encoded passages from whichever memory nodes have them."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import TypeAlias

from msa_core.errors import Corrupt, Unauthenticated, Unavailable
from msa_core.proto import node
from msa_core.rpc.peers import Peers
from msa_core.transport.frames import RawTensor, open_parcel

# From a source's address and its responses. See `offers.receive`.
Receive: TypeAlias = Callable[
    [str, AsyncIterator[node.ExportResponse]], Awaitable[tuple[node.ExportResponse, list[RawTensor]]]
]


@dataclass
class Exported:
    layers: tuple[int, ...] = ()
    # By number: routing keys, and then pooled K/V or terms.
    passages: dict[int, list[RawTensor]] = field(default_factory=dict)


async def gather_exports(
    peers: Peers, bank: node.Bank, numbers: Iterable[int], sources: Sequence[str], receive: Receive | None = None
) -> Exported:
    """What no source gives is left out. All must have the catalog's history, or a number could name other content.

    A gateway has no transports, and so no `receive`: all comes to it in frames.
    """
    found = Exported()
    wanted = set(numbers)
    for address in sources:
        if not (missing := wanted - found.passages.keys()):
            break
        request = node.ExportRequest(bank=bank, numbers=missing, pulls=receive is not None)
        try:
            async with aclosing(peers.memory(address).export(request)) as stream:
                head, tensors = await (receive(address, stream) if receive else open_parcel(stream))
        except (Unavailable, Unauthenticated, Corrupt):
            continue
        found.layers = tuple(head.layers) or found.layers
        found.passages.update((number, tensors[2 * i : 2 * i + 2]) for i, number in enumerate(head.numbers))
    return found
