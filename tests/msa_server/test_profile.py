"""Profiles of running nodes."""

import asyncio
import gzip
import json

import pytest

from msa_core.errors import Exhausted, InvalidArgument, NotFound
from msa_core.proto import api
from msa_core.runtime.tasks import running
from msa_core.telemetry import profiling
from tests.support.cluster import eventually, generate
from tests.support.command import msa


async def profile(client, node, **fields):
    return b"".join([piece.data async for piece in client.profile_node(api.ProfileNodeRequest(node=node, **fields))])


async def test_a_timeline_has_the_steps_that_ran_meanwhile(loaded, tmp_path):
    async def work():
        for _ in range(2000):
            await generate(loaded.api, text="Once", stopping={"max_tokens": 2})
            await asyncio.sleep(0.05)

    path = tmp_path / "trace.json.gz"
    async with running(work()):
        await asyncio.to_thread(msa, "profile", "decode", "--seconds=0.5", "--output", path, "--server", loaded.address)
    assert "aten::index_select" in {
        each.get("name") for each in json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    }


async def test_one_runs_at_a_time_and_a_cancelled_one_leaves_the_node_free_for_the_next(loaded):
    async with running(profile(loaded.api, "prefill", seconds=60)):
        await eventually(profiling._profiling.locked)
        with pytest.raises(Exhausted, match="already"):
            await profile(loaded.api, "prefill")
    await eventually(lambda: not profiling._profiling.locked())
    assert await profile(loaded.api, loaded.gateway.cluster.healthy("memory")[0].address, seconds=0.01)


@pytest.mark.parametrize(
    ("node", "seconds", "error", "cause"),
    [
        ("memory", 1, InvalidArgument, "several memory nodes"),
        ("127.0.0.1:1", 1, NotFound, "no node has"),
        ("", 1, NotFound, "no node has"),
        *(("decode", seconds, InvalidArgument, "at most 60") for seconds in (0, 61, float("nan"))),
    ],
)
async def test_only_one_of_the_clusters_nodes_is_profiled_and_not_for_long(loaded, node, seconds, error, cause):
    with pytest.raises(error, match=cause):
        await profile(loaded.api, node, seconds=seconds)
