"""Hands out KV blocks. A block holds `block_size` slots at every layer.

A block has as many references as tables that name it. One that has been published under a key stays
findable after its last reference, until its room is needed.
"""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

from msa_core.kv.retention import Retention, Session


class BlockPool:
    def __init__(self, total: int, block_size: int) -> None:
        self.total = total
        self.block_size = block_size
        self.evictions = 0
        # No block from this one on has ever been handed out.
        self.high_water = 0
        # Knows a cached block by its first key, since a session may outlive the block.
        self.retention: Retention[Hashable] = Retention()
        self._references = [0] * total
        # A stack, so that a light load keeps reusing the same few pages of the pool.
        self._empty = list(reversed(range(total)))
        self._by_key: dict[Hashable, int] = {}
        self._keys: dict[int, list[Hashable]] = {}

    @property
    def free(self) -> int:
        """Empty, or only cached."""
        return len(self._empty) + len(self.retention)

    @property
    def in_use(self) -> int:
        return self.total - self.free

    @property
    def cached(self) -> int:
        return len(self._keys)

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
                self.retention.take(self._keys[block][0])
            self._references[block] += 1
        return table

    def allocate(self, count: int) -> list[int]:
        """The caller has checked that enough are free. They come in order, since neighbours travel as one piece."""
        return sorted(self._allocate() for _ in range(count))

    def release(self, blocks: Iterable[int]) -> None:
        """Those that come first are evicted first."""
        for block in blocks:
            self._references[block] -= 1
            if self._references[block]:
                continue
            if block in self._keys:
                self.retention.rest(self._keys[block][0])
            else:
                self._empty.append(block)

    def own(self, block: int) -> int:
        """A block to write in place of this one. If it is another, the caller copies the content."""
        if self._references[block] > 1:
            self._references[block] -= 1
            return self._allocate()
        self._unpublish(block)
        return block

    def take_over(self, key: Hashable) -> int:
        """The cached block of that key, which nothing uses. It loses its other keys, whose content may be rewritten."""
        [block] = self.share([self._by_key[key]])
        self._unpublish(block)
        self.publish(block, key)
        return block

    def publish(self, block: int, key: Hashable) -> None:
        """A full block that is in use. If the key already has one, that stays."""
        if key not in self._by_key:
            self._by_key[key] = block
            self._keys.setdefault(block, []).append(key)

    def keep(self, session: Session, keys: Iterable[Hashable]) -> None:
        """Their blocks are evicted after all others, and in this order."""
        blocks = dict.fromkeys(self._by_key[key] for key in keys if key in self._by_key)
        self.retention.keep(session, [self._keys[block][0] for block in blocks])

    def end_session(self, id: str) -> list[Hashable] | None:
        """Forgets the blocks that only it kept, and returns all of their keys. None if there is no such session."""
        kept = self.retention.end(id)
        return None if kept is None else self._forget(kept)

    def reset(self) -> None:
        """Empties the cache. Running sequences keep their blocks."""
        self.retention.end_all()
        self._forget(list(self._by_key))

    def forget_where(self, unwanted: Callable[[Any], bool]) -> None:
        """Drops the cached blocks whose keys are `unwanted`."""
        self._forget(list(filter(unwanted, self._by_key)))

    def _forget(self, keys: Iterable[Hashable]) -> list[Hashable]:
        forgotten = []
        for key in keys:
            if (block := self._by_key.get(key)) is None:
                continue
            if not self._references[block]:
                self.retention.take(self._keys[block][0])
                self._empty.append(block)
            forgotten += self._unpublish(block)
        return forgotten

    def _unpublish(self, block: int) -> list[Hashable]:
        keys = self._keys.pop(block, [])
        for key in keys:
            del self._by_key[key]
        return keys

    def _allocate(self) -> int:
        if not self._empty:
            self._forget([self.retention.evict()])
            self.evictions += 1
        block = self._empty.pop()
        self._references[block] = 1
        self.high_water = max(self.high_water, block + 1)
        return block
