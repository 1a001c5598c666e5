"""Hands out KV blocks. A block holds `block_size` slots of one layer, and any layer may use any."""

from collections.abc import Iterable


class BlockManager:
    def __init__(self, total: int, block_size: int) -> None:
        self.total = total
        self.block_size = block_size
        # A stack, so that a light load keeps reusing the same few pages of the pool.
        self._free = list(reversed(range(total)))

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def in_use(self) -> int:
        return self.total - self.free

    def blocks_for(self, slots: int) -> int:
        return -(-slots // self.block_size)

    def needed(self, slots_by_layer: Iterable[int]) -> int:
        return sum(map(self.blocks_for, slots_by_layer))

    def allocate(self, slots: int) -> list[int]:
        """A block table for `slots`. The caller has checked that enough are free."""
        return [self._free.pop() for _ in range(self.blocks_for(slots))]

    def shrink(self, table: list[int], slots: int) -> None:
        """Takes from `table` the blocks that `slots` doesn't need."""
        keep = self.blocks_for(slots)
        self._free.extend(reversed(table[keep:]))
        del table[keep:]
