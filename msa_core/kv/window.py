"""Which layers of a model attend to only their latest tokens."""

from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True)
class Window:
    """A block that has left the window is still read by the global layers, if there are any.

    So several such blocks are folded into one. A pool keeps its global layers first, and the folded block has theirs
    one after the other, where the sliding layers' KV would be. Each global layer sees the pool from its own place to
    the end as one row of blocks, so a block table names a folded block's later parts by numbers beyond the pool's.
    """

    tokens: int
    global_layers: tuple[int, ...]
    sliding_layers: tuple[int, ...]

    @classmethod
    def of(cls, windows: tuple[int, ...]) -> Self | None:
        """From each layer's window, or 0. None if fewer than half slide, since no two blocks then fit one."""
        global_layers = tuple(layer for layer, tokens in enumerate(windows) if not tokens)
        sliding_layers = tuple(layer for layer, tokens in enumerate(windows) if tokens)
        if len(sliding_layers) < len(global_layers):
            return None
        return cls(max(windows), global_layers, sliding_layers)

    @property
    def fold(self) -> int:
        """How many blocks leave the window together."""
        return 1 + len(self.sliding_layers) // len(self.global_layers) if self.global_layers else 1
