"""Maps the pages that a pool on the host will use next, while its engine is idle.

A pool takes no memory until it is written. Clearing new pages would otherwise take up to a fifth of a prefill.
"""

import threading

import torch

from msa_core.kv.cache import KVCache
from msa_core.runtime import pages

_TOKENS, _BYTES = 1024, 256 << 20


class Headroom:
    def __init__(self, cache: KVCache) -> None:
        layout = cache.layout
        # As numpy's, since a thread that is inside torch when the process exits aborts it.
        self._layers = cache.kv.view(torch.uint8).numpy() if cache.kv.is_cpu else ()
        self._ahead = min(_TOKENS, _BYTES // layout.token_bytes) // layout.block_size
        self._blocks = cache.kv.shape[1] if cache.kv.is_cpu else 0
        self._mapped = 0

    def keep(self, used: int) -> None:
        """The pool has ever handed out its first so many blocks."""
        blocks = slice(max(used, self._mapped), min(used + self._ahead, self._blocks))
        if blocks.start < blocks.stop:
            self._mapped = blocks.stop
            threading.Thread(target=self._map, args=(blocks,), name="msa-headroom", daemon=True).start()

    def _map(self, blocks: slice) -> None:
        for layer in self._layers:
            pages.populate(layer[blocks])
