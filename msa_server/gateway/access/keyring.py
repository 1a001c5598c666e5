"""A gateway's copy of the keys, with each one's rate."""

import asyncio
import contextlib
import math
import time

from msa_core.errors import Exhausted, MsaError, PermissionDenied, Unauthenticated, quoted
from msa_core.proto import api
from msa_core.rpc.server import BEARER
from msa_server.gateway.catalog import keys
from msa_server.gateway.catalog.database import Database

REFRESH_SECONDS = 1.0


class Keyring:
    def __init__(self, catalog: Database) -> None:
        # Set where the gateway mustn't fall open if its last key is deleted.
        self.required = False
        self._catalog = catalog
        self._keys: dict[str, api.Key] = {}
        self._refreshing = asyncio.Lock()
        # By name: the requests that a key has in hand, and as of when.
        self._buckets: dict[str, tuple[float, float]] = {}

    def __len__(self) -> int:
        return len(self._keys)

    async def refresh(self) -> None:
        async with self._refreshing:
            self._keys = await self._catalog.read(keys.every)

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(REFRESH_SECONDS)
            with contextlib.suppress(MsaError):  # Without the catalog, the keys are those we know.
                await self.refresh()

    def identify(self, secret: str) -> api.Key | None:
        """None if there are no keys, and anybody may do anything."""
        if not self._keys and not self.required:
            return None
        if key := self._keys.get(keys.secret_digest(secret)):
            return key
        raise Unauthenticated(
            "the API key isn't valid" if secret else "this server needs an API key, as MSA_API_KEY or a bearer token"
        )

    def require_operator(self) -> None:
        """For naming a new model. A call from within the process has no secret, and is the operator's own."""
        key = self.identify(BEARER.get()) if BEARER.get() else None
        if key and not keys.allows(key, api.SCOPE_ADMIN, keys.EVERY_BANK):
            raise PermissionDenied("naming a model that no bank uses yet needs the admin scope on every bank")

    def cache_salt(self, secret: str, salt: str) -> str:
        """What keeps a caller's cached prompts apart from other keys', and from those with another `salt`."""
        return _cache_salt(keys.secret_digest(secret), salt) if self._keys else salt

    def cache_salts(self, bank: str) -> list[str]:
        """Those of the callers who may read the bank, when they give no salt of their own."""
        readers = [name for name, key in self._keys.items() if keys.allows(key, api.SCOPE_READ, bank)]
        return [_cache_salt(name, "") for name in readers] if self._keys else [""]

    def charge(self, key: api.Key, requests: int) -> None:
        """A second's worth may come at once. A batch may overdraw, and later calls then wait."""
        if key.rate and requests:
            now, (credit, then) = time.monotonic(), self._buckets.get(key.name, (math.inf, 0.0))
            credit = min(credit + (now - then) * key.rate, max(1.0, key.rate))
            if credit < 1:
                raise Exhausted(
                    f"the key {quoted(key.name)} is limited to {key.rate:g} requests a second", (1 - credit) / key.rate
                )
            self._buckets[key.name] = (credit - requests, now)


def _cache_salt(secret_digest: str, salt: str) -> str:
    return keys.secret_digest(f"{secret_digest}/{salt}")
