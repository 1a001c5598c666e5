"""Gives sequences their block tables, and takes them away. No tensors and no I/O.

What must happen to the blocks' contents goes into one list of transfers, which the engine carries out
in order before each step. So a block may change hands at any moment, even under a running step: what
was meant for its last owner comes first, and what its next owner writes comes later.

A handoff's writes aren't in that list, and may land at any time. So it pins the blocks that it writes.
"""

from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from msa_core.engine.block_pool import BlockPool
from msa_core.engine.sequence import BlockTable, Sequence, Status
from msa_core.engine.sliding import Slider
from msa_core.engine.stats import Counters
from msa_core.engine.transfers import Copy, Fill, SwapIn, SwapOut, Transfer
from msa_core.kv.block_keys import BlockKey
from msa_core.kv.window import Window


@dataclass(frozen=True)
class CacheConfig:
    blocks: int
    block_size: int
    layers: int
    # The most sequences that hold blocks at once, each with a row of the block tables.
    max_sequences: int
    swap_blocks: int = 0
    prefix_caching: bool = True
    window: Window | None = None


class _Swapped(NamedTuple):
    owner: int
    memory_blocks: int
    token_blocks: int
    memory_lengths: list[int]
    # The entries of its table that had left the sliding window.
    slid: list[int]


