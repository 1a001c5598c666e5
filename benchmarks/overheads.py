"""What a process per node costs: the handoff's share of the first token, and the gateway's CPU for each token."""

import argparse
import asyncio
from statistics import median

import psutil

from benchmarks.engine import random_prompts, served
from benchmarks.serving import INT8, PROCESSES, Served, serving
from benchmarks.timing import SMOL, report

PROMPT_TOKENS, TURNS = 1000, 21


def first_token(server: Served) -> float:
    return PROMPT_TOKENS / asyncio.run(served(server.address, random_prompts(1, PROMPT_TOKENS), 1))[0]


def gateway_cpu(server: Served, streams: int) -> float:
    """Seconds for each token, in all of its threads, with both of its RPCs and whatever it does meanwhile."""
    process, tokens = psutil.Process(server.pid), 2048 // streams
    before = sum(process.cpu_times()[:2])
    asyncio.run(served(server.address, random_prompts(streams, 8), tokens))
    return (sum(process.cpu_times()[:2]) - before) / (streams * tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    model, flags = parser.parse_args().model, (INT8, "--no-speculation")
    with serving(model, *flags, *PROCESSES) as cluster:
        with serving(model, *flags) as embedded:
            turns = [(first_token(embedded), first_token(cluster)) for _ in range(TURNS + 1)][1:]
        alone, apart = map(median, zip(*turns, strict=True))
        report(embedded_ms=alone * 1e3, processes_ms=apart * 1e3, added=median(b / a for a, b in turns) - 1)
        for streams in (1, 8, 32):
            report(streams=streams, gateway_ms_per_token=gateway_cpu(cluster, streams) * 1e3)


if __name__ == "__main__":
    main()
