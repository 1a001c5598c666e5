"""This gateway's leases: the versions that its requests read, and the banks that it encodes."""

import asyncio
import contextlib
import time
import uuid
from collections.abc import Iterator

from cachetools import TTLCache

from msa_core.errors import MsaError
from msa_server.gateway.catalog import leases
from msa_server.gateway.catalog.banks import Bank
from msa_server.gateway.catalog.database import Database

_PUBLISH_SECONDS = 0.5
_RENEW_SECONDS = leases.SECONDS / 3
_MOST_CLAIMS = 1024
# So that one stuck stream can't keep deleted text from being purged.
LONGEST_REQUEST_SECONDS = 3600


class Presence:
    def __init__(self, catalog: Database) -> None:
        self.id = uuid.uuid4().hex
        self._catalog = catalog
        self._reads: dict[object, tuple[str, int, float]] = {}
        # The banks whose claims needn't be renewed yet.
        self._claims: TTLCache[str, bool] = TTLCache(_MOST_CLAIMS, _RENEW_SECONDS)
        self._has_claimed = False
        self._published: dict[str, int] = {}

    @contextlib.contextmanager
    def reading(self, bank: Bank) -> Iterator[None]:
        """Nothing that the bank's visible version holds is purged while the block runs."""
        key = object()
        self._reads[key] = (bank.uuid, bank.visible_version, time.monotonic())
        try:
            yield
        finally:
            del self._reads[key]

    def oldest(self) -> dict[str, int]:
        """By bank, the earliest version being read."""
        since = time.monotonic() - LONGEST_REQUEST_SECONDS
        return {uuid: version for uuid, version, began in sorted(self._reads.values(), reverse=True) if began > since}

    async def claim(self, bank: Bank) -> bool:
        """False if another gateway is working through the bank's backlog."""
        if bank.uuid in self._claims:
            return True
        if ours := await self._catalog.write(bank.name, leases.claim, bank, self.id):
            self._claims[bank.uuid] = self._has_claimed = True
        return ours

    async def keep_claim(self, bank: Bank) -> None:
        while True:
            with contextlib.suppress(MsaError):
                await self.claim(bank)
            await asyncio.sleep(_PUBLISH_SECONDS)

    async def run(self) -> None:
        renewed = 0.0
        while True:
            await asyncio.sleep(_PUBLISH_SECONDS)
            oldest = self.oldest()
            if oldest != self._published or (oldest and time.monotonic() - renewed > _RENEW_SECONDS):
                with contextlib.suppress(MsaError):  # The next turn tries again.
                    await self._catalog.write(leases.SCOPE, leases.set_reading, self.id, oldest)
                    self._published, renewed = oldest, time.monotonic()

    async def leave(self) -> None:
        """Saves the next gateway the wait for our leases to lapse."""
        if self._has_claimed or self._published:
            with contextlib.suppress(MsaError):
                await self._catalog.write(leases.SCOPE, leases.release, self.id)
