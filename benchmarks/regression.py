"""Prefill and plain greedy decoding in this checkout against another, whose kernels must be built."""

import argparse
import asyncio
from functools import partial
from pathlib import Path

from benchmarks.engine import random_prompts, served
from benchmarks.serving import INT8, PROCESSES, serving
from benchmarks.timing import SMOL, report, side_by_side


def prefill_rate(address: str, streams: int, tokens: int) -> float:
    return asyncio.run(served(address, random_prompts(streams, tokens), 1))[0]


def decode_rate(address: str, streams: int) -> float:
    return asyncio.run(served(address, random_prompts(streams, 64)))[1]


JOBS = {
    "decode_1": partial(decode_rate, streams=1),
    "decode_8": partial(decode_rate, streams=8),
    "prefill_32": partial(prefill_rate, streams=1, tokens=32),
    "prefill_1000": partial(prefill_rate, streams=1, tokens=1000),
    "prefill_8x128": partial(prefill_rate, streams=8, tokens=128),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--turns", type=int, default=9)
    parser.add_argument("--float32", action="store_true", help="in place of int8 weights")
    parser.add_argument("--processes", action="store_true", help="a process per node")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    arguments = parser.parse_args()
    flags = [SMOL, "--no-speculation", *[INT8] * (not arguments.float32), *PROCESSES * arguments.processes]
    with serving(*flags) as this, serving(*flags, checkout=arguments.checkout) as other:
        for name in arguments.jobs:
            job = JOBS[name]
            contenders = {"this": partial(job, this.address), "other": partial(job, other.address)}
            rates = side_by_side(contenders, arguments.turns)
            report(**rates, **{name: rates["this"] / rates["other"]})


if __name__ == "__main__":
    main()
