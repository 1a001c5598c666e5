"""Pooled K/V that were fetched lately, in host memory."""

from collections.abc import Collection

from cachetools import LRUCache
from torch import Tensor


class PooledCache:
    """A bank's UUID and a number name content that never changes."""

    def __init__(self, capacity: int) -> None:
        """In bytes."""
        self.queries = 0
        self.hits = 0
        self._entries: LRUCache[tuple[str, int, int], Tensor] = LRUCache(capacity, lambda kv: kv.nbytes)

    def find(self, uuid: str, layer: int, numbers: Collection[int]) -> dict[int, Tensor]:
        cached = [number for number in numbers if (uuid, layer, number) in self._entries]
        self.queries += len(numbers)
        self.hits += len(cached)
        return {number: self._entries[uuid, layer, number] for number in cached}

    def store(self, uuid: str, layer: int, fetched: dict[int, Tensor]) -> None:
        for number, kv in fetched.items():
            if kv.nbytes <= self._entries.maxsize:
                self._entries[uuid, layer, number] = kv

    def forget_banks(self, uuids: Collection[str]) -> None:
        for key in [key for key in self._entries if key[0] in uuids]:
            del self._entries[key]

    def reset(self) -> None:
        self._entries.clear()
