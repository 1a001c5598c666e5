"""The parts of a gateway that its calls share."""

from dataclasses import dataclass, field

from msa_core.checkpoint import Checkpoint
from msa_core.checkpoint.fingerprint import Fingerprint
from msa_core.runtime.precedence import Precedence
from msa_server.gateway.answering.filtering import Filters
from msa_server.gateway.bank_settings import BankSettings
from msa_server.gateway.catalog import banks
from msa_server.gateway.catalog.banks import Bank
from msa_server.gateway.catalog.database import Database
from msa_server.gateway.cluster import Cluster
from msa_server.gateway.dispatch import Dispatcher
from msa_server.gateway.drafting import Drafter
from msa_server.gateway.monitoring import Monitor
from msa_server.gateway.routers import Routers
from msa_server.gateway.text.templates import Templates
from msa_server.gateway.text.tokenizer import Tokenizer
from msa_server.gateway.upkeep.presence import Presence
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
    presence: Presence
    filters: Filters
    routers: Routers
    # Of requests that wait for a token, over documents that wait to be split.
    questions: Precedence = field(default_factory=Precedence)
    monitor: Monitor = field(default_factory=Monitor)

    async def bank(self, name: str) -> Bank:
        """The default bank always exists: until its first document, it reads as empty."""
        if name and name != DEFAULT_BANK:
            return await self.catalog.read(banks.get, name)
        stored = await self.catalog.read(banks.find, DEFAULT_BANK)
        return stored or self.empty_bank(DEFAULT_BANK)

    async def is_native(self, name: str) -> bool:
        """True if the checkpoint's own router routes the bank."""
        if not self.checkpoint.native:
            return False
        # No bank was ever adapted on the type msa, which spares a read of the catalog.
        return self.checkpoint.config["model_type"] == "msa" or not (await self.bank(name)).settings.adapted

    def empty_bank(self, name: str) -> Bank:
        return Bank(name, "", self.cluster.fingerprint, BankSettings.defaults(self.checkpoint))

    def serves(self, bank: Bank) -> bool:
        """False if another model encoded it."""
        return not bank.fingerprint.differences(self.cluster.fingerprint)

    async def fingerprint(self) -> Fingerprint:
        """For a new bank, which records the precision that encodes it."""
        if not self.cluster.fingerprint.dtype:
            await self.cluster.require("prefill")
        return self.cluster.fingerprint

    def drafter(self) -> Drafter:
        return Drafter(self.checkpoint, self.templates)
