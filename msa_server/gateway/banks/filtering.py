"""Works out which passages a request's filter allows, and keeps that up to date as the bank changes."""

import json
from typing import Any

from cachetools import LRUCache

from msa_core.kv.keys import digest
from msa_server.gateway.catalog import labels
from msa_server.gateway.catalog.banks import Bank
from msa_server.gateway.catalog.database import Database
from msa_server.gateway.catalog.filters import all_of, parse_filter
from msa_server.gateway.text.memories import OWNER, recallable_by

_KEPT_BYTES = 128 << 20
_KEPT_BANKS = 4096
# What an entry takes beside its bits, roughly.
_ENTRY_BYTES = 4096


class Filters:
    def __init__(self, catalog: Database) -> None:
        self._catalog = catalog
        self._recent: LRUCache[tuple[str, bytes], labels.Allowed] = LRUCache(
            _KEPT_BYTES, lambda allowed: _ENTRY_BYTES + len(allowed.bits)
        )
        self._have_memories: LRUCache[tuple[str, int, int], bool] = LRUCache(_KEPT_BANKS)

    async def recallable(self, bank: Bank, filter: dict[str, Any], user: str) -> bytes | None:
        """As `allowed`, without other users' memories."""
        state = (bank.uuid, bank.version, bank.visible_mark)
        if (has_memories := self._have_memories.get(state)) is None:
            has_memories = self._have_memories[state] = await self._catalog.read(labels.has_key, bank, OWNER)
        if not has_memories:
            return await self.allowed(bank, filter)
        return await self.allowed(bank, all_of(filter, recallable_by(user)))

    async def allowed(self, bank: Bank, filter: dict[str, Any]) -> bytes | None:
        """A bit per passage number, or None for the empty filter."""
        if not filter:
            return None
        key = (bank.uuid, digest(json.dumps(filter).encode()))
        known = self._recent.get(key)
        if known and (known.bank.version, known.bank.visible_mark) == (bank.version, bank.visible_mark):
            return known.bits
        parsed = parse_filter(filter)
        if not bank.next_number:
            return b""
        self._recent[key] = latest = await self._catalog.read(labels.allowed, bank, parsed, known)
        return latest.bits
