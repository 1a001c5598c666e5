"""Keeps the configured system prompts cached on every prefill node, for each bank."""

import asyncio
from collections.abc import Sequence
from itertools import product

from msa_core.kv.keys import digest
from msa_core.proto import api, node
from msa_server.gateway.answering.adapted import answer_prompt
from msa_server.gateway.answering.question import Question
from msa_server.gateway.answering.view import View
from msa_server.gateway.catalog import banks
from msa_server.gateway.catalog.banks import Stage
from msa_server.gateway.context import Context
from msa_server.gateway.text.interleave import Interleave
from msa_server.gateway.upkeep.rounds import Rounds

# Banks share no cache, so each costs a prefill. The others' first requests cache them as usual.
_MAX_BANKS = 16


class Warmer:
    def __init__(self, context: Context, system_prompts: Sequence[str]) -> None:
        self.rounds = Rounds(self.warm)
        self._context = context
        self._system_prompts = system_prompts
        self._lock = asyncio.Lock()
        # Each node's cache epoch, with the UUID of a bank that it has been given.
        self._warmed: set[tuple[int, str]] = set()

    async def warm(self) -> bool:
        """Does what is missing: at start-up, for a new bank or node, and after a restart or a reset."""
        if not self._system_prompts:
            return False
        context = self._context
        async with self._lock:
            every = [
                b for b in await context.catalog.read(banks.every) if b.stage == Stage.SERVING and context.serves(b)
            ]
            for member, bank in product(context.cluster.healthy("prefill"), every[:_MAX_BANKS]):
                if (key := (member.cache_epoch, bank.uuid)) not in self._warmed:
                    for text in self._system_prompts:
                        await context.nodes.warm(member, await self._prompt(bank.name, text))
                    self._warmed.add(key)
        return False

    async def _prompt(self, bank: str, system: str) -> node.Prompt:
        """That of a real request, whose question is all that will differ."""
        view, question = await View.open(self._context, bank, api.Routing()), Question("?", system=system)
        if view.native:
            prompt = await view.prompt(*Interleave(self._context.tokenizer, question.flattened).begin_round())
        else:
            prompt = await answer_prompt(view, question, [])
        prompt.session.id = f"system:{bank}:{digest(system.encode()).hex()}"
        return prompt
