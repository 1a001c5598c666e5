"""How a request decodes and stops: checked, and as the nodes take them."""

import asyncio
from dataclasses import dataclass, replace
from typing import Self

from msa_core.checkpoint import Checkpoint
from msa_core.errors import InvalidArgument, NotFound, quoted
from msa_core.proto import api, node
from msa_core.sampling.params import Penalties, Sampling, require_alternatives
from msa_server import limits
from msa_server.gateway.nodes.cluster import Cluster
from msa_server.gateway.text.constraints import grammar_of
from msa_server.gateway.text.model import ServedModel

_DEFAULT_MAX_TOKENS = 512
# In a message, with its text.
_SCORED_TOKEN_BYTES = 32


@dataclass(frozen=True)
class Modes:
    asked: api.Decoding
    sampling: Sampling
    # For each choice.
    max_tokens: int
    stops: list[str]
    # With end of sequence, unless that is ignored.
    stop_token_ids: frozenset[int]
    ignores_eos: bool
    # With no `answer_start`.
    rules: node.Rules
    # Its digest, or nothing.
    adapter: str

    @classmethod
    async def of(
        cls, model: ServedModel, cluster: Cluster, request: api.AskRequest | api.GenerateRequest, native: bool
    ) -> Self:
        """`native` is true for an Ask that the checkpoint retrieves for itself."""
        asked, stopping, checkpoint = request.decoding, request.stopping, model.checkpoint
        max_tokens = stopping.max_tokens
        if not stopping.HasField("max_tokens"):
            max_tokens = min(max(_DEFAULT_MAX_TOKENS, stopping.min_tokens) + asked.thinking_budget, limits.TOKENS)
        _check(request, max_tokens, native)

        rules = node.Rules(min_tokens=stopping.min_tokens)
        if Penalties.from_proto(request.sampling, checkpoint.vocabulary):
            rules.penalties.CopyFrom(request.sampling)
        if asked.WhichOneof("constraint"):
            rules.grammar = await asyncio.to_thread(grammar_of, asked, native)
        ends = frozenset(stopping.stop_token_ids).union(() if stopping.ignore_eos else model.eos_token_ids)
        ending = (max_tokens, list(stopping.stop), ends, stopping.ignore_eos)
        sampling = Sampling.from_proto(request.sampling)
        if asked.choices > 1 and not (asked.beams or sampling.temperature or request.sampling.greedy):
            sampling = replace(sampling, temperature=1.0)
        return cls(asked, sampling, *ending, rules, await _adapter(cluster, asked))

    @property
    def plain(self) -> bool:
        """One text, from the model's own logits, with nothing more to say of it."""
        return not self.rules.ListFields() and all(field.name == "adapter" for field, _ in self.asked.ListFields())

    @property
    def choices(self) -> int:
        return self.asked.choices or 1

    @property
    def thinks(self) -> bool:
        return self.asked.HasField("thinking_budget")

    @property
    def prompt_logprobs(self) -> int | None:
        return self.asked.prompt_logprobs if self.asked.HasField("prompt_logprobs") else None

    @property
    def report(self) -> node.Report:
        asked = self.asked
        logprobs = asked.logprobs if asked.HasField("logprobs") else None
        return node.Report(logprobs=logprobs, logits=asked.logits, hidden_states=asked.hidden_states)

    def for_thinking(self, choice: int, after: int) -> node.Start:
        """How a choice goes on after so many tokens."""
        start = node.Start(sampling=replace(self.sampling, seed=(self.sampling.seed + choice) % 2**64).to_proto())
        if self.rules.HasField("penalties"):
            start.rules.CopyFrom(node.Rules(answer_start=after, penalties=self.rules.penalties))
        return start

    def for_answer(self, choice: int, after: int) -> node.Start:
        start = self.for_thinking(choice, after)
        start.report.CopyFrom(self.report)
        if self.rules.ListFields():
            start.rules.CopyFrom(self.rules)
            start.rules.answer_start = after
        return start

    def require_small(self, checkpoint: Checkpoint, prompt_tokens: int) -> None:
        """All that it reports must fit one message."""
        asked = self.asked
        each = 4 * (asked.logits * checkpoint.vocabulary + asked.hidden_states * checkpoint.hidden_size)
        each += _SCORED_TOKEN_BYTES * (1 + asked.logprobs) * bool(self.report.ListFields())
        size = each * max(self.choices, asked.beams) * min(self.max_tokens, checkpoint.max_positions)
        size += _SCORED_TOKEN_BYTES * (1 + asked.prompt_logprobs) * prompt_tokens * (self.prompt_logprobs is not None)
        if size > limits.SCORES_BYTES:
            raise InvalidArgument(
                f"the scores asked for could take {size >> 20} MiB, and the limit is {limits.SCORES_BYTES >> 20}; "
                "lower max_tokens, or the number of choices or alternatives"
            )


def _check(request: api.AskRequest | api.GenerateRequest, max_tokens: int, native: bool) -> None:
    asked, stopping = request.decoding, request.stopping
    limits.require_between("thinking_budget", asked.thinking_budget, 0, limits.TOKENS)
    limits.require_between("max_tokens", max_tokens, 0 if asked.HasField("prompt_logprobs") else 1, limits.TOKENS)
    if stopping.HasField("max_round_tokens"):
        limits.require_between("max_round_tokens", stopping.max_round_tokens, 1, limits.TOKENS)
    limits.require_between("min_tokens", stopping.min_tokens, 0, max_tokens)
    limits.require_between("beams", asked.beams, 0, limits.CHOICES)
    if asked.HasField("choices"):
        limits.require_between("the number of choices", asked.choices, 1, asked.beams or limits.CHOICES)
    require_alternatives("logprobs", asked.logprobs)
    require_alternatives("prompt_logprobs", asked.prompt_logprobs)
    limits.require_between("the size of logit_bias", len(request.sampling.logit_bias), 0, limits.BIASED_TOKENS)
    limits.require_between("the number of stop strings", len(stopping.stop), 0, limits.STOP_STRINGS)
    limits.require_between("the number of stop tokens", len(stopping.stop_token_ids), 0, limits.STOP_TOKENS)
    for stop in stopping.stop:
        limits.require_short("a stop string", stop, limits.NAME_CHARACTERS)
        if not stop:
            raise InvalidArgument("a stop string is empty")
    refusals = {
        "length_penalty must be between -10 and 10": not abs(asked.length_penalty) <= 10,
        "length_penalty needs beams": asked.HasField("length_penalty") and not asked.beams,
        "beams don't sample, so temperature must be 0": asked.beams and request.sampling.temperature,
        "a constrained answer has to end, so it can't ignore_eos": asked.WhichOneof("constraint")
        and stopping.ignore_eos,
        "a native checkpoint answers without thinking": native and asked.HasField("thinking_budget"),
        "a native checkpoint needs max_tokens to retrieve with": native and not max_tokens,
    }
    if reason := next((reason for reason, holds in refusals.items() if holds), None):
        raise InvalidArgument(reason)


async def _adapter(cluster: Cluster, asked: api.Decoding) -> str:
    if not asked.adapter:
        return ""
    if asked.adapter not in cluster.adapters():
        for role in ("prefill", "decode"):  # If they are all down, that is the cause.
            await cluster.require(role)
    if asked.adapter not in (known := cluster.adapters()):
        names = ", ".join(sorted(known)) or "none"
        raise NotFound(f"there is no adapter {quoted(asked.adapter)}; the prefill and decode nodes share {names}")
    return known[asked.adapter]
