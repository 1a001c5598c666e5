"""Counts what each key uses, and holds it to its token quota.

No request waits for the catalog: counts are written, and those of other gateways read, once a second.
"""

import asyncio
import contextlib
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterable
from datetime import UTC, datetime

from sqlalchemy import Connection

from msa_core.errors import MsaError, OverQuota, quoted
from msa_core.proto import api
from msa_server.gateway.access.keyring import KEY, key_name
from msa_server.gateway.catalog import keys, usage
from msa_server.gateway.catalog.database import Database
from msa_server.gateway.catalog.usage import Account, Counts

_WRITE_SECONDS = 1.0


class Ledger:
    def __init__(
        self, catalog: Database, known_keys: Callable[[], Iterable[api.Key]], clock: Callable[[], float] = time.time
    ) -> None:
        self._catalog = catalog
        self._known_keys = known_keys
        self._clock = clock
        self._id = uuid.uuid4().hex
        self._totals: dict[Account, Counts] = {}
        self._written: dict[Account, Counts] = {}
        # By name, each key's latest call that the catalog hasn't been told of.
        self._last_uses: dict[str, float] = {}
        # By name and the first day of the period: all gateways' tokens as of the last reading, and ours since.
        self._spent: dict[tuple[str, str], int] = {}
        self._spent_since: Counter[tuple[str, str]] = Counter()
        self._syncing = asyncio.Lock()

    def note_use(self, key: api.Key) -> None:
        self._last_uses[key.name] = self._clock()

    def require_tokens(self) -> None:
        """For the current call's key. Requests that have begun run to their end, and so may overdraw."""
        if (key := KEY.get()) and key.token_quota:
            period = self._period_of(key)
            if self._spent.get(period, 0) + self._spent_since[period] >= key.token_quota:
                unit = "month" if key.quota_period == api.PERIOD_MONTH else "day"
                raise OverQuota(f"the key {quoted(key.name)} has used its quota of {key.token_quota} tokens a {unit}")

    def count(self, bank: str, prompt_tokens: int, completion_tokens: int) -> None:
        """One request of the current call's key."""
        account, counts = Account(key_name(), self._today(), bank), Counts(1, prompt_tokens, completion_tokens)
        self._totals[account] = self._totals.get(account, Counts()).plus(counts)
        if (key := KEY.get()) and key.token_quota:
            self._spent_since[self._period_of(key)] += counts.tokens

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_WRITE_SECONDS)
            await self.sync_if_possible()

    async def sync_if_possible(self) -> None:
        with contextlib.suppress(MsaError):  # The counts are kept until the catalog is back.
            await self.sync()

    async def sync(self) -> None:
        async with self._syncing:
            totals, last_uses, counted = dict(self._totals), dict(self._last_uses), self._spent_since.copy()
            if news := {account: counts for account, counts in totals.items() if counts != self._written.get(account)}:
                await self._catalog.write(usage.SCOPE, usage.record, self._id, news)
                self._written = totals
                self._forget_past_days()
            if periods := [self._period_of(key) for key in self._known_keys() if key.token_quota]:
                self._spent = await self._catalog.read(_tokens_in, periods)
            self._spent_since -= counted
            if last_uses:
                await self._catalog.write(keys.SCOPE, keys.note_uses, last_uses)
                self._last_uses = dict(self._last_uses.items() - last_uses.items())

    def _forget_past_days(self) -> None:
        """Yesterday is kept, in case the clock is set back."""
        yesterday = _day_of(self._clock() - 86_400)
        for account, counts in list(self._written.items()):
            if account.day < yesterday and counts == self._totals[account]:
                del self._totals[account], self._written[account]

    def _period_of(self, key: api.Key) -> tuple[str, str]:
        return key.name, keys.period_start(key, self._clock())

    def _today(self) -> str:
        return _day_of(self._clock())


def _day_of(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).date().isoformat()


def _tokens_in(db: Connection, periods: list[tuple[str, str]]) -> dict[tuple[str, str], int]:
    return {period: usage.tokens_since(db, *period) for period in periods}
