"""Tokens per second with rounded weights and no speculation, as a gRPC client sees them, against llama.cpp."""

import argparse
import asyncio
import random
import time
from collections import defaultdict
from statistics import median

from benchmarks import llama
from benchmarks.serving import PROCESSES, serving
from benchmarks.timing import SMOL, ceilings, report
from msa_core.checkpoint import Checkpoint
from msa_core.proto import api
from msa_server.client.connection import connect

PROMPT_TOKENS, NEW_TOKENS = 256, 96
chance = random.Random()


def random_prompts(count: int, tokens: int = PROMPT_TOKENS) -> list[list[int]]:
    """New each time, so that no cache has them."""
    return [chance.choices(range(100, 500), k=tokens) for _ in range(count)]


async def served(address: str, prompts: list[list[int]], new_tokens: int = NEW_TOKENS) -> tuple[float, float]:
    """Prefill counts until the last stream has its first token. Decode counts while all streams have tokens to come."""
    async with connect(address) as gateway:

        async def arrivals(prompt: list[int]) -> list[float]:
            stopping = api.Stopping(max_tokens=new_tokens, ignore_eos=True)
            events = gateway.generate(api.GenerateRequest(token_ids=api.TokenIds(ids=prompt), stopping=stopping))
            return [time.perf_counter() async for event in events for _ in event.delta.token_ids]

        await gateway.list_banks(api.ListBanksRequest())  # To connect.
        began = time.perf_counter()
        streams = await asyncio.gather(*map(arrivals, prompts))
    start, end = max(times[0] for times in streams), min(times[-1] for times in streams)
    if new_tokens > 16 and end <= start:
        raise RuntimeError("the streams never all decoded at once")
    decoded = sum(start < at <= end for times in streams for at in times)
    return sum(map(len, prompts)) / (start - began), decoded and decoded / (end - start)


def measure(
    model: str, *flags: str, weights: str = "int8", stream_counts: tuple[int, ...] = (1, 8), turns: int = 3
) -> dict[str, float]:
    """The peer's figures are the better of its two kinds of attention. Without a peer, only ours."""
    checkout = llama.find()
    peer = checkout and llama.Llama(checkout, Checkpoint.open(model), llama.KINDS[weights])
    rates: defaultdict[str, list[float]] = defaultdict(list)
    with serving(model, f"--weights={weights}", "--no-speculation", *flags) as server:
        asyncio.run(served(server.address, random_prompts(2), 16))
        for _ in range(turns):
            for streams in stream_counts:
                figures = {"ours": asyncio.run(served(server.address, random_prompts(streams)))}
                for flash in (False, True) if peer else ():
                    figures[f"flash={flash}"] = peer.rates(streams, PROMPT_TOKENS, NEW_TOKENS, flash)
                for name, (prefill, decode) in figures.items():
                    rates[f"decode_{streams} {name}"].append(decode)
                    rates[f"prefill {name}"] += [prefill] * (streams == 1)
    results = {}
    for job in (*(f"decode_{streams}" for streams in stream_counts), "prefill"):
        results[f"{job}_ours"] = ours = median(rates[f"{job} ours"])
        if peer:
            results[f"{job}_llama"] = theirs = max(median(rates[f"{job} flash={flash}"]) for flash in (False, True))
            results[job] = ours / theirs
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--processes", action="store_true", help="a process per node")
    parser.add_argument("--weights", choices=llama.KINDS, default="int8")
    parser.add_argument("--streams", type=int, nargs="+", default=(1, 8))
    arguments = parser.parse_args()
    flags = PROCESSES * arguments.processes
    report(**measure(arguments.model, *flags, weights=arguments.weights, stream_counts=arguments.streams), **ceilings())


if __name__ == "__main__":
    main()
