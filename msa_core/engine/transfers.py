"""What must happen to blocks' contents before the next step. The KV cache manager lists them, and the runner acts."""

from typing import Any, NamedTuple, TypeAlias


class Fill(NamedTuple):
    """One layer's pooled K/V, for the first slots of a sequence's memory blocks."""

    layer: int
    kv: Any
    blocks: list[int]


class Copy(NamedTuple):
    sources: list[int]
    targets: list[int]


class Fold(NamedTuple):
    """The global layers' KV of blocks that have left the sliding window, into one block, which may be among them."""

    sources: list[int]
    target: int


class SwapOut(NamedTuple):
    owner: int
    blocks: list[int]


class SwapIn(NamedTuple):
    """Brings back some of what was swapped out, by its place in `SwapOut.blocks`, and discards the rest."""

    owner: int
    places: list[int]
    blocks: list[int]


Transfer: TypeAlias = Fill | Copy | Fold | SwapOut | SwapIn
