"""What int8 KV and int8 weights do to the logits, at every step of the same continuations of English prose."""

import argparse
import asyncio
import json
import tempfile
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.timing import SMOL
from msa_core.checkpoint import Checkpoint
from msa_core.sampling.params import Sampling, Stopping
from msa_core.settings import NodeSettings
from msa_server.gateway.app import Gateway
from msa_server.gateway.nodes.requests import Decoding, Prompt, Report
from msa_server.gateway.settings import GatewaySettings
from msa_server.launcher.layout import Layout, catalog_file
from msa_server.launcher.local import local_cluster
from msa_server.prose import prose

PROMPTS, PROMPT_TOKENS, STEPS = 8, 192, 64


async def forced(gateway: Gateway, token_ids: list[int]) -> Tensor:
    """The decode node's logits after each token that follows the prompt."""
    one = Stopping(1)
    rows = []
    decoding = Decoding(Sampling(), one, report=Report(logits=True))
    async with gateway.models.current.generations.start(Prompt(token_ids[:PROMPT_TOKENS]), decoding, {}) as generation:
        await anext(generation.batches())
        for keep, token in enumerate(token_ids[PROMPT_TOKENS:-1]):
            await generation.rewind(keep, [token], one)
            rows.append(torch.tensor(list((await anext(generation.batches())).scores[0].logits)))
    return torch.stack(rows)


async def run(checkpoint: Checkpoint, **precision: str) -> tuple[Tensor, Tensor]:
    """The logits, and the tokens that truly came next."""
    settings = NodeSettings(device="cpu", dtype="float32", **precision)
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder)
        async with local_cluster(checkpoint, data, GatewaySettings(catalog_file(data)), settings, Layout()) as gateway:
            texts = torch.tensor(gateway.models.current.model.tokenizer.ids(prose())).unfold(
                0, PROMPT_TOKENS + STEPS + 1, 128
            )[:PROMPTS]
            logits = await asyncio.gather(*(forced(gateway, text) for text in texts.tolist()))
    return torch.cat(logits), texts[:, PROMPT_TOKENS + 1 :].flatten()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    checkpoint = Checkpoint.open(parser.parse_args().model)
    exact, truth = asyncio.run(run(checkpoint))
    for setting in ("kv_dtype", "weights"):
        print(
            json.dumps({"int8": setting} | compare(exact, asyncio.run(run(checkpoint, **{setting: "int8"}))[0], truth))
        )


def compare(exact: Tensor, rounded: Tensor, truth: Tensor) -> dict[str, float]:
    p, q, error = exact.log_softmax(-1), rounded.log_softmax(-1), (exact - rounded).abs()
    figures = {
        "steps": len(exact),
        "mean_logit_error": error.mean(),
        "max_logit_error": error.max(),
        "mean_kl": (p.exp() * (p - q)).sum(-1).mean(),
        "same_top_token": (exact.argmax(-1) == rounded.argmax(-1)).float().mean(),
        "perplexity": torch.nn.functional.nll_loss(p, truth).exp(),
        "perplexity_int8": torch.nn.functional.nll_loss(q, truth).exp(),
    }
    return {name: round(float(value), 5) for name, value in figures.items()}


if __name__ == "__main__":
    main()
