"""A gateway's copy of the keys."""

import asyncio
import contextlib
from collections.abc import Iterable

from msa_core.errors import MsaError, PermissionDenied, Unauthenticated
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

    def __len__(self) -> int:
        return len(self._keys)

    def every(self) -> Iterable[api.Key]:
        return self._keys.values()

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


def _cache_salt(secret_digest: str, salt: str) -> str:
    return keys.secret_digest(f"{secret_digest}/{salt}")
