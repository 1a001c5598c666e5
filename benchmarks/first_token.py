"""Time to first token through `msa serve`: a repeated prefix against a new one, and a bulk load against idle."""

import argparse
import asyncio
import contextlib
import random
import time
from collections.abc import Awaitable, Callable
from statistics import median, quantiles

from benchmarks.serving import serving
from benchmarks.synthetic import documents
from benchmarks.timing import SMOL, report
from msa_core.proto import api
from msa_core.runtime.tasks import stream_of
from msa_server.client.connection import connect
from msa_server.client.uploading import put_requests
from msa_server.services import Api

PREFIX_TOKENS, SUFFIX_TOKENS, REPEATS = 1000, 16, 7
# Each turn asks idle and then under a load that outlasts its requests.
TURNS, REQUESTS, LOAD_DOCUMENTS, PAUSE_SECONDS = 3, 14, 2000, 0.3
chance = random.Random(0)


def tokens(count: int) -> list[int]:
    return chance.choices(range(100, 500), k=count)


async def generate(gateway: Api, token_ids: list[int]) -> float:
    request = api.GenerateRequest(token_ids={"ids": token_ids}, stopping={"max_tokens": 1, "ignore_eos": True})
    began = time.perf_counter()
    async with contextlib.aclosing(gateway.generate(request)) as events:
        await anext(events)
        return time.perf_counter() - began


async def ask(gateway: Api) -> float:
    """A new question, whose prompt is new too, since it holds other passages."""
    [question] = documents(1, 10, chance.randrange(10**6, 10**9))
    request = api.AskRequest(question=question.text, routing={"top_k": 1}, stopping={"max_tokens": 1})
    began = time.perf_counter()
    async for _ in gateway.ask(request):
        pass
    return time.perf_counter() - began


async def repeated_prefix(gateway: Api) -> dict[str, float]:
    cold, warm = [], []
    for _ in range(REPEATS):
        prefix = tokens(PREFIX_TOKENS)
        cold.append(await generate(gateway, prefix + tokens(SUFFIX_TOKENS)))
        warm.append(await generate(gateway, prefix + tokens(SUFFIX_TOKENS)))
    return {"cold_ms": median(cold) * 1e3, "warm_ms": median(warm) * 1e3, "ratio": median(cold) / median(warm)}


async def under_load(gateway: Api, request: Callable[[], Awaitable[float]]) -> dict[str, float]:
    async def sample() -> list[float]:
        return [await asyncio.sleep(chance.uniform(0, 2 * PAUSE_SECONDS)) or await request() for _ in range(REQUESTS)]

    idle, loaded, load = [], [], list(put_requests("bulk", documents(LOAD_DOCUMENTS, 200)))
    for _ in range(TURNS):
        idle += await sample()
        loading = asyncio.create_task(gateway.put_documents(stream_of(load)))
        loaded += await sample()
        assert not loading.done(), "the load ended before the requests did"
        loading.cancel()
        await gateway.delete_bank(api.DeleteBankRequest(name="bulk"))
        await asyncio.sleep(3)  # For the stretch that was being encoded.
    idle_p95, loaded_p95 = (quantiles(times, n=20, method="inclusive")[-1] * 1e3 for times in (idle, loaded))
    return {"idle_p95_ms": idle_p95, "loaded_p95_ms": loaded_p95, "ratio": loaded_p95 / idle_p95}


async def measure(address: str) -> None:
    async with connect(address) as gateway:
        await gateway.put_documents(stream_of(put_requests("", documents(60, 100))))
        print("A repeated prefix")
        report(**await repeated_prefix(gateway))
        print("Ask, under a load")
        report(**await under_load(gateway, lambda: ask(gateway)))
        print("A raw prompt of 32 tokens, under a load")
        report(**await under_load(gateway, lambda: generate(gateway, tokens(32))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--processes", action="store_true", help="a process per node")
    arguments = parser.parse_args()
    with serving(arguments.model, *["--memory=1"] * arguments.processes) as server:
        asyncio.run(measure(server.address))


if __name__ == "__main__":
    main()
