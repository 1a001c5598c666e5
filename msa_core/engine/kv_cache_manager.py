"""Gives sequences their block tables, and takes them away. No tensors and no I/O.

What must happen to the blocks' contents goes into one list of transfers, which the engine carries out
in order before each step. So a block may change hands at any moment, even under a running step: what
was meant for its last owner comes first, and what its next owner writes comes later.
"""

from dataclasses import dataclass
from itertools import accumulate, chain, zip_longest
from typing import Any, NamedTuple, TypeAlias

from msa_core.engine.block_pool import BlockManager
from msa_core.engine.sequence import Sequence, State


class Fill(NamedTuple):
    """KV from a prefill node, for these blocks from their first slot on."""

    blocks: list[int]
    kv: Any


class Copy(NamedTuple):
    source: int
    target: int


class SwapOut(NamedTuple):
    sequence: Sequence
    blocks: list[int]


class SwapIn(NamedTuple):
    """Brings back some of what was swapped out, by its place in `SwapOut.blocks`, and discards the rest."""

    sequence: Sequence
    places: list[int]
    blocks: list[int]


Transfer: TypeAlias = Fill | Copy | SwapOut | SwapIn


@dataclass
class Counters:
    # In slots.
    prefix_cache_queries: int = 0
    prefix_cache_hits: int = 0
    copied_blocks: int = 0
    swaps: int = 0
    recomputes: int = 0