class KVCacheManager:
    def __init__(self, config: CacheConfig, counters: Counters) -> None:
        self.config = config
        self.pool = BlockPool(config.blocks, config.block_size)
        self.transfers: list[Transfer] = []
        self.swap_free = config.swap_blocks
        self._counters = counters
        self._slider = config.window and Slider(self.pool, config.window)
        self._free_rows = list(reversed(range(config.max_sequences)))
        self._swapped: dict[Sequence, _Swapped] = {}
        self._swap_owners = count()

    @property
    def has_free_row(self) -> bool:
        return bool(self._free_rows)

    def admit(self, sequence: Sequence, spare: int) -> bool:
        """Gives it blocks for its memory and all its tokens, cached ones first. False if `spare` wouldn't stay free."""
        pool = self.pool
        swapped = sequence.status is Status.SWAPPED
        hits = self._full_hits(sequence)
        memory_blocks = pool.blocks_for(sequence.memory_slots)
        token_blocks = pool.blocks_for(len(sequence.tokens))
        shared = sum(1 for block in hits if pool.references(block))
        if not self.has_free_row or memory_blocks + token_blocks - shared + spare > pool.free:
            return False

        table = BlockTable(self._free_rows.pop(), [], pool.share(hits), [0] * self.config.layers)
        table.published = len(hits)
        if not swapped:
            table.token_blocks += self._reuse_lower_layers(sequence, len(hits))
            sequence.cached = len(hits) * pool.block_size
            sequence.cached_lower = len(table.token_blocks) * pool.block_size
            self._count_hits(sequence)
        table.published_lower = len(table.token_blocks)
        table.token_blocks += pool.allocate(token_blocks - len(table.token_blocks))
        table.memory_blocks = pool.allocate(memory_blocks)
        sequence.table = table
        if swapped:
            self._swap_in(sequence)
        return True

    def fork(self, parent: Sequence, child: Sequence, tokens: int) -> None:
        """Gives the child the parent's blocks, as far as so many tokens. Whichever writes to one first copies it."""
        source = parent.blocks
        token_blocks = source.token_blocks[: self.pool.blocks_for(tokens)]
        self.pool.share(self._held(token_blocks))
        child.table = BlockTable(
            self._free_rows.pop(),
            self.pool.share(source.memory_blocks),
            token_blocks,
            list(source.memory_lengths),
            published=min(source.published, tokens // self.pool.block_size),
            slid=source.slid,
        )
        source.writable = 0

    def fill(self, sequence: Sequence, layer: int, kv: object, slots: int) -> None:
        """Takes a layer's memory."""
        table = sequence.blocks
        table.memory_lengths[layer] = slots
        self.transfers.append(Fill(layer, kv, list(table.memory_blocks)))

    def pin(self, sequence: Sequence) -> list[int]:
        """The blocks that its handoff writes. Nobody else gets them until `unpin`, whatever becomes of it."""
        table = sequence.blocks
        return self.pool.share(table.memory_blocks + table.token_blocks[sequence.cached // self.pool.block_size :])

    def unpin(self, blocks: list[int]) -> None:
        self.pool.release(reversed(blocks))

    def trim_memory(self, sequence: Sequence) -> None:
        """Gives back what was reserved for memory beyond the largest selection."""
        table = sequence.blocks
        sequence.memory_slots = max(table.memory_lengths)
        keep = self.pool.blocks_for(sequence.memory_slots)
        if keep < len(table.memory_blocks):
            self.pool.release(table.memory_blocks[keep:])
            del table.memory_blocks[keep:]
            table.uploaded = 0

    def grow(self, sequence: Sequence, tokens: int) -> bool:
        """Makes the slots of its next `tokens` tokens its own to write. False if too few blocks are free."""
        pool, table = self.pool, sequence.blocks
        end = sequence.computed + tokens
        if end <= table.writable:
            return True
        blocks = table.token_blocks
        written = range(sequence.computed // pool.block_size, pool.blocks_for(end))
        missing = max(0, written.stop - len(blocks))
        shared = sum(pool.references(block) > 1 for block in blocks[written.start : written.stop])
        if missing + shared > pool.free:
            return False

        for index in range(written.start, written.stop - missing):
            own = pool.own(blocks[index])
            if own != blocks[index]:
                self.transfers.append(Copy([blocks[index]], [own]))
                self._counters.copied_blocks += 1
                blocks[index] = own
                table.uploaded = min(table.uploaded, len(table.memory_blocks) + index)
        blocks += pool.allocate(missing)
        table.writable = written.stop * pool.block_size
        return True

    def slide(self, sequence: Sequence) -> None:
        """Gives back the blocks that have left its sliding window."""
        if self._slider:
            self.transfers += self._slider.slide(sequence.blocks, min(sequence.computed, len(sequence.tokens) - 1))

    def can_resume(self, sequence: Sequence, tokens: int) -> bool:
        """True if its blocks are enough to go on after so many of its computed tokens."""
        return not self._slider or self._slider.can_resume(sequence.blocks, tokens)

    def rewind(self, sequence: Sequence) -> None:
        """Gives back the blocks beyond its computed tokens, of which there are now fewer."""
        table = sequence.blocks
        keep = self.pool.blocks_for(sequence.computed)
        self.pool.release(reversed(table.token_blocks[keep:]))
        del table.token_blocks[keep:]
        table.uploaded = min(table.uploaded, len(table.memory_blocks) + keep)
        table.published = min(table.published, sequence.computed // self.pool.block_size)
        table.writable = 0

    def publish(self, sequence: Sequence) -> None:
        """Offers the cache the blocks that it has filled at all layers since the last time."""
        table = sequence.blocks
        whole = min(sequence.computed, len(sequence.tokens)) // self.pool.block_size
        if whole > table.published and self.config.prefix_caching:
            keys = sequence.keys.full(sequence.tokens, self.pool.block_size, range(table.published, whole))
            for block, key in zip(table.token_blocks[table.published :], keys, strict=False):
                self.pool.publish(block, key)
            table.published += len(keys)

    def publish_lower(self, sequence: Sequence) -> None:
        """The same for the prompt's blocks, once they are filled below the first router layer."""
        table = sequence.blocks
        whole = min(sequence.computed, sequence.prompt.length) // self.pool.block_size
        if whole > table.published_lower and self.config.prefix_caching:
            keys = sequence.keys.lower(self.pool.block_size, range(table.published_lower, whole))
            for block, key in zip(table.token_blocks[table.published_lower :], keys, strict=False):
                self.pool.publish(block, key)
            table.published_lower = whole

    def swap_out(self, sequence: Sequence) -> bool:
        """Moves its KV to host memory. False if there is no room there."""
        table = sequence.blocks
        token_blocks = self._held(table.token_blocks[: self.pool.blocks_for(sequence.computed)])
        blocks = table.memory_blocks + token_blocks
        if not 0 < len(blocks) <= self.swap_free:
            return False
        owner = next(self._swap_owners)
        slid = table.token_blocks[: table.slid]
        self._swapped[sequence] = _Swapped(
            owner, len(table.memory_blocks), len(token_blocks), table.memory_lengths, slid
        )
        self.transfers.append(SwapOut(owner, blocks))
        self.swap_free -= len(blocks)
        self.free(sequence)
        return True

    def free(self, sequence: Sequence) -> None:
        """Its blocks in the pool or, if it has none there, in host memory."""
        if table := sequence.table:
            # A block is of no use without those before it, so a sequence's end is evicted first.
            self.pool.release([*table.memory_blocks, *reversed(self._held(table.token_blocks))])
            self._free_rows.append(table.row)
            sequence.table = None
        elif sequence in self._swapped:
            self._end_swap(sequence, [], [])

    def keep_for_session(self, sequence: Sequence) -> None:
        if session := sequence.prompt.session:
            full, lower = cache_keys(sequence, len(sequence.tokens), self.pool.block_size)
            self.pool.keep(session, [*reversed(full), *reversed(lower)])

    def _held(self, entries: list[int]) -> list[int]:
        """The blocks among a table's entries."""
        return [entry for entry in entries if entry < self.pool.total]

    def _full_hits(self, sequence: Sequence) -> list[int]:
        if sequence.status is Status.SWAPPED:
            tokens = 0 if self._swapped[sequence].slid else sequence.computed
        else:
            tokens = _reusable(sequence) if sequence.skips_cached else 0
        size = self.pool.block_size
        return self.pool.find(sequence.keys.full(sequence.tokens, size, range(tokens // size)))

    def _reuse_lower_layers(self, sequence: Sequence, first: int) -> list[int]:
        """Blocks of its own, from the `first` on, whose lower layers are filled.

        It will write their upper layers, so it takes over those that are idle, and copies those that are in use.
        """
        pool = self.pool
        tokens = min(_reusable(sequence), sequence.prompt.length)
        keys = sequence.keys.lower(pool.block_size, range(first, tokens // pool.block_size))
        hits = pool.find(keys)
        busy = [index for index, block in enumerate(hits) if pool.references(block)]
        blocks = [hit if pool.references(hit) else pool.take_over(key) for hit, key in zip(hits, keys, strict=False)]
        if busy:
            copies = pool.allocate(len(busy))
            self.transfers.append(Copy([hits[index] for index in busy], copies))
            for index, copy in zip(busy, copies, strict=True):
                blocks[index] = copy
        return blocks

    def _count_hits(self, sequence: Sequence) -> None:
        layers, lower_layers = self.config.layers, sequence.keys.lower_layers
        cacheable_layers = lower_layers if sequence.keys.selected is None else layers
        self._counters.prefix_cache_hits += cached_slots(sequence, layers)
        self._counters.prefix_cache_queries += sequence.cached * layers
        self._counters.prefix_cache_queries += (len(sequence.tokens) - sequence.cached) * cacheable_layers

    def _swap_in(self, sequence: Sequence) -> None:
        table, swapped = sequence.blocks, self._swapped[sequence]
        table.memory_lengths = swapped.memory_lengths
        cached = table.published
        if self._slider and swapped.slid:
            self._slider.restore(table, swapped.slid)
        lacked = self._held(table.token_blocks[cached : self.pool.blocks_for(sequence.computed)])
        first = swapped.memory_blocks + cached
        places = [*range(swapped.memory_blocks), *range(first, first + len(lacked))]
        self._end_swap(sequence, places, table.memory_blocks + lacked)

    def _end_swap(self, sequence: Sequence, places: list[int], blocks: list[int]) -> None:
        swapped = self._swapped.pop(sequence)
        self.transfers.append(SwapIn(swapped.owner, places, blocks))
        self.swap_free += swapped.memory_blocks + swapped.token_blocks


def cache_keys(sequence: Sequence, tokens: int, block_size: int) -> tuple[list[BlockKey], list[BlockKey]]:
    """The full and the lower keys of the whole blocks among its first so many tokens."""
    full = sequence.keys.full(sequence.tokens, block_size, range(tokens // block_size))
    lower = sequence.keys.lower(block_size, range(min(tokens, sequence.prompt.length) // block_size))
    return full, lower


def cached_slots(sequence: Sequence, layers: int) -> int:
    """Those that the cache saved it at its last admission, over all layers."""
    return sequence.cached * layers + (sequence.cached_lower - sequence.cached) * sequence.keys.lower_layers


def _reusable(sequence: Sequence) -> int:
    """A prefill always computes its last token, which gives the logits."""
    return (sequence.remote_tokens if sequence.remote else len(sequence.tokens)) - 1
