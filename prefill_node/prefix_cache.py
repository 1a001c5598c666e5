"""A prefill node's prefix cache: pages of prompts' KV, in this process and then in the shared tier."""

import asyncio
import math
from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from msa_core.kv.keys import PAGE_TOKENS
from msa_core.models.loader import Model
from msa_core.proto import api
from msa_core.transport.tensors import raw_of
from prefill_node.lru import TensorCache
from prefill_node.shared_cache import SharedCache

# KV [layers, tokens, 2, KV heads, head size] and, unless those are the last layers, the hidden states after them.
Page: TypeAlias = Sequence[Tensor]


class PrefixCache:
    def __init__(self, model: Model, capacity: int, shared: SharedCache | None, stats: api.EngineStats) -> None:
        self.pages: TensorCache[bytes] = TensorCache(capacity)
        self.shared = shared
        self._decoder = model.decoder
        self._stats = stats

    async def find(self, keys: Sequence[bytes], layers: range) -> list[Page]:
        """The pages of these layers, up to the first key that has none."""
        found: list[Page] = []
        for key in keys:
            if (page := self.pages.get(key)) is None:
                break
            found.append(page)
        if self.shared:
            config, dtype = self._decoder.config, self._decoder.dtype
            shapes = [(len(layers), PAGE_TOKENS, *config.slot_shape), (PAGE_TOKENS, config.hidden_size)]
            shapes = shapes[: 1 + (layers.stop < config.depth)]
            sizes = list(map(math.prod, shapes))
            for value in await self.shared.get(keys[len(found) :], sum(sizes) * dtype.itemsize):
                parts = zip(torch.frombuffer(value, dtype=dtype).split(sizes), shapes, strict=True)
                found.append([part.view(shape).to(self._decoder.device) for part, shape in parts])
                self._stats.shared_cache_hits += PAGE_TOKENS * len(layers)
        return found

    async def store(self, keys: Sequence[bytes], pages: Sequence[Page], found: int) -> None:
        """The first `found` came from `find`. A page is of no use without those before it, so the last goes first."""
        for key, page in reversed(list(zip(keys, pages, strict=True))):
            self.pages.put(key, page)
        if self.shared and self.shared.has_room() and pages[found:]:
            contents = await asyncio.to_thread(lambda: [b"".join(raw_of(t).data for t in p) for p in pages[found:]])
            for key, content in zip(keys[found:], contents, strict=True):
                self.shared.put(key, content)

    async def evict(self, session: str | None) -> bool:
        """With None, everything. False if there is no such session."""
        keys = None
        if session is None:
            self.pages.reset()
        elif (keys := self.pages.retention.end(session)) is None:
            return False
        self.pages.forget(keys or ())
        if self.shared:
            await self.shared.forget(keys)
        return True
