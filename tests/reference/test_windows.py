"""Blocks that have left a sliding window are given back, and no answer changes."""

import asyncio

import pytest
import torch
from torch.testing import assert_close

from msa_core.checkpoint import Checkpoint
from msa_core.sampling.params import Stopping
from msa_server.gateway.nodes.requests import Prompt
from tests.support import tiny
from tests.support.cluster import generate, start_cluster, stats
from tests.support.models import random_model
from tests.support.steps import greedy, stepping

WINDOW, BLOCK = 8, 4
SLIDING, FULL = "sliding_attention", "full_attention"
# Each with the share of its blocks behind the window that it must keep.
MODELS = {
    "all layers": ("mistral", {}, 0),
    "every other": ("gemma2", {"num_hidden_layers": 4, "attn_logit_softcapping": None}, 1 / 2),
    "uneven": ("gemma3_text", {"num_hidden_layers": 7, "layer_types": [SLIDING, FULL, *[SLIDING] * 4, FULL]}, 1 / 3),
}


@pytest.fixture(params=MODELS)
def windowed(request, tmp_path):
    family, overrides, share = MODELS[request.param]
    model = random_model(tmp_path / "model", family, overrides | {"sliding_window": WINDOW, "head_dim": 32})
    return model, Checkpoint.open(str(tmp_path / "model")), share


def assert_right(model, prompt, ids, logits):
    with torch.no_grad():
        assert_close(logits, model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1], **tiny.TOLERANCE)


async def test_a_sequence_holds_its_window_and_what_global_layers_read(windowed, tmp_path):
    model, checkpoint, share = windowed
    prompt = torch.randint(590, (200,)).tolist()
    async with start_cluster(tmp_path, checkpoint, block_size=BLOCK, grpc=False) as cluster:
        pool = cluster.decode[0].engine.core.scheduler.pool
        async with stepping(cluster.gateway, Prompt(prompt), 40) as steps:
            ids, logits = await steps.take(40)
            assert 0 < pool.in_use <= 240 / BLOCK * share + WINDOW / BLOCK + 3
            assert_right(model, prompt, ids, logits)

            # The window of the first of these has long gone.
            for keep in (39, 2):
                await steps.rewind(keep, [7], Stopping(20))
                assert_right(model, [*prompt, *ids[:keep], 7], *await steps.take(20))
        assert_right(model, prompt, *await greedy(cluster.gateway, Prompt(prompt), 10))
        assert (await stats(cluster.api)).decode.prefix_cache_hits


@pytest.mark.parametrize(("swap_tokens", "forced"), [(0, "recomputes"), (10_000, "swaps")])
async def test_a_sequence_that_has_slid_comes_back_from_preemption(windowed, swap_tokens, forced, tmp_path):
    model, checkpoint, _ = windowed
    prompts = torch.randint(590, (8, 3)).tolist()
    settings = {"kv_tokens": 64, "block_size": BLOCK, "kv_watermark": 0, "swap_tokens": swap_tokens}
    async with start_cluster(tmp_path, checkpoint, one_engine=True, grpc=False, **settings) as cluster:
        results = await asyncio.gather(*(greedy(cluster.gateway, Prompt(prompt), 50) for prompt in prompts))
        assert getattr((await stats(cluster.api)).decode, forced) > 0
    for prompt, result in zip(prompts, results, strict=True):
        assert_right(model, prompt, *result)


async def test_beams_fork_past_the_window(windowed, tmp_path):
    model, checkpoint, _ = windowed
    prompt = torch.randint(590, (30,)).tolist()
    expected = model.generate(torch.tensor([prompt]), num_beams=3, max_new_tokens=30, eos_token_id=None)
    async with start_cluster(tmp_path, checkpoint, block_size=BLOCK, grpc=False) as cluster:
        stopping = {"max_tokens": 30, "ignore_eos": True}
        found = await generate(cluster.api, token_ids={"ids": prompt}, decoding={"beams": 3}, stopping=stopping)
    assert list(found.token_ids) == expected[0, 30:].tolist()
