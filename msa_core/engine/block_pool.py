"""Hands out KV blocks. A block holds `block_size` slots of one layer, and any layer may use any.

A block has as many references as tables that name it. One that has been published under a key stays
findable after its last reference, until its room is needed. Only a block with a single reference and
no key may be written.
"""

from collections.abc import Hashable, Iterable

from msa_core.kv.retention import Retention


class BlockManager:
    def __init__(self, total: int, block_size: int) -> None:
        self.total = total
        self.block_size = block_size
        self.retention: Retention[Hashable] = Retention()
        self.evictions = 0
        self._references = [0] * total
        # A stack, so that a light load keeps reusing the same few pages of the pool.
        self._empty = list(reversed(range(total)))
        self._by_key: dict[Hashable, int] = {}
        self._keys: dict[int, Hashable] = {}

    @property
    def free(self) -> int:
        """Empty, or only cached."""
        return len(self._empty) + len(self.retention)

    @property
    def in_use(self) -> int:
        return self.total - self.free

    @property
    def cached(self) -> int:
        return len(self._by_key)

    def blocks_for(self, slots: int) -> int:
        return -(-slots // self.block_size)

    def find(self, keys: Iterable[Hashable]) -> list[int]:
        """The cached blocks, up to the first key that has none. `share` takes them."""
        found = []
        for key in keys:
            if (block := self._by_key.get(key)) is None:
                break
            found.append(block)
        return found

    def references(self, block: int) -> int:
        return self._references[block]

    def share(self, blocks: Iterable[int]) -> list[int]:
        """Another table of the same blocks."""
        table = list(blocks)
        for block in table:
            if not self._references[block]:
                self.retention.take(self._keys[block])
            self._references[block] += 1
        return table

    def allocate(self, count: int) -> list[int]:
        """The caller has checked that enough are free."""
        return [self._allocate() for _ in range(count)]

    def release(self, blocks: Iterable[int]) -> None:
        """Those that come first are evicted first."""
        for block in blocks:
            self._references[block] -= 1
            if self._references[block]:
                continue
            if block in self._keys:
                self.retention.rest(self._keys[block])
            else:
                self._empty.append(block)

    def own(self, block: int) -> int:
        """A block to write in place of this one. If it is another, the caller copies the content."""
        if self._references[block] > 1:
            self._references[block] -= 1
            return self._allocate()
        if block in self._keys:
            del self._by_key[self._keys.pop(block)]
        return block

    def publish(self, block: int, key: Hashable) -> None:
        """A full block. If the key already has one, that stays."""
        if key not in self._by_key and block not in self._keys:
            self._by_key[key], self._keys[block] = block, key

    def forget(self, keys: Iterable[Hashable]) -> None:
        for key in keys:
            if (block := self._by_key.pop(key, None)) is not None:
                del self._keys[block]
                if not self._references[block]:
                    self.retention.take(key)
                    self._empty.append(block)

    def reset(self) -> None:
        """Empties the cache. Running sequences keep their blocks."""
        self.retention.end_all()
        self.forget(list(self._by_key))

    def _allocate(self) -> int:
        if not self._empty:
            self.forget([self.retention.evict()])
            self.evictions += 1
        block = self._empty.pop()
        self._references[block] = 1
        return block
