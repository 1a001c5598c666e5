"""What became of one request, and what a backend must do to tell."""

import asyncio
from dataclasses import dataclass, field
from typing import Protocol

from msa_server.bench.workload import Work


def now() -> float:
    return asyncio.get_running_loop().time()


@dataclass
class Outcome:
    work: Work
    # Latencies count from here: when it was planned, or in a closed loop when its turn came.
    began: float
    # How long after its planned time the harness got to it.
    lateness: float = 0.0
    # When each piece of text came.
    arrivals: list[float] = field(default_factory=list)
    ended: float = 0.0
    input_tokens: int = 0
    output_tokens: int = 0
    # False if the server sent no usage, and `output_tokens` counts its pieces of text.
    is_counted: bool = True
    # The tokens in the first piece of text, if the server tells.
    first_tokens: int = 1
    # The server's own seconds by stage, if it tells.
    stages: dict[str, float] = field(default_factory=dict)
    # The KV that went from prefill to decode nodes, the time that it took, and how much of that delayed nothing.
    handoff_bytes: int = 0
    handoff_seconds: float = 0.0
    handoff_overlapped_seconds: float = 0.0
    # A gRPC status's name, or an HTTP status.
    status: str = ""
    problem: str = ""

    def latencies(self) -> dict[str, float]:
        """In seconds. Only what was seen: `ttft` takes a piece of text, and `tpot` tokens after that."""
        found = {"e2el": self.ended - self.began}
        if self.arrivals:
            found["ttft"] = self.arrivals[0] - self.began
        if len(self.arrivals) > 1 and self.output_tokens > self.first_tokens:
            found["tpot"] = (self.ended - self.arrivals[0]) / (self.output_tokens - self.first_tokens)
        return found


class Failed(Exception):
    def __init__(self, status: str, problem: str) -> None:
        super().__init__(problem)
        self.status = status


class Backend(Protocol):
    """Its calls raise Failed or an MsaError, and never try again."""

    name: str

    async def model(self) -> str: ...
    async def count_tokens(self, text: str) -> int: ...
    async def ask(self, outcome: Outcome) -> None: ...
    async def write(self, id: str, text: str) -> None: ...
    async def delete(self, id: str) -> None: ...
