"""Maps the pages that a pool on the host will use next, while its engine is idle.

A pool takes no memory until it is written. Clearing new pages would otherwise take up to a fifth of a prefill.
"""

import threading

from msa_core.kv.cache import KVCache
from msa_core.runtime import pages

_TOKENS, _BYTES = 1024, 256 << 20


class Headroom:
    def __init__(self, cache: KVCache) -> None:
        layout = cache.layout
        self._kv = cache.kv
        self._ahead = min(_TOKENS, _BYTES // layout.token_bytes) // layout.block_size if cache.kv.is_cpu else 0
        self._mapped = 0

    def keep(self, used: int) -> None:
        """The pool has ever handed out its first so many blocks."""
        blocks = slice(max(used, self._mapped), used + self._ahead)
        if blocks.start < min(blocks.stop, self._kv.shape[1]):
            self._mapped = blocks.stop
            threading.Thread(target=self._map, args=(blocks,), name="msa-headroom").start()

    def _map(self, blocks: slice) -> None:
        for layer in self._kv:
            pages.populate(layer[blocks])
