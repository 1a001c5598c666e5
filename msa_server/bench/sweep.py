"""Finds the highest request rate that meets the objectives."""

from collections.abc import Awaitable, Callable

from msa_server.bench.summary import Summary


async def sweep(run: Callable[[float], Awaitable[Summary]], rate: float, steps: int, attainment: float) -> Summary:
    """Doubles or halves the rate until it has one run on each side, and then bisects.

    Returns the best run that passed, or else the last, with all of them under `sweep`.
    """
    runs: list[Summary] = []
    best, passed, failed = None, 0.0, 0.0
    for _ in range(steps):
        runs.append(summary := await run(rate))
        if summary["attainment"] >= attainment:
            best, passed = summary, rate
        else:
            failed = rate
        rate = (passed + failed) / 2 if failed else 2 * rate
    limits = {"max_request_rate": passed or None, "min_failing_rate": failed or None}
    return (best or runs[-1]) | limits | {"sweep": sorted(runs, key=lambda summary: summary["request_rate"])}
