"""Completed requests a second at ten times capacity against the peak, on the tiny checkpoint.

Its arguments go to `msa serve`.
"""

import asyncio
import json
import random
import sys
import time
from statistics import median, quantiles

from benchmarks.serving import TINY, serving
from benchmarks.timing import report
from msa_core.errors import Exhausted
from msa_core.proto import api
from msa_server.client.connection import connect
from msa_server.services import Api

WARM_SECONDS, SECONDS = 15, 25
CASES = json.loads((TINY.parent / "goldens" / "interleave.json").read_bytes())["cases"]
chance = random.Random(0)


class Window:
    """Counts what ends within it."""

    def __init__(self, gateway: Api) -> None:
        self.opens = time.monotonic() + WARM_SECONDS
        self.closes = self.opens + SECONDS
        self.completed = 0
        self.refusals: list[float] = []
        self._gateway = gateway

    async def ask(self) -> None:
        case, began = chance.choice(CASES), time.monotonic()
        try:
            events = [event async for event in self._gateway.ask(api.AskRequest(question=case["question"]))]
        except Exhausted as error:
            assert error.retry_seconds
            self.refusals.append(time.monotonic() - began)
            return
        assert events[-1].answer.transcript == case["transcript"]
        self.completed += self.opens <= time.monotonic() < self.closes


async def closed_loop(gateway: Api, clients: int) -> float:
    async def client() -> None:
        while time.monotonic() < window.closes:
            await window.ask()

    window = Window(gateway)
    await asyncio.gather(*(client() for _ in range(clients)))
    return window.completed / SECONDS


async def open_loop(gateway: Api, rate: float) -> Window:
    window, due = Window(gateway), time.monotonic()
    async with asyncio.TaskGroup() as requests:
        while (due := due + chance.expovariate(rate)) < window.closes:
            await asyncio.sleep(due - time.monotonic())
            requests.create_task(window.ask())
    return window


async def measure(address: str) -> None:
    async with connect(address, attempts=1) as gateway:
        while not (await gateway.status(api.StatusRequest())).ready:
            await asyncio.sleep(0.2)
        peak = max([await closed_loop(gateway, clients) for clients in (32, 64)])
        window = await open_loop(gateway, 10 * peak)
    rate = window.completed / SECONDS
    refusals = {"refusal_ms": median(window.refusals) * 1e3, "p95_ms": quantiles(window.refusals, n=20)[-1] * 1e3}
    report(peak=peak, overloaded=rate, ratio=rate / peak, **refusals)


if __name__ == "__main__":
    with serving(str(TINY), "--memory=1", f"--corpus={TINY.parent / 'corpus.json'}", *sys.argv[1:]) as server:
        asyncio.run(measure(server.address))
