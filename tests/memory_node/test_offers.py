"""Pooled K/V and segment copies that are large enough to go by a transport."""

import pytest
import torch

from msa_core.proto import api
from msa_core.transport.interface import NAMES
from msa_core.transport.receiver import Receiver
from tests.support import tiny
from tests.support.cluster import eventually, put, start_cluster
from tests.support.steps import greedy, memory_prompt
from tests.support.transports import TRANSPORTS


@pytest.mark.parametrize("transport", TRANSPORTS)
async def test_a_fetch_and_a_copy_bring_what_frames_do(transport, tmp_path, monkeypatch):
    async def logits():
        await cluster.api.reset_cache(api.ResetCacheRequest())
        return await greedy(
            cluster.gateway, await memory_prompt(cluster.gateway, tiny.CASES[0]["rounds"][0], top_k=99), 2
        )

    async def noting(receiver, address, *rest):
        if address in {member.address for member in cluster.gateway.cluster.healthy("memory")}:
            pullers.add((receiver, NAMES[(await receiver.link(address)).transport]))
        return await pull(receiver, address, *rest)

    pullers, pull = set(), Receiver.pull
    monkeypatch.setattr(Receiver, "pull", noting)
    # With a chunk for each token, few documents make a large bank.
    checkpoint = tiny.variant(tmp_path / "model", {"pooling_kernel_size": 1})
    async with start_cluster(tmp_path, checkpoint, kv_transport=transport) as cluster:
        await put(cluster.api, tiny.CORPUS * 2)
        pulled = await logits()
        assert [name for _, name in pullers] == [transport]
        with monkeypatch.context() as patch:
            patch.setattr("msa_core.transport.offers.LEAST_OFFERED_BYTES", 1 << 40)
            torch.testing.assert_close(await logits(), pulled, rtol=0, atol=0)

        await cluster.api.add_shard(api.AddShardRequest())
        await cluster.api.drain_shard(api.DrainShardRequest(shard=0))
        assert (cluster.memory[1]._receiver, transport) in pullers
        torch.testing.assert_close(await logits(), pulled, **tiny.TOLERANCE)
        await eventually(lambda: not any(memory.sender._tickets for memory in cluster.memory))
