"""Works out which passages a request's filter allows, once per filter and version of the bank."""

import json
from typing import Any

from cachetools import LRUCache

from msa_server.gateway.catalog import labels
from msa_server.gateway.catalog.banks import Bank
from msa_server.gateway.catalog.database import Database
from msa_server.gateway.catalog.filters import parse_filter

_KEPT = 64


class Filters:
    def __init__(self, catalog: Database) -> None:
        self._catalog = catalog
        self._recent: LRUCache[tuple[str, int, int, str], bytes] = LRUCache(_KEPT)

    async def allowed(self, bank: Bank, filter: dict[str, Any]) -> bytes | None:
        """A bit per passage number, or None for the empty filter."""
        if not filter:
            return None
        key = (bank.uuid, bank.version, bank.visible_mark, json.dumps(filter))
        if (bits := self._recent.get(key)) is None:
            bits = await self._catalog.read(labels.allowed, bank, parse_filter(filter))
            self._recent[key] = bits
        return bits
