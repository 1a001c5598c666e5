"""Starts one request's generations, within its budget of tokens."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace

from msa_core.errors import NotFound, quoted
from msa_core.sampling.params import Sampling, Stopping
from msa_server.gateway.answering.meter import Meter
from msa_server.gateway.answering.modes import Modes
from msa_server.gateway.nodes.attempts import Pins
from msa_server.gateway.nodes.cluster import Cluster
from msa_server.gateway.nodes.generation import Generation, Generations
from msa_server.gateway.nodes.requests import Decoding, Prompt, Rules, Urgency
from msa_server.gateway.nodes.results import Scores, TokenBatch
from msa_server.gateway.text.constraints import grammar_of
from msa_server.gateway.text.model import ServedModel


class Run:
    def __init__(
        self, model: ServedModel, generations: Generations, modes: Modes, meter: Meter, grammar: str, adapter: str
    ) -> None:
        """`grammar` and `adapter` are the modes' constraint and adapter, as the nodes know them."""
        self.model = model
        self.modes = modes
        self.meter = meter
        # The last round's prompt, and if they were asked for, the scores of all but its first token.
        self.prompt_ids: Sequence[int] = ()
        self.prompt_scores: Sequence[Scores] = ()
        # The one that ended the first choice.
        self.stop_string = ""
        self._generations = generations
        self._grammar = grammar
        self._adapter = adapter
        self._end_token_ids = frozenset(modes.stop_token_ids).union(() if modes.ignore_eos else model.eos_token_ids)
        self._pins: Pins = {}
        self._tokens_before_round = 0

    @property
    def tokens_left(self) -> int:
        """Tokens left in the budgets of the request and of this round, which all choices share until they fork."""
        budget = self.modes.max_tokens
        if self.modes.max_round_tokens:
            budget = min(budget, self._tokens_before_round + self.modes.max_round_tokens)
        return budget - self.meter.usage.completion_tokens

    def begin_round(self) -> None:
        """Renews the budget of a round."""
        self._tokens_before_round = self.meter.usage.completion_tokens

    def spend(self, tokens: int) -> None:
        self.meter.count_tokens(tokens, one_stream=self.modes.choice_count == 1 and not self.modes.beams)

    def urgency(self) -> Urgency:
        return Urgency(self.modes.priority, self.meter.age_seconds, self.meter.has_first_token)

    def stopping(self, *also_at: int) -> Stopping:
        return Stopping(self.tokens_left, self._end_token_ids.union(also_at))

    def decode(self, token_ids: Sequence[int]) -> str:
        """As the request wants its text."""
        return self.model.tokenizer.decode(token_ids, self.modes.skip_special_tokens)

    def text_ids(self, batch: TokenBatch) -> list[int]:
        """The batch without its stop token, which is no part of the text. A node sends nothing after one."""
        return batch.ids[:-1] if batch.ids[-1] in self._end_token_ids else batch.ids

    @contextlib.asynccontextmanager
    async def generate(self, prompt: Prompt, stopping: Stopping | None = None) -> AsyncIterator[Generation]:
        """By default it runs to the end if the request is plain, and otherwise only waits to be forked."""
        modes = self.modes
        self.model.checkpoint.require_positions(prompt.end_position)
        modes.require_small(self.model.checkpoint, len(prompt.token_ids))
        prompt = replace(
            prompt, session=modes.session, adapter=self._adapter, salt=modes.cache_salt, colocate=modes.colocate
        )
        stopping = stopping or (self.stopping() if modes.plain else Stopping(1))
        decoding = Decoding(
            sampling=modes.sampling,
            stopping=stopping,
            urgency=self.urgency(),
            prompt_logprobs=modes.prompt_logprobs,
            prompt_hidden_states=modes.prompt_hidden_states,
            speculation=modes.speculation,
        )

        async with contextlib.AsyncExitStack() as stack:
            with self.meter.prefilling() as timings:
                generation = await stack.enter_async_context(self._generations.start(prompt, decoding, self._pins))
            self.meter.count_prefill(prompt, generation.prefilled, timings, self.model.checkpoint.kv_layers)
            self.prompt_ids = prompt.token_ids
            self.prompt_scores = generation.prefilled.prompt_scores
            try:
                with self.meter.decoding(timings):
                    yield generation
            finally:
                self.meter.count_moves(generation.family.moves)
                self.meter.count_delays(generation.family.delays)

    async def aside(self, prompt: Prompt, max_tokens: int) -> str:
        """Greedy text that only goes into a later prompt. It is no round, and takes nothing from `max_tokens`."""
        prompt = replace(prompt, adapter=self._adapter, salt=self.modes.cache_salt, colocate=self.modes.colocate)
        decoding = Decoding(Sampling(), Stopping(max_tokens, self.model.eos_token_ids), self.urgency())
        async with self._generations.start(prompt, decoding, self._pins) as generation:
            self.meter.count_prompt(prompt)
            token_ids = [token async for batch in generation.batches() for token in batch.ids]
        return self.model.tokenizer.decode([token for token in token_ids if token not in self.model.eos_token_ids])

    def thinking(self, choice: int, after: int, max_tokens: int) -> Decoding:
        """For the fork in which a choice thinks, which begins `after` so many tokens past the prompt."""
        sampling = self.modes.sampling
        return Decoding(
            sampling=replace(sampling, seed=(sampling.seed + choice) % 2**64),
            stopping=Stopping(max_tokens, self._end_token_ids),
            urgency=self.urgency(),
            rules=Rules(after, self.modes.penalties),
            speculation=self.modes.speculation,
        )

    def answering(self, choice: int, after: int, max_tokens: int) -> Decoding:
        """For the fork in which a choice answers. Only that one is constrained and scored."""
        rules = Rules(after, self.modes.penalties, self.modes.min_tokens, self._grammar)
        return replace(self.thinking(choice, after, max_tokens), rules=rules, report=self.modes.report)


class Runs:
    def __init__(self, model: ServedModel, cluster: Cluster, generations: Generations) -> None:
        self._model = model
        self._cluster = cluster
        self._generations = generations

    async def begin(self, modes: Modes, meter: Meter) -> Run:
        """Raises if the constraint doesn't compile, or the nodes lack the adapter."""
        grammar = ""
        if modes.constraint or modes.tool_use:
            grammar = await asyncio.to_thread(grammar_of, modes.constraint, modes.tool_use, modes.after_marker)
        adapter = await self._digest_of(modes.adapter) if modes.adapter else ""
        return Run(self._model, self._generations, modes, meter, grammar, adapter)

    async def _digest_of(self, adapter: str) -> str:
        if adapter not in self._cluster.adapters():
            # If a role is down, that is the cause to report.
            await self._cluster.require("prefill")
            await self._cluster.require("decode")
        known = self._cluster.adapters()
        if adapter not in known:
            names = ", ".join(sorted(known)) or "none"
            raise NotFound(f"there is no adapter {quoted(adapter)}; the prefill and decode nodes share {names}")
        return known[adapter]
