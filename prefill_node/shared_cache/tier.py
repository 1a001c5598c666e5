"""Moves prompts' blocks between an engine's pool and the shared store.

A value is one block: its KV at all layers or, under a lower key, at the lower layers and then its hidden states.
"""

import asyncio
import contextlib
import math
import weakref
from collections.abc import Hashable, Iterable
from functools import partial

import torch

from msa_core.engine.engine import Engine
from msa_core.engine.kv_cache_manager import cache_keys
from msa_core.engine.request import Request
from msa_core.errors import MsaError
from msa_core.kv.block_keys import BlockKey
from msa_core.kv.cache import slots_of
from msa_core.kv.keys import digest
from msa_core.settings import NodeSettings
from msa_core.transport.staging import Download
from msa_core.transport.tensors import raw_of
from prefill_node.shared_cache.store import Name, SharedStore, open_place

# Prompts that may wait to be written, and blocks that are copied at once.
_OFFERS_KEPT = 256
_BLOCKS_AT_ONCE = 16
_FLUSH_SECONDS = 2.0


class SharedTier:
    def __init__(self, settings: NodeSettings, engine: Engine) -> None:
        model = engine.model
        fingerprint = model.fingerprint
        self._layout = layout = engine.layout
        weights = (
            fingerprint.weights,
            fingerprint.config,
            fingerprint.tokenizer,
            fingerprint.dtype,
            model.weight_bits,
        )
        self.store = SharedStore(open_place(settings), repr((*weights, layout.block_size, layout.int8)))
        # In slots, over all layers.
        self.hits = 0
        self.offers: asyncio.Queue[Request] = asyncio.Queue(_OFFERS_KEPT)
        self._engine = engine
        self._pool = engine.core.scheduler.pool
        self._routing: weakref.WeakSet[Request] = weakref.WeakSet()

    async def load(self, request: Request) -> None:
        """Before the request is added: brings into the pool's cache what the store has of its prompt."""
        if request.router:
            self._routing.add(request)
        full, lower = cache_keys(request, request.prompt.length - 1, self._layout.block_size)
        reached = await self._load(full, 0) if request.skips_cached else 0
        await self._load(lower, reached)

    def offer(self, request: Request) -> None:
        """What it has computed is written later, if it is still cached then."""
        with contextlib.suppress(asyncio.QueueFull):
            self.offers.put_nowait(request)

    async def run(self) -> None:
        while True:
            request = await self.offers.get()
            with contextlib.suppress(MsaError, torch.OutOfMemoryError):
                await self._write(request)
            self.offers.task_done()

    async def flush(self) -> None:
        """Gives what has been offered a moment to be written, before the node stops."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_FLUSH_SECONDS):
                await self.offers.join()
                await self.store.written()

    async def forget(self, keys: Iterable[Hashable] | None) -> None:
        """With None, all of this model's."""
        await self.store.forget(None if keys is None else map(_name, keys))

    async def _load(self, keys: list[BlockKey], first: int) -> int:
        """From the `first` on. Returns how many of them the pool's cache now has."""
        first += len(self._pool.find(keys[first:]))  # Only a hint, since the engine runs meanwhile.
        if not (lacked := keys[first:]):
            return first
        values = await self.store.get(list(map(_name, lacked)), sum(self._sizes(lacked[0])))
        return first + (await self._engine.call(partial(self._insert, lacked, values)) if values else 0)

    def _insert(self, keys: list[BlockKey], values: list[memoryview]) -> int:
        """On the engine's thread. It takes only blocks that no request holds."""
        layout, runner = self._layout, self._engine.core.runner
        values = values[: self._pool.free]
        if not values:
            return 0
        layers = keys[0].lower_layers or layout.layers
        kv_bytes, state_bytes = self._sizes(keys[0])
        rows = torch.stack([torch.frombuffer(value, dtype=torch.uint8) for value in values])
        kv = rows[:, :kv_bytes].contiguous().view(layout.stored_dtype).view(len(rows), layers, -1, *layout.slot_shape)
        self._engine.core.carry_out_transfers()
        blocks = self._pool.allocate(len(values))
        try:
            slots = slots_of(blocks, layout.block_size, 0, len(blocks) * layout.block_size)
            for layer in range(layers):
                runner.fill(layer, slots, kv[:, layer].flatten(0, 1))
            if state_bytes:
                states = rows[:, kv_bytes:].contiguous().view(layout.dtype)
                runner.cache.write_states(blocks, states.view(len(blocks), layout.block_size, -1))
            for block, key in zip(blocks, keys, strict=False):
                self._pool.publish(block, key)
        finally:
            self._pool.release(reversed(blocks))
        self.hits += len(blocks) * layout.block_size * layers
        return len(blocks)

    async def _write(self, request: Request) -> None:
        for keys in await self._engine.call(partial(self._computed, request)):
            for start in range(0, len(keys), _BLOCKS_AT_ONCE):
                some = keys[start : start + _BLOCKS_AT_ONCE]
                if not self.store.has_room() or not (download := await self._engine.call(partial(self._read, some))):
                    break
                for key, value in zip(some, await asyncio.to_thread(_values, download, some[0]), strict=False):
                    self.store.put(_name(key), value)

    def _computed(self, request: Request) -> list[list[BlockKey]]:
        """On the engine's thread. No prompt that routes can know its full keys in time, so those aren't shared."""
        size = self._layout.block_size
        full, lower = cache_keys(request, request.prompt.length, size)
        return [
            [] if request in self._routing else full[request.cached // size :],
            lower[request.cached_lower // size :],
        ]

    def _read(self, keys: list[BlockKey]) -> Download | None:
        """On the engine's thread."""
        self._engine.core.carry_out_transfers()
        if not (blocks := self._pool.find(keys)):
            return None
        runner = self._engine.core.runner
        kv = runner.read_blocks(blocks, keys[0].lower_layers or self._layout.layers)
        return Download([kv, runner.cache.read_states(blocks)])

    def _sizes(self, key: BlockKey) -> tuple[int, int]:
        """The bytes of a value's KV, and of its hidden states."""
        layout = self._layout
        slot_bytes = math.prod(layout.slot_shape) * layout.stored_dtype.itemsize
        state_bytes = layout.state_size * layout.dtype.itemsize if key.lower_layers else 0
        return (key.lower_layers or layout.layers) * layout.block_size * slot_bytes, layout.block_size * state_bytes


def _values(download: Download, key: BlockKey) -> list[bytes]:
    kv, states = download.wait()
    parts = [kv.unbind(1), states.unbind()] if key.lower_layers else [kv.unbind(1)]
    return [b"".join(raw_of(tensor).data for tensor in block) for block in zip(*parts, strict=True)]


def _name(key: Hashable) -> Name:
    assert isinstance(key, BlockKey)
    return Name(key.bank, digest(repr(key).encode()))
