"""What an operator can set on a gateway."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class GatewaySettings:
    # A SQLite file, or a URL.
    catalog: Path | str
    # None: those that the catalog knows, or one.
    shards: int | None = None
    # Starts though another model encoded some banks, so that they can be reindexed.
    other_models: bool = False
    # Kept cached on every prefill node.
    system_prompts: tuple[str, ...] = ()
