"""A question of two rounds over a synthetic bank, through gRPC, with its time split by stage."""

import contextlib
import gc
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import replace
from pathlib import Path
from statistics import median

from benchmarks.device.cluster import complete, embedded_cluster, random_tokens, request_for
from benchmarks.device.workload import Figures, Workload
from benchmarks.synthetic import documents
from benchmarks.synthetic_bank import grow
from msa_core.proto import api
from msa_core.rpc.server import Server
from msa_core.runtime.tasks import stream_of
from msa_server.client.connection import connect
from msa_server.client.uploading import put_requests
from msa_server.gateway.app import Gateway
from msa_server.services import Api

_QUESTION_TOKENS = 32
_NOTE = (
    "Random weights write no markers, so each round is a Generate call with memory. "
    "The second prompt is the first, its output, and random tokens in place of the cited passages."
)


async def measure(workload: Workload) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder)
        await _create_bank(workload, data)
        gc.collect()  # The next cluster sizes its KV pool by the memory that is free.
        await grow(data, workload.bank_tokens, shards=1, sidecars=False)
        async with embedded_cluster(workload, data) as gateway, _through_grpc(gateway) as client:
            await _ask(client, workload)
            turns = [await _ask(client, workload) for _ in range(workload.turns)]
            status = await client.status(api.StatusRequest())
    return {
        "question_bank_chunks": sum(node.chunks for node in status.nodes),
        "question_ms": {stage: median(turn[stage] for turn in turns) * 1e3 for stage in turns[0]},
        "question_note": _NOTE,
    }


async def _create_bank(workload: Workload, data: Path) -> None:
    """With one real document, which the synthetic ones take their shape from."""
    async with embedded_cluster(replace(workload, kv_tokens=4096), data) as gateway:
        await gateway.put_documents(stream_of(put_requests("", documents(1, words=64), api.BankSettings())))


@contextlib.asynccontextmanager
async def _through_grpc(gateway: Gateway) -> AsyncIterator[Api]:
    server = Server("127.0.0.1", 0)
    services = dict.fromkeys(api.DESCRIPTOR.services_by_name.values(), gateway.guarded())
    async with server.serving(services), connect(server.address) as client:
        yield client


async def _ask(client: Api, workload: Workload) -> Counter[str]:
    """Seconds by stage, over both rounds."""
    output_tokens = max(2, workload.decode_steps // 8)
    question = random_tokens(workload.shape, _QUESTION_TOKENS)
    passages = random_tokens(workload.shape, workload.prompt_tokens - _QUESTION_TOKENS - output_tokens)
    began = time.perf_counter()
    first = await complete(client, request_for(question, output_tokens, memory=api.Memory()))
    prompt = [*question, *first.token_ids, *passages]
    second = await complete(client, request_for(prompt, output_tokens, memory=api.Memory()))
    total = time.perf_counter() - began

    stages: Counter[str] = Counter()
    for timings in (first.timings, second.timings):
        if not timings.routing_seconds:
            raise RuntimeError("a round wasn't routed")
        stages["queue"] += timings.queue_seconds
        stages["routing"] += timings.routing_seconds
        stages["prefill"] += timings.prefill_seconds - timings.queue_seconds - timings.routing_seconds
        stages["decode"] += timings.decode_seconds
    stages["grpc_and_gateway"] = total - stages.total()
    stages["total"] = total
    return stages
