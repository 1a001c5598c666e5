"""Names for the blocks of one sequence on a decode node."""

import copy
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Self, TypeAlias

from msa_core.kv.keys import Chain, Selections, selections_digest

# The layer, the block's place in its table, the selections up to that layer, and the tokens.
BlockKey: TypeAlias = tuple[int, int, bytes, bytes]


class BlockKeys:
    """A layer's slots are the prefix, the selected chunks, and then the tokens."""

    def __init__(self, chain: Chain, prefix_tokens: int, position: int, depth: int, routers: Collection[int]) -> None:
        """`chain` holds the prompt, after which comes `position`. `routers` are the layers that attend to memory."""
        self.prompt_tokens = len(chain)
        self._chain = chain
        self._prefix_tokens = prefix_tokens
        self._position = position
        self._routers = routers
        # By layer, as far as they are known: the selections' digest, and the slots that they take.
        self._selected: list[bytes | None] = [
            b"" if layer < min(routers, default=depth) else None for layer in range(depth)
        ]
        self._chunks: list[int | None] = [None if layer in routers else 0 for layer in range(depth)]

    def fork(self) -> Self:
        return copy.deepcopy(self)

    def select(self, selections: Selections, size: Callable[[tuple[int, bytes]], int | None]) -> None:
        """`size` gives the slots that a selection took when this node last met it, as `measure` reported."""
        for layer in range(len(self._selected)):
            below = {router: numbers for router, numbers in selections.items() if router <= layer}
            self._selected[layer] = selected = selections_digest(below, self._prefix_tokens)
            if layer in self._routers:
                self._chunks[layer] = size((layer, selected)) if selections.get(layer) else 0

    def measure(self, context: Sequence[int]) -> dict[tuple[int, bytes], int]:
        """Takes the slots that the prompt turned out to have at each layer. Returns sizes for `select`."""
        self._chunks = [slots - self.prompt_tokens for slots in context]
        return {(layer, self._selected[layer] or b""): context[layer] - self.prompt_tokens for layer in self._routers}

    def rewrite(self, keep: int, token_ids: Sequence[int]) -> None:
        """Of the tokens after the prompt."""
        self._chain.truncate(self.prompt_tokens + keep)
        self._chain.extend(token_ids, self._position + keep)

    def blocks(self, layer: int, size: int, tokens: int, first: int = 0) -> Iterator[BlockKey]:
        """The keys of the whole blocks, from `first` on, that the prompt and so many `tokens` fill."""
        selected, chunks = self._selected[layer], self._chunks[layer]
        known = selected is not None and chunks is not None
        slots = self.prompt_tokens + tokens + (chunks or 0) if known else self._prefix_tokens
        for index in range(first, slots // size):
            end = (index + 1) * size
            if end <= self._prefix_tokens:
                yield layer, index, b"", self._chain.name(end)
            else:
                yield layer, index, selected or b"", self._chain.name(max(self._prefix_tokens, end - (chunks or 0)))
