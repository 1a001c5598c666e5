"""The card's name, and the two limits that the other parts are held against."""

import time
from collections.abc import Callable

import torch

from benchmarks.device.workload import BYTES_PER_NUMBER, Figures, Workload

_CALLS = 10


def measure(workload: Workload) -> Figures:
    source = torch.ones(workload.buffer_bytes // BYTES_PER_NUMBER, dtype=torch.bfloat16, device="cuda")
    target = torch.empty_like(source)
    reading = source.nbytes / _fastest(source.view(torch.float32).sum, workload.turns)
    copying = 2 * source.nbytes / _fastest(lambda: target.copy_(source), workload.turns)
    side = workload.matrix_side
    matrix = torch.randn(side, side, dtype=torch.bfloat16, device="cuda")
    flops = 2 * side**3 / _fastest(lambda: matrix @ matrix.T, workload.turns)
    return {
        "device": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "bandwidth_gb_per_second": max(reading, copying) / 1e9,
        "bfloat16_tflop_per_second": flops / 1e12,
    }


def _fastest(work: Callable[[], object], turns: int) -> float:
    """Seconds for one call, in the best of some turns."""
    work()
    timings = []
    for _ in range(turns):
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(_CALLS):
            work()
        torch.cuda.synchronize()
        timings.append((time.perf_counter() - began) / _CALLS)
    return min(timings)
