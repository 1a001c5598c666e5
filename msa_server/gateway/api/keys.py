"""The public calls on API keys."""

from msa_core.proto import api
from msa_server.gateway.access.keyring import Keyring
from msa_server.gateway.catalog import keys
from msa_server.gateway.catalog.database import Database


class KeyCalls:
    def __init__(self, catalog: Database, keyring: Keyring) -> None:
        self._catalog = catalog
        self._keyring = keyring

    async def create_key(self, request: api.CreateKeyRequest) -> api.CreateKeyResponse:
        secret = await self._catalog.write(keys.SCOPE, keys.create, request.key)
        await self._keyring.refresh()
        return api.CreateKeyResponse(secret=secret)

    async def list_keys(self, request: api.ListKeysRequest) -> api.ListKeysResponse:
        return api.ListKeysResponse(keys=(await self._catalog.read(keys.every)).values())

    async def delete_key(self, request: api.DeleteKeyRequest) -> api.DeleteKeyResponse:
        await self._catalog.write(keys.SCOPE, keys.delete, request.name)
        await self._keyring.refresh()
        return api.DeleteKeyResponse()
