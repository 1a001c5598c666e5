"""Greedy tokens a second, as the callers of an embedded gateway receive them."""

import time

from benchmarks.device.cluster import embedded_cluster, random_tokens, request_for
from benchmarks.device.streams import steady_streams
from benchmarks.device.workload import Figures, Workload
from msa_server.services import Api

# More than any measurement takes. The streams are cancelled at its end.
_MAX_TOKENS = 1024


async def measure(workload: Workload) -> Figures:
    async with embedded_cluster(workload) as gateway:
        return {
            f"decode_{count}_tokens_per_second": await _rate(gateway, workload, count)
            for count in workload.stream_counts
        }


async def _rate(client: Api, workload: Workload, count: int) -> float:
    # The contexts pass through `context_tokens` halfway.
    length = workload.context_tokens - workload.decode_steps // 2
    requests = [request_for(random_tokens(workload.shape, length), _MAX_TOKENS) for _ in range(count)]
    async with steady_streams(client, requests) as streams:
        before = sum(streams.tokens)
        began = time.perf_counter()
        await streams.advance(workload.decode_steps)
        return (sum(streams.tokens) - before) / (time.perf_counter() - began)
