"""Takes turns between the contenders, so that a noisy machine slows them alike."""

import json
import time
from collections.abc import Callable, Mapping
from statistics import median

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def side_by_side(contenders: Mapping[str, Callable[[], float]], turns: int) -> dict[str, float]:
    """Each contender's median figure, after a turn to warm up."""
    figures = [{name: measure() for name, measure in contenders.items()} for _ in range(turns + 1)][1:]
    return {name: median(turn[name] for turn in figures) for name in contenders}


def ceilings() -> dict[str, float]:
    """What this machine can read from memory, and multiply in float32."""
    import torch

    large, square = torch.ones(1 << 27), torch.ones(2048, 2048)
    return {
        "read_gb_s": large.nbytes / min(seconds(large.sum) for _ in range(7)) / 1e9,
        "gflop_s": 2 * 2048**3 / min(seconds(lambda: square @ square) for _ in range(7)) / 1e9,
    }


def report(**figures: float) -> None:
    print(json.dumps({name: round(value, 3) for name, value in figures.items()}), flush=True)
