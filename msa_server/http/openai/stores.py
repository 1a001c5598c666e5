"""Vector stores. A store is a bank, whose name is its id, and a record has what else the OpenAI API says of it."""

import time
from dataclasses import replace
from typing import Any

from msa_core.errors import NotFound, quoted
from msa_core.proto import api
from msa_server.client.asynchronous import client_of
from msa_server.client.results import SearchHit
from msa_server.gateway.access.guard import Guard
from msa_server.gateway.catalog import banks, records
from msa_server.gateway.catalog.banks import Bank
from msa_server.gateway.catalog.database import Database
from msa_server.gateway.catalog.records import Kind, Record
from msa_server.http.openai.objects import DAY_SECONDS, new_id
from msa_server.http.openai.scores import chance
from msa_server.http.openai.store_bodies import Searching

# A store's use is noted at most so often.
_ACTIVITY_SECONDS = 3600


class Stores:
    def __init__(self, guard: Guard, catalog: Database) -> None:
        self._guard = guard
        self._catalog = catalog
        self._client = client_of(guard)

    async def bank(self, id: str, scope: "api.Scope") -> Bank:
        self._guard.require(scope, id)
        if bank := await self._catalog.read(banks.find, id):
            return bank
        raise NotFound(f"there is no vector store {quoted(id)}")

    async def ids(self) -> list[str]:
        return [bank.name for bank in await self._client.banks()]

    async def create(self, settings: dict[str, Any]) -> str:
        id = (await self._client.create_bank(new_id("vs_"))).name
        await self._keep(Record(Kind.STORE, id, id, settings))
        return id

    async def change(self, id: str, settings: dict[str, Any]) -> None:
        # An expiry deletes the bank, as only an admin may.
        await self.bank(id, api.SCOPE_ADMIN if settings.get("expires_after") else api.SCOPE_WRITE)
        record = await self.record(id)
        await self._keep(replace(record, body=record.body | settings))

    async def delete(self, id: str) -> None:
        await self.bank(id, api.SCOPE_ADMIN)
        await self._client.delete_bank(id)

    async def record(self, id: str) -> Record:
        """A bank that was made in another way has none stored."""
        stored = await self._catalog.read(records.find, Kind.STORE, id, id)
        return stored or Record(Kind.STORE, id, id, {"name": id}, created=0)

    async def note_use(self, id: str) -> None:
        record = await self.record(id)
        if record.expires and time.time() - record.body["last_active_at"] > _ACTIVITY_SECONDS:
            await self._keep(record)

    async def search(self, id: str, query: str, searching: Searching) -> list[SearchHit]:
        """Their scores run from 0 to 1."""
        await self.bank(id, api.SCOPE_READ)
        await self.note_use(id)
        found = await self._client.search(query, bank=id, limit=searching.max_num_results, filter=searching.filter)
        hits = [replace(hit, score=chance(hit.score)) for hit in found.hits]
        return [hit for hit in hits if hit.score >= searching.threshold]

    async def _keep(self, record: Record) -> None:
        now, expiry = time.time(), record.body.get("expires_after")
        expires = now + expiry["days"] * DAY_SECONDS if expiry else None
        active = replace(record, body=record.body | {"last_active_at": int(now)}, expires=expires)
        await self._catalog.write(records.SCOPE, records.put, active)
