"""Holds back a heavy caller's prompts while a light caller has a request under way.

Each engine shares itself fairly, but sees only its part of a request. Without this, the heavy caller would keep the
prefill nodes, the handoffs and the gateway busy while the light one is decoding.
"""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import AsyncIterator, Mapping
from weakref import WeakValueDictionary

from msa_core.runtime.fairness import CALLER, CROWD
from msa_server.gateway.nodes.cluster import Cluster

# A light caller that has left may send its next request in a moment.
_REMEMBERED_SECONDS = 1.0
_LONGEST_REST_SECONDS = 2.0
# Prompts that a prefill node runs together at little cost to each.
_PROMPTS_ON_CPU = 1
_PROMPTS_ON_GPU = 16


class Throttle:
    def __init__(self, cluster: Cluster, requests: Mapping[str, int]) -> None:
        """`requests` has how many each caller has under way."""
        self._cluster = cluster
        self._requests = requests
        self._prompts: Counter[str] = Counter()
        self._queues: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._released = asyncio.Event()
        # When there last were several callers, and the fewest requests that one had.
        self._last_shared = (-_REMEMBERED_SECONDS, 0)

    @contextlib.asynccontextmanager
    async def prompting(self) -> AsyncIterator[None]:
        """For the work of the current call on a prefill node."""
        caller = CALLER.get()
        async with self._queues.setdefault(caller, asyncio.Lock()):
            while self._must_wait(caller):
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_REMEMBERED_SECONDS / 4):
                        await self._released.wait()
        self._prompts[caller] += 1
        began = time.monotonic()
        try:
            yield
        finally:
            if self._is_heavy(caller):  # Its place stays taken for as long again, which leaves others half the time.
                rest = min(time.monotonic() - began, _LONGEST_REST_SECONDS)
                asyncio.get_running_loop().call_later(rest, self._release, caller)
            else:
                self._release(caller)

    def _release(self, caller: str) -> None:
        self._prompts[caller] -= 1
        if not self._prompts[caller]:
            del self._prompts[caller]
        self._released.set()
        self._released = asyncio.Event()

    def _must_wait(self, caller: str) -> bool:
        if not self._is_heavy(caller):
            return False
        devices = [member.status.device for member in self._cluster.healthy("prefill")]
        room = sum(_PROMPTS_ON_CPU if device == "cpu" else _PROMPTS_ON_GPU for device in devices)
        return self._prompts[caller] >= max(room, self._share())

    def _is_heavy(self, caller: str) -> bool:
        return self._requests.get(caller, 0) > CROWD * self._share()

    def _share(self) -> int:
        """The fewest requests that a caller has."""
        share = min(self._requests.values(), default=0)
        if len(self._requests) > 1:
            self._last_shared = (time.monotonic(), share)
        elif time.monotonic() - self._last_shared[0] < _REMEMBERED_SECONDS:
            share = min(share, self._last_shared[1])
        return share
