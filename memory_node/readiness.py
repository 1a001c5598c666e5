"""Whether a memory node could stand in for another replica of its shard.

Only a gateway knows what the shard should hold, so the node waits for one to say that it has it all.
"""

import secrets
import time
from collections.abc import Callable

# A node that no gateway has called for this long stands in for nobody. It is ready until one calls.
ALONE_SECONDS = 30.0


class Readiness:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        # Names this process, so that what a gateway found of the one before it doesn't count.
        self.epoch = secrets.randbelow(2**63) + 1
        self._clock = clock
        self._started = clock()
        self._heard = False
        self._caught_up = False

    @property
    def is_ready(self) -> bool:
        return self._caught_up if self._heard else self._clock() - self._started > ALONE_SECONDS

    def hear(self, caught_up_epoch: int) -> None:
        """From a gateway. Once it has caught up, a node stays ready while later writes reach it."""
        self._heard = True
        self._caught_up |= caught_up_epoch == self.epoch
