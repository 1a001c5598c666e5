"""Random weights in bfloat16 at MSA-4B's full shape. The stand-in runs the same tests on a narrow model."""

import asyncio
from dataclasses import replace

import pytest
import torch

from benchmarks.device.baseline import transformers_model
from benchmarks.device.cluster import complete, embedded_cluster, request_for
from benchmarks.device.workload import ON_GPU, ON_STAND_IN, TOP_K
from benchmarks.synthetic import documents
from msa_core.proto import api
from tests import stand_in
from tests.support.cluster import put

pytestmark = pytest.mark.gpu

WORKLOAD = ON_STAND_IN if stand_in.is_installed() else replace(ON_GPU, kv_tokens=32768)
SHAPE = WORKLOAD.shape
STEPS = 6
WITH_LOGITS = api.Decoding(logits=True)


@pytest.fixture(scope="module")
async def gateway():
    async with embedded_cluster(WORKLOAD) as gateway:
        yield gateway


def prompt_of(length):
    return torch.randint(SHAPE.vocabulary, (length,), generator=torch.Generator().manual_seed(length)).tolist()


def logits_of(completion):
    return torch.tensor([list(token.logits) for token in completion.choices[0].tokens])


@torch.inference_mode()
def transformers_logits(sequences, dtype):
    """At each sequence's last steps, with no cache."""
    model = transformers_model(SHAPE, dtype)
    outputs = [model(torch.tensor([ids], device="cuda"), logits_to_keep=STEPS, use_cache=False) for ids in sequences]
    return [output.logits[0].float().cpu() for output in outputs]


async def test_every_steps_logits_are_about_as_near_to_float32_as_those_of_transformers(gateway):
    prompts = [prompt_of(length) for length in (13, 30, WORKLOAD.prompt_tokens)]
    requests = [request_for(prompt, STEPS, decoding=WITH_LOGITS) for prompt in prompts]
    completions = await asyncio.gather(*(complete(gateway, request) for request in requests))
    sequences = [[*prompt, *done.token_ids[:-1]] for prompt, done in zip(prompts, completions, strict=True)]
    exact = transformers_logits(sequences, torch.float32)
    rounded = transformers_logits(sequences, torch.bfloat16)
    for completion, expected, theirs in zip(completions, exact, rounded, strict=True):
        errors = (logits_of(completion) - expected).norm(dim=1)
        assert (errors < 2 * (theirs - expected).norm(dim=1).max()).all()


async def test_every_router_selects_passages_and_the_logits_depend_on_them(gateway):
    await put(gateway, [document.text for document in documents(2 * TOP_K, words=40)])
    prompt = prompt_of(24)
    request = request_for(prompt, STEPS, memory=api.Memory(), decoding=WITH_LOGITS)
    events = [event async for event in gateway.generate(request)]
    [routed] = [event.round for event in events if event.HasField("round")]
    assert {each.layer: len(each.hits) for each in routed.selections} == dict.fromkeys(SHAPE.router_layers, TOP_K)

    async def first_logits(layers):
        memory = api.Memory(routing=api.Routing(selections=api.Selections(layers=layers)))
        return logits_of(await complete(gateway, request_for(prompt, 1, memory=memory, decoding=WITH_LOGITS)))[0]

    chosen = {each.layer: {hit.number for hit in each.hits} for each in routed.selections}
    same = await first_logits({layer: api.Numbers(numbers=numbers) for layer, numbers in chosen.items()})
    everything = set(range(2 * TOP_K))
    other = await first_logits({layer: api.Numbers(numbers=everything - numbers) for layer, numbers in chosen.items()})
    logits = logits_of(events[-1].completion)
    assert logits.isfinite().all()
    assert (same - logits[0]).norm() < (other - logits[0]).norm()
