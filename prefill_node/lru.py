"""Tensors kept by name within a budget of bytes."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Generic, TypeVar

from torch import Tensor

from msa_core.kv.retention import Retention

Key = TypeVar("Key", bound=Hashable)


class TensorCache(Generic[Key]):
    """Entries never change, and one that is evicted lives on for whoever holds it, so nothing counts references."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.size = 0
        self.evictions = 0
        self.retention: Retention[Key] = Retention()
        self._entries: dict[Key, Sequence[Tensor]] = {}

    def get(self, key: Key) -> Sequence[Tensor] | None:
        if (entry := self._entries.get(key)) is not None:
            self.retention.rest(key)
        return entry

    def put(self, key: Key, entry: Sequence[Tensor]) -> None:
        """The tensors must own their memory, and not be views of something larger."""
        self.forget([key])
        self._entries[key] = entry
        self.size += sum(tensor.nbytes for tensor in entry)
        self.retention.rest(key)
        while self.size > self.capacity:
            self.forget([self.retention.evict()])
            self.evictions += 1

    def forget(self, keys: Iterable[Key]) -> None:
        for key in keys:
            self.retention.take(key)
            self.size -= sum(tensor.nbytes for tensor in self._entries.pop(key, ()))

    def reset(self) -> None:
        self.retention.end_all()
        self.forget(list(self._entries))
