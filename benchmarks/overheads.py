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


def gateway_cpu(server: Served, streams: int, tokens: int) -> float:
    """Seconds for each token, in all of its threads, with both of its RPCs and whatever it does meanwhile."""
    process = psutil.Process(server.pid)
    before = sum(process.cpu_times()[:2])
    asyncio.run(served(server.address, random_prompts(streams, 8), tokens))
    return (sum(process.cpu_times()[:2]) - before) / (streams * tokens)


def measure_gateway(model: str) -> dict[str, float]:
    with serving(model, INT8, "--no-speculation", *PROCESSES) as cluster:
        gateway_cpu(cluster, 8, 2)
        return {f"ms_at_{n}_streams": gateway_cpu(cluster, n, 512 if n > 1 else 1024) * 1e3 for n in (1, 8)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--only", choices=("handoff", "gateway"))
    arguments = parser.parse_args()
    model, flags = arguments.model, (INT8, "--no-speculation")
    if arguments.only != "gateway":
        with serving(model, *flags, *PROCESSES) as cluster, serving(model, *flags) as embedded:
            turns = [(first_token(embedded), first_token(cluster)) for _ in range(TURNS + 1)][1:]
        alone, apart = map(median, zip(*turns, strict=True))
        report(embedded_ms=alone * 1e3, processes_ms=apart * 1e3, added=median(b / a for a, b in turns) - 1)
    if arguments.only != "handoff":
        report(**measure_gateway(model))


if __name__ == "__main__":
    main()
