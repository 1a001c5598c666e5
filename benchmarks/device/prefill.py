"""Prompt tokens a second, for prompts that arrive together and ask for one token."""

import asyncio
import time
from statistics import median

from benchmarks.device.cluster import complete, embedded_cluster, random_tokens, request_for
from benchmarks.device.workload import Figures, Workload
from msa_server.services import Api


async def measure(workload: Workload) -> Figures:
    async with embedded_cluster(workload) as gateway:
        await _rate(gateway, workload)
        return {"prefill_tokens_per_second": median([await _rate(gateway, workload) for _ in range(workload.turns)])}


async def _rate(client: Api, workload: Workload) -> float:
    prompts = [random_tokens(workload.shape, workload.prompt_tokens) for _ in range(workload.prompts)]
    requests = [request_for(prompt, max_tokens=1) for prompt in prompts]
    began = time.perf_counter()
    await asyncio.gather(*(complete(client, request) for request in requests))
    return workload.prompts * workload.prompt_tokens / (time.perf_counter() - began)
