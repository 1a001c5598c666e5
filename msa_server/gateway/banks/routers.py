"""What the gateway knows of banks' routers."""

from msa_core.checkpoint.router_file import RouterHeader, stamped
from msa_core.errors import NotFound
from msa_server.gateway.catalog import banks
from msa_server.gateway.catalog.banks import Bank
from msa_server.gateway.catalog.database import Database

_OUTGROWN = 8
# Until a bank is several times this size, reranking covers for any router.
_SMALL_CHUNKS = 64


class Routers:
    def __init__(self, catalog: Database) -> None:
        self._catalog = catalog
        # By content hash, so it never goes stale.
        self._fitted_at: dict[str, int | None] = {}

    async def outgrown(self, bank: Bank) -> bool:
        if not bank.router or bank.chunks < _OUTGROWN * _SMALL_CHUNKS:
            return False
        if bank.router not in self._fitted_at:
            try:
                data = await self._catalog.read(banks.router, bank.router)
            except NotFound:
                return False
            self._fitted_at[bank.router] = RouterHeader.read(data).bank_chunks
        size = self._fitted_at[bank.router]
        return size is not None and bank.chunks >= _OUTGROWN * size


def fitted_to(bank: Bank, data: bytes) -> bytes:
    return stamped(data, bank.fingerprint.weights, bank.chunks)
