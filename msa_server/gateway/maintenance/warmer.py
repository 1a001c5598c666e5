"""Keeps the configured system prompts cached on every prefill node, for each bank and each key that reads it."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice, product

from msa_core.kv.keys import digest
from msa_server.gateway.access.keyring import Keyring
from msa_server.gateway.answering.question import Question
from msa_server.gateway.answering.strategy import Strategies
from msa_server.gateway.answering.view import Scope
from msa_server.gateway.banks.directory import BankDirectory
from msa_server.gateway.catalog import banks
from msa_server.gateway.catalog.banks import Bank, Stage
from msa_server.gateway.catalog.database import Database
from msa_server.gateway.indexing.rounds import Rounds
from msa_server.gateway.nodes.cluster import Cluster
from msa_server.gateway.nodes.dispatch import Dispatcher
from msa_server.gateway.nodes.requests import Prompt, Session
from msa_server.gateway.text.conversation import Conversation

# Neither banks nor keys share a cache, so each pair costs a prefill. The others' first requests cache them as usual.
_MAX_PAIRS = 16


class Warmer:
    def __init__(
        self,
        catalog: Database,
        cluster: Cluster,
        nodes: Dispatcher,
        directory: BankDirectory,
        strategies: Strategies,
        keyring: Keyring,
        system_prompts: Sequence[str],
    ) -> None:
        self.rounds = Rounds(self.warm)
        self._catalog = catalog
        self._cluster = cluster
        self._nodes = nodes
        self._directory = directory
        self._strategies = strategies
        self._keyring = keyring
        self._system_prompts = system_prompts
        self._lock = asyncio.Lock()
        # Each node's cache epoch, with the bank's UUID and the salt of a pair that it has been given.
        self._warmed: set[tuple[int, str, str]] = set()
        # The banks that this model serves, and the UUIDs of all serving banks when they were read.
        self._served: list[Bank] = []
        self._serving: set[str] = set()

    async def warm(self) -> bool:
        """Does what is missing: at start-up, for a new bank or node, and after a restart or a reset."""
        if not self._system_prompts:
            return False
        async with self._lock:
            pairs = ((bank, salt) for bank in await self._banks() for salt in self._keyring.cache_salts(bank.name))
            wanted = list(product(self._cluster.healthy("prefill"), islice(pairs, _MAX_PAIRS)))
            self._warmed &= {(member.epoch, bank.uuid, salt) for member, (bank, salt) in wanted}
            for member, (bank, salt) in wanted:
                key = (member.epoch, bank.uuid, salt)
                if key not in self._warmed:
                    for text in self._system_prompts:
                        await self._nodes.warm(member, await self._prompt(bank.name, text, salt))
                    self._warmed.add(key)
        return False

    async def _banks(self) -> list[Bank]:
        heads = await self._catalog.read(banks.heads)
        self.rounds.pace(len(heads))
        serving = {uuid for uuid, head in heads.items() if head.stage == Stage.SERVING}
        if serving != self._serving:
            stored = await self._catalog.read(banks.every)
            self._served = [bank for bank in stored if bank.uuid in serving and self._directory.serves(bank)]
            self._serving = serving
        return self._served

    async def _prompt(self, bank: str, system: str, salt: str) -> Prompt:
        """The prompt of a real request, whose question is all that will differ."""
        strategy = await self._strategies.open(Scope(bank))
        session = Session(f"system:{bank}:{salt}:{digest(system.encode()).hex()}")
        return replace(
            strategy.opening_prompt(Question("?", conversation=Conversation(system))), salt=salt, session=session
        )
