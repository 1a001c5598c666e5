"""Takes back the blocks that have left a sequence's sliding window. No tensors and no I/O."""

from msa_core.engine.block_pool import BlockPool
from msa_core.engine.sequence import BlockTable
from msa_core.engine.transfers import Fold
from msa_core.kv.window import Window


class Slider:
    def __init__(self, pool: BlockPool, window: Window) -> None:
        self._pool = pool
        self._window = window

    def slide(self, table: BlockTable, position: int) -> list[Fold]:
        """Gives back what no sliding layer reads from that token on. It stays in the prefix cache, like any block."""
        fold = self._window.fold
        folds = []
        while table.slid + fold <= self._blocks_behind(position):
            places = slice(table.slid, table.slid + fold)
            blocks = table.token_blocks[places]
            table.slid += fold
            if not self._window.global_layers:
                self._pool.release(blocks)
                table.token_blocks[places] = [self._pool.total]
            elif all(self._pool.references(block) == 1 for block in blocks):  # Or a copy would only add a block.
                self._pool.release(blocks)
                [target] = self._pool.allocate(1)
                folds.append(Fold(blocks, target))
                table.token_blocks[places] = self._parts_of(target)
                table.uploaded = min(table.uploaded, len(table.memory_blocks) + places.start)
        return folds

    def can_resume(self, table: BlockTable, position: int) -> bool:
        """True if it still has the whole window of that token."""
        return table.slid <= self._blocks_behind(position)

    def restore(self, table: BlockTable, entries: list[int]) -> None:
        """Folds a new table of whole blocks as `entries`, the slid part of an earlier one, were."""
        total = self._pool.total
        for index, entry in enumerate(entries):
            if entry >= total:
                self._pool.release([table.token_blocks[index]])
                first_part = table.token_blocks[index - index % self._window.fold]
                table.token_blocks[index] = first_part + entry - entry % total if self._window.global_layers else total
        table.slid = table.published = len(entries)

    def _blocks_behind(self, position: int) -> int:
        return max(0, position + 1 - self._window.tokens) // self._pool.block_size

    def _parts_of(self, block: int) -> list[int]:
        stride = len(self._window.global_layers) * self._pool.total
        return [block + part * stride for part in range(self._window.fold)]
