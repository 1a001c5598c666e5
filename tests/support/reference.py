"""Checks of a running cluster against the reference's transcripts, and against logits without a cache."""

import asyncio

import torch
from torch.testing import assert_close

from msa_core.proto import api
from msa_core.sampling.params import Stopping
from tests.support import oracle, tiny
from tests.support.cluster import ask
from tests.support.steps import memory_prompt, stepping

ROUNDS = [(case["index"], r, golden) for case in tiny.CASES for r, golden in enumerate(case["rounds"])]


async def each(calls, at_once):
    return await asyncio.gather(*calls) if at_once else [await call for call in calls]


async def assert_logits_of(gateway, cases, at_once=True, tolerance=tiny.TOLERANCE):
    """At every step of these questions' rounds."""
    rounds = [entry for entry in ROUNDS if tiny.CASES[entry[0]] in cases]
    await each([assert_every_steps_logits(gateway, *entry, tolerance) for entry in rounds], at_once)


async def assert_every_steps_logits(gateway, index, r, golden, tolerance=tiny.TOLERANCE):
    segments, prompt = golden["segments"], await memory_prompt(gateway, golden)
    assert prompt.first_position == golden["first_position"]
    # No stop tokens, so the node runs on past the marker, and the rewind has something to drop.
    async with stepping(gateway, prompt, 60) as generation:
        ids, logits = await generation.take(len(segments[0]["ids"]))
        sampled = list(range(len(ids)))
        if len(segments) == 3:
            await generation.take(3)
            await generation.rewind(len(ids), segments[1]["ids"], Stopping(40))
            more, more_logits = await generation.take(len(segments[2]["ids"]))
            ids += segments[1]["ids"]
            sampled += range(len(ids), len(ids) + len(more))
            ids, logits = ids + more, torch.cat([logits, more_logits])
    assert ids == [id for s in segments if s["kind"] != "injected_documents" for id in s["ids"]]
    assert_close(logits[0], tiny.tensors("interleave")[f"q{index}.r{r}.logits"], **tolerance)
    selections = {int(layer): routing["doc_ids"] for layer, routing in golden["routing"].items()}
    expected = oracle.logits(golden["input_ids"] + ids, golden["first_position"], selections)
    assert_close(logits, expected[len(golden["input_ids"]) - 1 :][sampled], **tolerance)


async def assert_stored_kv_is_right(cluster, case):
    """From the shards and not from a cache, since the transcript alone would survive a wrong chunk."""
    await cluster.api.reset_cache(api.ResetCacheRequest())
    assert (await ask(cluster.api, case["question"])).transcript == case["transcript"]
    await assert_logits_of(cluster.gateway, [case])
