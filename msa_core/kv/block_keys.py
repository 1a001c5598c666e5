"""Names for the KV blocks of one sequence.

Routing isn't causal: from the first router layer up, a token's KV depends on the passages that were
selected. So a block has two names. Its full key covers all layers and the selections. Its lower key
covers only the layers below the first router layer, and holds for any selections.
"""

from typing import NamedTuple

from msa_core.kv.keys import Chain, Selections, selections_digest


class BlockKey(NamedTuple):
    # The UUID of the bank whose text it may have been computed from, so that it can go when that does.
    bank: str
    # The name of all tokens up to the block's end.
    tokens: bytes
    selections: bytes = b""
    # In a lower key, how many layers it covers.
    lower_layers: int = 0


class BlockKeys:
    def __init__(self, chain: Chain, prefix_tokens: int, position_gap: int, lower_layers: int) -> None:
        """`chain` holds the prompt. The prefix sees no memory, and positions skip `position_gap` after it."""
        self.lower_layers = lower_layers
        # The selections' digest, once they are known.
        self.selected: bytes | None = None
        self._chain = chain
        self._prefix_tokens = prefix_tokens
        self._position_gap = position_gap

    def select(self, selections: Selections) -> None:
        self.selected = selections_digest(selections, self._prefix_tokens)

    def truncate(self, tokens: int) -> None:
        """Forgets all but the first so many, which include the prompt."""
        self._chain.truncate(tokens)

    def full(self, tokens: list[int], block_size: int, blocks: range) -> list[BlockKey]:
        """Until the selections are known, only the blocks of the prefix have one."""
        known = len(self._chain)
        self._chain.extend(tokens[known : blocks.stop * block_size], known + self._position_gap)
        keys = []
        for end in _ends(blocks, block_size):
            selected = b"" if end <= self._prefix_tokens else self.selected
            if selected is None:
                break
            keys.append(BlockKey(self._chain.bank, self._chain.name(end), selected))
        return keys

    def lower(self, block_size: int, blocks: range) -> list[BlockKey]:
        """For blocks of the prompt."""
        if not self.lower_layers:
            return []
        names = map(self._chain.name, _ends(blocks, block_size))
        return [BlockKey(self._chain.bank, name, b"", self.lower_layers) for name in names]


def _ends(blocks: range, block_size: int) -> range:
    return range((blocks.start + 1) * block_size, blocks.stop * block_size + 1, block_size)
