"""Sets the callers and the faults going, and adds up."""

import asyncio
import random
import statistics
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from itertools import cycle
from pathlib import Path

from benchmarks.chaos.callers import HANG_SECONDS, WRITERS, Callers
from benchmarks.chaos.cluster import Cluster, running_cluster
from benchmarks.chaos.faults import Fault
from msa_core.runtime.tasks import all_of

_WRITE_PAUSE_SECONDS = 0.5


async def run(
    requests: int,
    faults: Sequence[Fault],
    transport: str = "auto",
    seed: int = 0,
    readers: int = 6,
    heavy_share: float = 0.3,
    calm_seconds: float = 2.0,
    logs: Path | None = None,
) -> dict[str, float]:
    """Goes on until there have been so many requests, and each fault has come at least once."""
    chance = random.Random(seed)
    async with running_cluster(transport, logs) as cluster:
        callers = Callers(cluster.gateways, random.Random(seed))
        await callers.prepare()
        tally = callers.tally
        megabytes = []
        began = time.monotonic()

        def goes_on() -> bool:
            return tally["sent"] < requests or tally["faults"] < len(faults)

        async def repeat(work: Callable[[], Awaitable[None]], pause: float = 0.0) -> None:
            while goes_on():
                await work()
                await asyncio.sleep(pause)

        order = cycle(chance.sample(faults, len(faults)))

        async def sabotage() -> None:
            await asyncio.sleep(calm_seconds * chance.uniform(0.5, 1.5))
            each = [round(daemon.megabytes) for daemon in cluster.daemons if daemon.spared]
            megabytes.append(sum(each))
            fault = next(order)
            print(f"{time.strftime('%X')} {tally['sent']} sent, {each} MB; now {fault}", flush=True)
            callers.outages += fault.is_outage
            await fault.strike(cluster, chance)
            await cluster.whole()
            callers.outages += fault.is_outage
            tally["faults"] += 1

        reading = [repeat(partial(callers.read, heavy_share)) for _ in range(readers)]
        writing = [repeat(partial(callers.write, writer), _WRITE_PAUSE_SECONDS) for writer in range(WRITERS)]
        await all_of([repeat(sabotage), *reading, *writing])
        seconds = time.monotonic() - began
        await callers.check_ledger()
        await _until_pools_are_free(cluster)

    third = max(1, len(megabytes) // 3)
    thirds = {"first": megabytes[:third], "second": megabytes[third : 2 * third], "last": megabytes[-third:]}
    resident = {f"{name}_third_mb": statistics.fmean(values or [0]) for name, values in thirds.items()}
    return {"wrong": 0, "failed": 0, "hung": 0, **tally, "seconds": seconds, "slowest": callers.slowest, **resident}


async def _until_pools_are_free(cluster: Cluster) -> None:
    async with asyncio.timeout(HANG_SECONDS):
        while any(n.kv_blocks_in_use or n.requests_running or n.requests_waiting for n in await cluster.whole()):
            await asyncio.sleep(0.2)
