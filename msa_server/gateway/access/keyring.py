"""A gateway's copy of the keys."""

import asyncio
import contextlib
import time
from collections.abc import Iterable
from contextvars import ContextVar

from msa_core.errors import MsaError, PermissionDenied, Unauthenticated, quoted
from msa_core.proto import api
from msa_core.rpc.handling import BEARER
from msa_server.gateway.catalog import keys
from msa_server.gateway.catalog.database import Database
from msa_server.gateway.catalog.keys import Credential

REFRESH_SECONDS = 1.0
# The key that the current call came with. None on a server without keys, and within the process.
KEY: ContextVar[api.Key | None] = ContextVar("key", default=None)


def key_name() -> str:
    return key.name if (key := KEY.get()) else ""


class Keyring:
    def __init__(self, catalog: Database) -> None:
        # Set where the gateway mustn't fall open if its last key is deleted.
        self.required = False
        self._catalog = catalog
        # By their secrets' digests. A key that is being rotated has two.
        self._credentials: dict[str, Credential] = {}
        self._refreshing = asyncio.Lock()

    def __len__(self) -> int:
        return len(self._newest())

    def every(self) -> Iterable[api.Key]:
        return self._newest().values()

    async def refresh(self) -> None:
        async with self._refreshing:
            self._credentials = await self._catalog.read(keys.credentials)

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(REFRESH_SECONDS)
            with contextlib.suppress(MsaError):  # Without the catalog, the keys are those we know.
                await self.refresh()

    def identify(self, secret: str) -> api.Key | None:
        """None if there are no keys, and anybody may do anything."""
        if not self._credentials and not self.required:
            return None
        digest = keys.secret_digest(secret)
        credential = self._credentials.get(digest)
        if not credential:
            raise Unauthenticated(
                "the API key isn't valid"
                if secret
                else "this server needs an API key, as MSA_API_KEY or a bearer token"
            )
        if time.time() >= credential.expires:
            fate = "has expired" if digest == credential.digest else "has been rotated, and this is its old secret"
            raise Unauthenticated(f"the key {quoted(credential.key.name)} {fate}")
        return credential.key

    def require_operator(self) -> None:
        """For naming a new model. A call from within the process has no secret, and is the operator's own."""
        key = self.identify(BEARER.get()) if BEARER.get() else None
        if key and not keys.allows(key, api.SCOPE_ADMIN, keys.EVERY_BANK):
            raise PermissionDenied("naming a model that no bank uses yet needs the admin scope on every bank")

    def cache_salt(self, secret: str, salt: str) -> str:
        """What keeps a caller's cached prompts apart from other keys', and from those with another `salt`."""
        credential = self._credentials.get(keys.secret_digest(secret))
        return _cache_salt(credential.digest, salt) if credential else salt

    def cache_salts(self, bank: str) -> list[str]:
        """Those of the callers who may read the bank, when they give no salt of their own."""
        readers = [digest for digest, key in self._newest().items() if keys.allows(key, api.SCOPE_READ, bank)]
        return [_cache_salt(digest, "") for digest in readers] if self._credentials else [""]

    def _newest(self) -> dict[str, api.Key]:
        return {credential.digest: credential.key for credential in self._credentials.values()}


def _cache_salt(secret_digest: str, salt: str) -> str:
    return keys.secret_digest(f"{secret_digest}/{salt}")
