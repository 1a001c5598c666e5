"""A tensor in a reference cycle waits for a full collection, and those are rare enough for memory to run out first."""

import asyncio
import contextlib
import gc

import pytest
from torch import Tensor

from msa_core.proto import api
from tests.support import tiny
from tests.support.cluster import ask, break_streams, delete, eventually, generate, put, search, start_cluster

QUESTION = tiny.CASES[12]["question"]


@contextlib.contextmanager
def cyclic_garbage():
    """What it yields has that of the block afterwards."""
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        yield (found := [])
        gc.collect()
        found += gc.garbage
    finally:
        gc.set_debug(0)
        gc.garbage.clear()


@pytest.mark.parametrize(("native", "grpc"), [(True, True), (False, False)], ids=["native", "adapted"])
async def test_no_request_leaves_a_tensor_for_the_collector(native, grpc, tmp_path, monkeypatch):
    checkpoint, stopping = None if native else tiny.ordinary(tmp_path / "model"), {"max_tokens": 60}
    async with start_cluster(tmp_path, checkpoint, grpc=grpc, corpus=tiny.CORPUS[:30]) as cluster:
        with cyclic_garbage() as garbage:
            await put(cluster.api, dict(enumerate(tiny.CORPUS[30:], 30)))
            await search(cluster.api, QUESTION)
            await ask(cluster.api, QUESTION, stopping=stopping, decoding={"beams": 2, "prompt_logprobs": 1})
            break_streams(monkeypatch, cluster, 1)
            await ask(cluster.api, QUESTION, stopping=stopping)
            left = asyncio.create_task(generate(cluster.api, token_ids={"ids": [5] * 2000}))
            await eventually(lambda: cluster.prefill[0].requests)
            left.cancel()
            await delete(cluster.api, "3")
            await cluster.api.reset_cache(api.ResetCacheRequest())
            await eventually(lambda: not cluster.prefill[0].requests)
            await generate(cluster.api, text="Once", stopping=stopping)
    assert [tuple(each.shape) for each in garbage if issubclass(type(each), Tensor)] == []
