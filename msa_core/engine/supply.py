"""Where a decode node's prompts get their KV: from a prefill node, or from its own engine."""

from typing import Protocol

from msa_core.engine.request import Request
from msa_core.proto import node


class Supply(Protocol):
    """Serves one request."""

    async def run(self) -> None:
        """Answers the request's `needs`, for its whole life."""
        ...

    def describe(self, prefilled: node.Prefilled) -> None:
        """Once the prompt is prefilled: adds what the engine doesn't know of that."""
        ...


class Prefiller(Protocol):
    async def supply(self, request: Request, start: node.Start) -> Supply:
        """Called before the request is added to the engine, and may change it."""
        ...
