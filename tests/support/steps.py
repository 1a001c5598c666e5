"""Drives a decode node as the gateway does, and keeps each step's logits."""

import torch

from msa_core.proto import api, node
from msa_core.sampling.params import Sampling, Stopping


async def memory_prompt(gateway, golden_round, bank="", **routing):
    view = await gateway.views.open(bank, api.Routing(**routing))
    return await view.prompt(golden_round["input_ids"], golden_round["routing_query_indices"])


def start_of(prompt, max_tokens):
    return node.Start(
        prompt=prompt,
        sampling=Sampling().to_proto(),
        stopping=Stopping(max_tokens).to_proto(),
        report=node.Report(logits=True),
    )


async def take(generation, count):
    """The next tokens' ids, and the logits that each came from."""
    ids, rows = [], []
    async for batch in generation.batches(most=1):
        [token] = batch.details
        ids.append(token.id)
        rows.append(torch.tensor(list(token.scores.logits)))
        if len(ids) == count:
            break
    return ids, torch.stack(rows)


async def greedy(gateway, prompt, count):
    async with gateway.nodes.generate(start_of(prompt, count)) as generation:
        return await take(generation, count)
