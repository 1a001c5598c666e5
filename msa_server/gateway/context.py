"""The parts of a gateway that its calls share."""

from dataclasses import dataclass

from msa_core.checkpoint import Checkpoint
from msa_server.gateway.bank_settings import BankSettings
from msa_server.gateway.catalog import banks
from msa_server.gateway.catalog.banks import Bank
from msa_server.gateway.catalog.database import Database
from msa_server.gateway.cluster import Cluster
from msa_server.gateway.dispatch import Dispatcher
from msa_server.gateway.text.templates import Templates
from msa_server.gateway.text.tokenizer import Tokenizer
from msa_server.services import DEFAULT_BANK


@dataclass(frozen=True)
class Context:
    checkpoint: Checkpoint
    eos_token_ids: frozenset[int]
    tokenizer: Tokenizer
    templates: Templates
    catalog: Database
    cluster: Cluster
    nodes: Dispatcher

    async def bank(self, name: str) -> Bank:
        """The default bank always exists: until its first document, it reads as empty."""
        if name and name != DEFAULT_BANK:
            return await self.catalog.read(banks.get, name)
        stored = await self.catalog.read(banks.find, DEFAULT_BANK)
        return stored or self.empty_bank(DEFAULT_BANK)

    def empty_bank(self, name: str) -> Bank:
        return Bank(name, "", self.cluster.fingerprint, BankSettings.defaults(self.checkpoint))
