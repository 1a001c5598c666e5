"""How many nodes a local cluster has, and where each keeps its data."""

import secrets
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from msa_core.checkpoint import Checkpoint


class Span(NamedTuple):
    """As in NodeSettings."""

    tp: int = 1
    pp: int = 1
    stage_layers: str | None = None

    @property
    def ranks(self) -> int:
        return self.tp * self.pp


@dataclass(frozen=True)
class Layout:
    """None is as few as will do."""

    replicas: int | None = None
    prefill: int | None = None
    decode: int | None = None
    # Dealt to the nodes in turn.
    devices: tuple[str, ...] = ()
    embedded: bool = True
    # For every node process.
    flags: tuple[str, ...] = ()
    # The ranks of each node of that role. A mixed node has a decode node's.
    prefill_span: Span = field(default_factory=Span)
    decode_span: Span = field(default_factory=Span)
    # Nodes of both roles.
    mixed: int = 0
    # The nodes answer only callers that bear it.
    secret: str = field(default_factory=secrets.token_urlsafe, repr=False)


@dataclass(frozen=True)
class Nodes:
    """Those that a launcher has started."""

    addresses: list[str]
    # Starts another shard's replicas, and returns their addresses.
    start_shard: Callable[[int], Awaitable[list[str]]]
    # Start a model's prefill and decode nodes, and stop them. Both return their addresses.
    start_model: Callable[[Checkpoint], Awaitable[list[str]]]
    stop_model: Callable[[Checkpoint], Awaitable[list[str]]]
    # For nodes that nothing restarts: raises once they can never serve again.
    failure: Callable[[], Coroutine[Any, Any, None]] | None = None


def catalog_file(data: Path) -> Path:
    return data / "catalog.sqlite"


def memory_folder(data: Path, replica: int) -> Path:
    return data / "memory" / f"replica-{replica}"