class Residency:
    def __init__(self, blocks: BlockManager, swap_blocks: int = 0, caching: bool = True) -> None:
        self.blocks = blocks
        self.transfers: list[Transfer] = []
        self.counters = Counters()
        self.swap_free = swap_blocks
        self._caching = caching
        # The lengths of the tables that were swapped out.
        self._swapped: dict[Sequence, list[int]] = {}

    def needed(self, sequence: Sequence, tokens: int) -> int:
        return sum(map(self.blocks.blocks_for, sequence.slots(tokens)))

    def bring_in(self, sequence: Sequence, spare: int) -> bool:
        """Gives it blocks for all its tokens, cached ones first. False if that wouldn't leave `spare` free."""
        blocks, swapped, tokens = self.blocks, sequence.state is State.SWAPPED, max(1, len(sequence.tokens))
        # Without KV, all but its last token come from a prefill node, which sends at least a slot of each layer.
        computed = sequence.computed if swapped else tokens - 1
        hits = [
            blocks.find(sequence.keys.blocks(layer, blocks.block_size, computed if swapped else computed - 1))
            for layer in range(len(sequence.context))
        ]
        shared = sum(1 for block in chain(*hits) if blocks.references(block))
        if self.needed(sequence, tokens) - shared + spare > blocks.free:
            return False

        sequence.tables, sequence.published = [blocks.share(found) for found in hits], list(map(len, hits))
        for table, slots in zip(sequence.tables, sequence.slots(tokens), strict=True):
            table += blocks.allocate(blocks.blocks_for(slots) - len(table))
        sequence.computed, sequence.state = computed, State.RESIDENT if swapped else State.RECEIVING
        if swapped:
            self._swap_in(sequence)
        return True

    def share(self, parent: Sequence, child: Sequence, tokens: int) -> None:
        """Gives the child the parent's blocks, as far as so many tokens. Whichever writes to one first copies it."""
        child.keys, child.context, child.computed = parent.keys.fork(), list(parent.context), tokens
        child.keys.rewrite(tokens, child.tokens[tokens:])
        for table, published, slots in zip(parent.tables, parent.published, child.slots(tokens), strict=True):
            child.tables.append(self.blocks.share(table[: self.blocks.blocks_for(slots)]))
            child.published.append(min(published, slots // self.blocks.block_size))
        parent.writable = 0

    def receive(self, sequence: Sequence, layer: int, slots: int, kv: Any) -> None:
        """Takes the slots that follow the layer's cached blocks, and gives back what was reserved beyond them."""
        table, cached = sequence.tables[layer], sequence.published[layer]
        total = cached * self.blocks.block_size + slots
        sequence.context[layer] = total - sequence.computed
        self._trim(table, total + 1)
        self.transfers.append(Fill(table[cached:], kv))
        self.counters.prefix_cache_queries += total
        self.counters.prefix_cache_hits += total - slots

    def grow(self, sequence: Sequence, tokens: int) -> bool:
        """Makes the slots of its next `tokens` tokens its own to write. False if too few blocks are free."""
        if sequence.computed + tokens <= sequence.writable:
            return True
        blocks, size, needs = self.blocks, self.blocks.block_size, 0
        layers = list(zip(sequence.tables, sequence.slots(sequence.computed), strict=True))
        for table, start in layers:
            self._trim(table, start + max(tokens, len(sequence.tokens) - sequence.computed))  # After a rewind.
            written = table[start // size : blocks.blocks_for(start + tokens)]
            needs += max(0, blocks.blocks_for(start + tokens) - len(table))
            needs += sum(blocks.references(block) > 1 for block in written)
        if needs > blocks.free:
            return False
        for table, start in layers:
            for index in range(start // size, blocks.blocks_for(start + tokens)):
                if index == len(table):
                    table += blocks.allocate(1)
                elif (own := blocks.own(table[index])) != table[index]:
                    self.transfers.append(Copy(table[index], own))
                    table[index] = own
                    self.counters.copied_blocks += 1
        sequence.writable = sequence.computed + tokens + min(-(start + tokens) % size for _, start in layers)
        return True

    def publish(self, sequence: Sequence) -> None:
        """Offers the cache the blocks that it has filled since the last time."""
        size = self.blocks.block_size
        for layer, slots in enumerate(sequence.slots(sequence.computed) if self._caching else ()):
            first = sequence.published[layer]
            if slots // size > first:
                for index, key in enumerate(sequence.keys.blocks(layer, size, sequence.computed, first), first):
                    self.blocks.publish(sequence.tables[layer][index], key)
                sequence.published[layer] = slots // size

    def preempt(self, sequence: Sequence) -> None:
        """To host memory if there is room, and else to be computed again."""
        lengths = list(map(self.blocks.blocks_for, sequence.slots(sequence.computed)))
        if swap := sum(lengths) <= self.swap_free:
            kept = [block for table, length in zip(sequence.tables, lengths, strict=True) for block in table[:length]]
            self.transfers.append(SwapOut(sequence, kept))
            self._swapped[sequence] = lengths
            self.swap_free -= len(kept)
        self._release(sequence)
        sequence.state = State.SWAPPED if swap else State.ABSENT
        self.counters.swaps += swap
        self.counters.recomputes += not swap

    def remove(self, sequence: Sequence) -> None:
        if sequence.session and sequence.tokens and self._caching:
            size, layers = self.blocks.block_size, range(len(sequence.context))
            keys = [list(sequence.keys.blocks(layer, size, sequence.computed)) for layer in layers]
            self.blocks.retention.keep(sequence.session, _last_first(keys))
        if sequence.state is State.SWAPPED:
            self._swap_in(sequence)
        self._release(sequence)
        sequence.state = State.REMOVED

    def _swap_in(self, sequence: Sequence) -> None:
        lengths, transfer = self._swapped.pop(sequence), SwapIn(sequence, [], [])
        layers = zip(sequence.tables, sequence.published, sequence.slots(sequence.computed), strict=False)
        for start, (table, cached, slots) in zip(accumulate(lengths, initial=0), layers, strict=False):
            transfer.places.extend(range(start + cached, start + self.blocks.blocks_for(slots)))
            transfer.blocks.extend(table[cached : self.blocks.blocks_for(slots)])
        self.transfers.append(transfer)
        self.swap_free += sum(lengths)

    def _trim(self, table: list[int], slots: int) -> None:
        if len(table) > (keep := self.blocks.blocks_for(slots)):
            self.blocks.release(reversed(table[keep:]))
            del table[keep:]

    def _release(self, sequence: Sequence) -> None:
        self.blocks.release(_last_first(sequence.tables))
        sequence.writable = 0
        sequence.tables = []  # A step in flight still reads the tables themselves.


def _last_first(layers: list[list[Any]]) -> list[Any]:
    """A block is of no use without those before it, so a sequence's end is evicted first, at all layers alike."""
    return [entry for column in zip_longest(*layers) for entry in column if entry is not None][::-1]
