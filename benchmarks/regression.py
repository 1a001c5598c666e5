"""Plain greedy decoding in this checkout against another, whose kernels must be built. int8 weights."""

import argparse
import asyncio
from pathlib import Path

from benchmarks.engine import random_prompts, served
from benchmarks.serving import INT8, serving
from benchmarks.timing import SMOL, report, side_by_side


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--turns", type=int, default=9)
    arguments, flags = parser.parse_args(), (SMOL, INT8, "--no-speculation")
    with serving(*flags) as this, serving(*flags, checkout=arguments.checkout) as other:
        for streams in (1, 8):

            def rate(address: str, streams: int = streams) -> float:
                return asyncio.run(served(address, random_prompts(streams, 64)))[1]

            contenders = {"this": lambda: rate(this.address), "other": lambda: rate(other.address)}
            rates = side_by_side(contenders, arguments.turns)
            report(streams=streams, **rates, ratio=rates["this"] / rates["other"])


if __name__ == "__main__":
    main()
