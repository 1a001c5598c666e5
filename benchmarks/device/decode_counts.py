"""Waits and uploads in a steady decode step, as the stand-in device counts them."""

from dataclasses import dataclass

from benchmarks.device.cluster import embedded_cluster, random_tokens, request_for
from benchmarks.device.streams import steady_streams
from benchmarks.device.workload import Figures, Shape, Workload
from msa_core.proto import api
from msa_server.services import Api
from tests import stand_in

GREEDY = api.Sampling()
PENALIZED = api.Sampling(
    temperature=0.8, top_p=0.9, top_k=40, seed=1, repetition_penalty=1.1, presence_penalty=0.5, frequency_penalty=0.5
)
# Counting begins and ends in the middle of a step. Over so many, that can't show in the first decimal, while an
# extra wait for each new block of 16 slots does.
_STEPS = 48
_MAX_TOKENS = 256


@dataclass(frozen=True)
class StepCounts:
    waits: float
    uploads: float
    # Where they came from.
    totals: stand_in.Counts


async def measure(workload: Workload) -> Figures:
    async with embedded_cluster(workload) as gateway:
        cases = [
            await count_steps(gateway, workload.shape, streams, sampling=sampling)
            for streams in workload.stream_counts
            for sampling in (GREEDY, PENALIZED)
        ]
    return {"decode_waits": max(case.waits for case in cases), "decode_uploads": max(case.uploads for case in cases)}


async def count_steps(client: Api, shape: Shape, streams: int, **fields: object) -> StepCounts:
    """`fields` go into each request. The prompts' lengths differ, so that they take new blocks at different steps."""
    requests = [request_for(random_tokens(shape, 8 + index % 16), _MAX_TOKENS, **fields) for index in range(streams)]
    async with steady_streams(client, requests) as running:
        before = await _steps(client)
        with stand_in.counting() as counts:
            await running.advance(_STEPS)
        steps = await _steps(client) - before
    return StepCounts(round(counts.waits / steps, 1), round(counts.uploads / steps, 1), counts)


async def _steps(client: Api) -> int:
    status = await client.status(api.StatusRequest())
    return sum(node.stats.steps for node in status.nodes if node.role == "decode")
