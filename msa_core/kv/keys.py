"""Names for KV that are the same in every process.

A token's KV at a layer depends on the adapter, the tokens and images up to it, their positions, and the passages
selected at the layers below. A prompt's prefix sees no memory, so for its tokens the selections don't count.
"""

import hashlib
import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import Self

from msa_core.proto import api, node

# The tokens of one link of a chain.
PAGE_TOKENS = 16

_TOKEN = struct.Struct("<ii")

Selections = Mapping[int, Sequence[int]]


def digest(*parts: bytes | bytearray) -> bytes:
    """Cryptographic, so a hit needs no second look, and no prompt can be made to pass for another."""
    return hashlib.blake2b(b"".join(parts), digest_size=32).digest()


def selections_of(messages: Iterable[api.Selection]) -> dict[int, list[int]]:
    return {selection.layer: [hit.number for hit in selection.hits] for selection in messages}


def selections_digest(selections: Selections, prefix_tokens: int) -> bytes:
    """Order within a layer doesn't count: memory is attended to in order of number. Empty if nothing is selected."""
    layers = sorted((layer, sorted(numbers)) for layer, numbers in selections.items() if numbers)
    return digest(repr((prefix_tokens, layers)).encode()) if layers else b""


class Chain:
    """A name for each opening of a run of tokens."""

    def __init__(self, bank: str, adapter: str = "", salt: str = "") -> None:
        """`bank` is a UUID, or empty. Chains that differ in any of the three have no name in common."""
        self.bank = bank
        self._data = bytearray()
        # The digest of each image, by its first token.
        self._images: dict[int, bytes] = {}
        self._links = [digest(repr((bank, adapter, salt)).encode())]

    @classmethod
    def of(cls, prompt: node.Prompt) -> Self:
        """Its prefix, and then its tokens."""
        chain = cls(prompt.memory.bank.uuid or prompt.scope, prompt.adapter, prompt.salt)
        chain.extend(prompt.prefix_ids, 0)
        chain.extend(prompt.token_ids, prompt.first_position)
        chain._images = {image.first_token: digest(image.data) for image in prompt.images}
        return chain

    def __len__(self) -> int:
        return len(self._data) // _TOKEN.size

    def extend(self, token_ids: Iterable[int], position: int) -> None:
        self._data += b"".join(_TOKEN.pack(at, token) for at, token in enumerate(token_ids, position))

    def truncate(self, count: int) -> None:
        del self._data[count * _TOKEN.size :]
        del self._links[count // PAGE_TOKENS + 1 :]

    def name(self, count: int) -> bytes:
        """Of its first `count` tokens."""
        pages = count // PAGE_TOKENS
        for page in range(len(self._links) - 1, pages):
            self._links.append(digest(self._links[-1], self._content(page * PAGE_TOKENS, (page + 1) * PAGE_TOKENS)))
        rest = self._content(pages * PAGE_TOKENS, count)
        return digest(self._links[pages], rest) if rest else self._links[pages]

    def _content(self, start: int, stop: int) -> bytearray:
        content = self._data[start * _TOKEN.size : stop * _TOKEN.size]
        for first_token, image in self._images.items():
            if start <= first_token < stop:
                content += image
        return content
