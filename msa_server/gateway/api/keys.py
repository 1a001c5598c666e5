"""The public calls on API keys, and on what they have used."""

import asyncio
from collections.abc import AsyncIterator
from datetime import date

from msa_core.errors import InvalidArgument, PermissionDenied, quoted
from msa_core.proto import api
from msa_core.rpc.services import Stream
from msa_core.transport.frames import FRAME_BYTES
from msa_server import limits
from msa_server.gateway.access.keyring import KEY, Keyring
from msa_server.gateway.access.ledger import Ledger
from msa_server.gateway.catalog import accounts, keys, usage
from msa_server.gateway.catalog.database import Database
from msa_server.gateway.catalog.dialects import EVERYTHING

_PAGE_ROWS = 4096


class KeyCalls:
    def __init__(self, catalog: Database, keyring: Keyring, ledger: Ledger) -> None:
        self._catalog = catalog
        self._keyring = keyring
        self._ledger = ledger

    async def create_key(self, request: api.CreateKeyRequest) -> api.CreateKeyResponse:
        secret = await self._catalog.write(keys.SCOPE, keys.create, request.key)
        await self._refresh()
        return api.CreateKeyResponse(secret=secret)

    async def list_keys(self, request: api.ListKeysRequest) -> api.ListKeysResponse:
        await self._ledger.sync_if_possible()
        return api.ListKeysResponse(keys=await self._catalog.read(keys.listing))

    async def update_key(self, request: api.UpdateKeyRequest) -> api.UpdateKeyResponse:
        await self._catalog.write(keys.SCOPE, keys.update, request.key)
        await self._refresh()
        return api.UpdateKeyResponse()

    async def rotate_key(self, request: api.RotateKeyRequest) -> api.RotateKeyResponse:
        overlap = request.overlap_seconds if request.HasField("overlap_seconds") else keys.OVERLAP_SECONDS
        secret = await self._catalog.write(keys.SCOPE, keys.rotate, request.name, overlap)
        await self._refresh()
        return api.RotateKeyResponse(secret=secret)

    async def delete_key(self, request: api.DeleteKeyRequest) -> api.DeleteKeyResponse:
        await self._catalog.write(keys.SCOPE, keys.delete, request.name)
        await self._refresh()
        return api.DeleteKeyResponse()

    async def export_accounts(self, request: api.ExportAccountsRequest) -> Stream[api.ExportAccountsResponse]:
        await self._ledger.sync_if_possible()
        data = await self._catalog.read(accounts.export)
        for start in range(0, len(data), FRAME_BYTES):
            yield api.ExportAccountsResponse(data=data[start : start + FRAME_BYTES])

    async def import_accounts(self, requests: AsyncIterator[api.ImportAccountsRequest]) -> api.ImportAccountsResponse:
        data = bytearray()
        async for request in requests:
            data += request.data
            limits.require_between("the bytes of the file of keys and usage", len(data), 0, limits.UPLOAD_BYTES)
        parsed = await asyncio.to_thread(accounts.parse, bytes(data))
        imported = await self._catalog.write(EVERYTHING, accounts.add_missing, parsed)
        await self._refresh()
        return api.ImportAccountsResponse(added=imported.added, conflicts=imported.conflicts)

    async def list_usage(self, request: api.ListUsageRequest) -> Stream[api.ListUsageResponse]:
        wanted = api.ListUsageRequest(
            key=_visible_key(request.key), bank=request.bank, since=_day(request.since), until=_day(request.until)
        )
        if not (wanted.key + wanted.bank).isprintable():
            raise InvalidArgument("a key's or a bank's name has only printable characters")
        await self._ledger.sync_if_possible()
        rows = await self._catalog.read(usage.daily, wanted)
        for start in range(0, len(rows), _PAGE_ROWS):
            yield api.ListUsageResponse(usage=rows[start : start + _PAGE_ROWS])

    async def _refresh(self) -> None:
        await self._keyring.refresh()
        await self._ledger.sync_if_possible()


def _visible_key(named: str) -> str:
    key = KEY.get()
    if not key or keys.allows(key, api.SCOPE_ADMIN, keys.EVERY_BANK):
        return named
    if named not in ("", key.name):
        raise PermissionDenied(f"the key {quoted(key.name)} may read only its own usage")
    return key.name


def _day(text: str) -> str:
    try:
        return date.fromisoformat(text).isoformat() if text else ""
    except ValueError:
        raise InvalidArgument(f"{quoted(text)} isn't a day such as 2026-01-31") from None
