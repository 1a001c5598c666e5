"""The account of what a memory node holds on its GPU, over all banks."""

import logging
import math
from collections.abc import Callable
from typing import Protocol
from weakref import WeakSet

log = logging.getLogger(__name__)


class KeyHolder(Protocol):
    def round_keys(self) -> None: ...


class Budget:
    """Routing keys come first: pooled K/V give way to them, and then, if `may_round`, all keys become int8.

    `evict` is asked to take at least so many bytes of pooled K/V off the device, and returns how many it took.
    """

    def __init__(
        self, size: float = math.inf, evict: Callable[[int], int] = lambda size: 0, may_round: bool = False
    ) -> None:
        self.used = 0
        # True once keys have had to be rounded to fit. Those that come later are rounded too.
        self.rounded = False
        self.holders: WeakSet[KeyHolder] = WeakSet()
        self._size = size
        self._evict = evict
        self._may_round = may_round

    @property
    def free(self) -> float:
        return self._size - self.used

    def make_room(self, size: int) -> int:
        """Evicts pooled K/V until `size` bytes are free. Returns how many of those bytes are."""
        if size > self.free:
            self.evict(math.ceil(size - self.free))
        return int(min(size, self.free))

    def evict(self, size: int) -> bool:
        """False if no pooled K/V were left on the device."""
        freed = self._evict(size)
        self.used -= freed
        return freed > 0

    def round_keys(self) -> bool:
        """False if they are rounded already, or may not be."""
        if self.rounded or not self._may_round:
            return False
        log.info("the routing keys no longer fit on the device as stored, so it holds them in int8; scores stay exact")
        self.rounded = True
        for holder in list(self.holders):
            holder.round_keys()
        return True
