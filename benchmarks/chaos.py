"""Requests with random cancellations on a cluster of real processes, while one node at a time is killed or frozen.

It fails unless every answer is the reference's, nothing hangs, and every pool returns to its baseline.
"""

import argparse
import asyncio
import contextlib
import json
import os
import random
import signal
import time
from collections import Counter
from collections.abc import Sequence
from itertools import cycle

import psutil

from benchmarks.serving import TINY, serving
from msa_core.errors import MsaError
from msa_core.proto import api
from msa_core.runtime.tasks import running
from msa_server.client.connection import connect
from msa_server.services import Api

LAYOUT = ("--memory=2", "--replicas=2", "--prefill=2", "--decode=2", "--kv-tokens=8192")
SIGNALS = (signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM)
# Each role meets each signal once in nine faults, and the first three cover all roles and signals.
FAULTS = [
    (role, SIGNALS[(i + turn) % 3]) for turn in range(3) for i, role in enumerate(("decode", "prefill", "memory"))
]
CLIENTS, HANG_SECONDS, FROZEN_SECONDS = 6, 90, 8


class Chaos:
    def __init__(self, gateway: Api, requests: int, faults: Sequence[tuple[str, signal.Signals]]) -> None:
        self.tally: Counter[str] = Counter()
        self.slowest = 0.0
        self._gateway, self._requests, self._faults = gateway, requests, faults
        self._chance = random.Random(0)
        self._cases = json.loads((TINY.parent / "goldens" / "interleave.json").read_bytes())["cases"]
        # By (question, seed): the transcript, from the reference or, when sampled, from before any fault.
        self._expected = {(case["question"], None): case["transcript"] for case in self._cases}

    async def run(self, gateway_pid: int) -> list[float]:
        """Returns the cluster's resident megabytes each time that it is whole again."""
        for seed, case in enumerate(self._cases[:8]):
            self._expected[case["question"], seed] = (await self._ask(case["question"], seed))[-1].answer.transcript
        memory, process = [], psutil.Process(gateway_pid)

        async def sabotage() -> None:
            for role, number in cycle(self._faults):
                await asyncio.sleep(self._chance.uniform(1, 3))
                pid = self._chance.choice([node.pid for node in await self._whole() if node.role == role])
                memory.append(sum(p.memory_info().rss for p in (process, *process.children())) / 1e6)
                os.kill(pid, number)
                try:
                    await asyncio.sleep(FROZEN_SECONDS if number == signal.SIGSTOP else 0.5)
                finally:
                    if number == signal.SIGSTOP:
                        os.kill(pid, signal.SIGCONT)
                self.tally["faults"] += 1

        async with running(sabotage()) as saboteur:
            await asyncio.gather(*(self._client(saboteur) for _ in range(CLIENTS)))
        async with asyncio.timeout(HANG_SECONDS):
            while any(n.kv_blocks_in_use or n.requests_running or n.requests_waiting for n in await self._whole()):
                await asyncio.sleep(0.2)
        return memory

    async def _client(self, saboteur: "asyncio.Task[None]") -> None:
        while self.tally["sent"] < self._requests or self.tally["faults"] < len(self._faults):
            assert not saboteur.done(), saboteur.exception()
            self.tally["sent"] += 1
            key, began = self._chance.choice(list(self._expected)), time.monotonic()
            cancelled = self._chance.random() < 0.2
            try:
                events = await asyncio.wait_for(
                    self._ask(*key), self._chance.uniform(0, 0.5) if cancelled else HANG_SECONDS
                )
                answer = events[-1].answer
                right = answer.transcript == self._expected[key] and answer.text == "".join(e.text for e in events)
                self.tally.update({"right" if right else "wrong": 1, "moves": answer.usage.moves})
            except TimeoutError:
                self.tally["cancelled" if cancelled else "hung"] += 1
            except MsaError as error:
                self.tally["failed"] += 1
                print(error, flush=True)
            self.slowest = max(self.slowest, time.monotonic() - began)

    async def _ask(self, question: str, seed: int | None) -> list[api.AskResponse]:
        sampled = (
            {} if seed is None else {"sampling": {"temperature": 1.5, "seed": seed}, "stopping": {"max_tokens": 40}}
        )
        async with contextlib.aclosing(self._gateway.ask(api.AskRequest(question=question, **sampled))) as events:
            return [event async for event in events]

    async def _whole(self) -> list[api.NodeStatus]:
        async with asyncio.timeout(HANG_SECONDS):
            while True:
                nodes = list((await self._gateway.status(api.StatusRequest())).nodes)
                if all(node.healthy for node in nodes):
                    return nodes
                await asyncio.sleep(0.3)


def run(requests: int, faults: Sequence[tuple[str, signal.Signals]], transport: str = "auto") -> dict[str, float]:
    """Goes on until there have been so many requests, and each fault has come at least once."""

    async def measure() -> dict[str, float]:
        async with connect(server.address, attempts=1) as gateway:  # The client hides nothing by trying again.
            while not (await gateway.status(api.StatusRequest())).ready:
                await asyncio.sleep(0.2)
            chaos = Chaos(gateway, requests, faults)
            memory = await chaos.run(server.pid)
        third = max(1, len(memory) // 3)
        resident = {"first_third_mb": sum(memory[:third]) / third, "last_third_mb": sum(memory[-third:]) / third}
        return {"wrong": 0, "failed": 0, "hung": 0, **chaos.tally, "slowest_seconds": chaos.slowest, **resident}

    with serving(
        str(TINY), *LAYOUT, f"--kv-transport={transport}", f"--corpus={TINY.parent / 'corpus.json'}"
    ) as server:
        return asyncio.run(measure())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--kv-transport", default="auto")
    arguments = parser.parse_args()
    figures = run(arguments.requests, FAULTS, arguments.kv_transport)
    print(json.dumps({name: round(value, 1) for name, value in figures.items()}))
    raise SystemExit(any(figures[name] for name in ("wrong", "failed", "hung")))
