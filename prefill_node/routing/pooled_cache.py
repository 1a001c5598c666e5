"""Pooled K/V that were fetched lately, in host memory."""

from collections import OrderedDict
from collections.abc import Collection

from torch import Tensor


class PooledCache:
    """A bank's UUID and a number name content that never changes. The least recently used go first."""

    def __init__(self, capacity: int) -> None:
        """In bytes."""
        self.queries = 0
        self.hits = 0
        self._capacity = capacity
        self._size = 0
        self._entries: OrderedDict[tuple[str, int, int], Tensor] = OrderedDict()

    def find(self, uuid: str, layer: int, numbers: Collection[int]) -> dict[int, Tensor]:
        found = {
            number: self._entries[uuid, layer, number] for number in numbers if (uuid, layer, number) in self._entries
        }
        for number in found:
            self._entries.move_to_end((uuid, layer, number))
        self.queries += len(numbers)
        self.hits += len(found)
        return found

    def store(self, uuid: str, layer: int, fetched: dict[int, Tensor]) -> None:
        for number, kv in fetched.items():
            if (uuid, layer, number) not in self._entries:
                self._entries[uuid, layer, number] = kv
                self._size += kv.nbytes
        while self._size > self._capacity:
            self._size -= self._entries.popitem(last=False)[1].nbytes

    def forget_banks(self, uuids: Collection[str]) -> None:
        for key in [key for key in self._entries if key[0] in uuids]:
            self._size -= self._entries.pop(key).nbytes

    def reset(self) -> None:
        self._entries.clear()
        self._size = 0
