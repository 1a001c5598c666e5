"""How many nodes a local cluster has, and where each keeps its data."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Layout:
    """None is as few as will do."""

    shards: int | None = None
    replicas: int | None = None
    prefill: int | None = None
    decode: int | None = None
    # Dealt to the nodes in turn.
    devices: tuple[str, ...] = ()
    embedded: bool = True


def memory_folder(data: Path, replica: int) -> Path:
    return data / "memory" / f"replica-{replica}"
