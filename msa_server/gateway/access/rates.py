"""Holds each key to its rate, over all gateways together.

Each gateway has the key's whole bucket, and takes from it what the others report through the catalog. So no request
waits for the catalog. What several gateways let through between two reports is a debt, which later calls wait out.
"""

import asyncio
import contextlib
import math
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from msa_core.errors import Exhausted, MsaError, quoted
from msa_core.proto import api
from msa_server.gateway.catalog import keys
from msa_server.gateway.catalog.database import Database

REPORT_SECONDS = 0.2
# An older report isn't charged: the bucket has overflowed since, and that credit would have paid for it.
_STALE_SECONDS = 2.0


@dataclass
class _Bucket:
    # The requests that the key has in hand, and as of when.
    credit: float = math.inf
    moment: float = 0.0

    def refill(self, rate: float) -> None:
        now = time.monotonic()
        self.credit = min(self.credit + (now - self.moment) * rate, max(1.0, rate))
        self.moment = now


class Rates:
    def __init__(self, catalog: Database, known_keys: Callable[[], Iterable[api.Key]]) -> None:
        self._catalog = catalog
        self._known_keys = known_keys
        # All three are by the keys' names.
        self._buckets: dict[str, _Bucket] = {}
        self._unreported: Counter[str] = Counter()
        self._spent: dict[str, int] = {}
        self._reported_at = 0.0

    def charge(self, key: api.Key, requests: int) -> None:
        """A second's worth may come at once. A batch may overdraw, and later calls then wait."""
        if not key.rate or not requests:
            return
        bucket = self._bucket(key)
        if bucket.credit < 1:
            limited = f"the key {quoted(key.name)} is limited to {key.rate:g} requests a second"
            raise Exhausted(limited, (1 - bucket.credit) / key.rate)
        bucket.credit -= requests
        self._unreported[key.name] += requests

    async def run(self) -> None:
        while True:
            limited = [key for key in self._known_keys() if key.rate]
            self._buckets = {key.name: self._buckets[key.name] for key in limited if key.name in self._buckets}
            if limited:
                with contextlib.suppress(MsaError):  # Without the catalog, each gateway holds the rate alone.
                    await self._report(limited)
            await asyncio.sleep(REPORT_SECONDS)

    async def _report(self, limited: list[api.Key]) -> None:
        ours, self._unreported = self._unreported, Counter()
        spent = await (self._catalog.write(keys.SCOPE, keys.spend, ours) if ours else self._catalog.read(keys.spent))
        is_fresh = time.monotonic() - self._reported_at < _STALE_SECONDS
        for key in limited:
            before = self._spent.get(key.name, math.inf)
            if is_fresh and (others := spent.get(key.name, 0) - before - ours[key.name]) > 0:
                self._bucket(key).credit -= others
        self._spent = spent
        self._reported_at = time.monotonic()

    def _bucket(self, key: api.Key) -> _Bucket:
        bucket = self._buckets.setdefault(key.name, _Bucket())
        bucket.refill(key.rate)
        return bucket
