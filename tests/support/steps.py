"""Drives the nodes as the gateway does, and keeps each step's logits."""

import contextlib

import torch

from msa_core.proto import api
from msa_core.sampling.params import Sampling, Stopping
from msa_server.gateway.api.requests import read_scope
from msa_server.gateway.nodes.requests import Decoding, Report

GREEDY = Sampling()


async def open_strategy(gateway, bank="", **routing):
    return await gateway.models.current.strategies.open(read_scope(api.Memory(bank=bank, routing=routing), ""))


async def memory_prompt(gateway, golden_round, bank="", **routing):
    view = (await open_strategy(gateway, bank, **routing)).view
    return view.prompt(golden_round["input_ids"], golden_round["routing_query_indices"])


class Steps:
    """A generation that is read a token at a time."""

    def __init__(self, generation):
        self.prefilled = generation.prefilled
        self._generation = generation
        self._unread = []

    async def take(self, count):
        """The next tokens' ids, and the logits that each came from."""
        batches = self._generation.batches()
        while len(self._unread) < count and (batch := await anext(batches, None)):
            self._unread += batch.scores
        taken, self._unread = self._unread[:count], self._unread[count:]
        return [token.id for token in taken], torch.tensor([list(token.logits) for token in taken])

    async def rewind(self, keep, token_ids, stopping):
        self._unread = []
        await self._generation.rewind(keep, token_ids, stopping)


@contextlib.asynccontextmanager
async def stepping(gateway, prompt, max_tokens, sampling=GREEDY):
    decoding = Decoding(sampling, Stopping(max_tokens), report=Report(logits=True))
    async with gateway.models.current.generations.start(prompt, decoding, {}) as generation:
        yield Steps(generation)


async def greedy(gateway, prompt, count):
    async with stepping(gateway, prompt, count) as steps:
        return await steps.take(count)
