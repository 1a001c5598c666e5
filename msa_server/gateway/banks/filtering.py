"""Works out which passages a request's filter allows, once per filter and version of the bank."""

from cachetools import LRUCache
from google.protobuf.struct_pb2 import Struct

from msa_server.gateway.catalog import labels
from msa_server.gateway.catalog.banks import Bank
from msa_server.gateway.catalog.database import Database
from msa_server.gateway.catalog.filters import parse_filter

_KEPT = 64


class Filters:
    def __init__(self, catalog: Database) -> None:
        self._catalog = catalog
        self._recent: LRUCache[tuple[str, int, int, bytes], bytes] = LRUCache(_KEPT)

    async def allowed(self, bank: Bank, filter: Struct) -> bytes | None:
        """A bit per passage number, or None for the empty filter."""
        if not filter.fields:
            return None
        key = (bank.uuid, bank.version, bank.visible_mark, filter.SerializeToString(deterministic=True))
        if (bits := self._recent.get(key)) is None:
            bits = await self._catalog.read(labels.allowed, bank, parse_filter(filter))
            self._recent[key] = bits
        return bits
