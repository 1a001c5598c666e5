"""What an engine counts. `EngineStats` in api.proto says what each means."""

from dataclasses import dataclass


@dataclass
class Counters:
    # In slots, over all layers.
    prefix_cache_queries: int = 0
    prefix_cache_hits: int = 0
    copied_blocks: int = 0
    swaps: int = 0
    recomputes: int = 0
    steps: int = 0
    chunked_steps: int = 0
    batched_requests: int = 0
    overtakes: int = 0
    requests_delayed: int = 0
    requests_refused: int = 0
    requests_shed: int = 0
    handoff_bytes: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0
    batch_fill: float = 0.0
