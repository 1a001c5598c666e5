"""What the gateway asks of prefill and decode nodes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from msa_core.routing import Reductions
from msa_core.sampling.params import Penalties, Sampling, Stopping
from msa_server.gateway.catalog.banks import Bank
from msa_server.gateway.nodes.shards import ShardLocator


@dataclass(frozen=True)
class Memory:
    """The bank that a prompt routes over, or attends to."""

    bank: Bank
    shards: ShardLocator
    # The layers that attend to their selections' pooled K/V.
    layers: Sequence[int]
    top_k: int
    reductions: Reductions
    # Indices into the prompt's `token_ids`.
    routing_indices: Sequence[int] = ()
    # Passage numbers by layer, which take the place of routing.
    given: Mapping[int, Sequence[int]] | None = None
    # The request's filter, as a bit per passage.
    allowed: bytes | None = None


@dataclass(frozen=True)
class Session:
    name: str
    # None keeps its cache until it is evicted.
    ttl_seconds: float | None = None


@dataclass(frozen=True)
class Prompt:
    token_ids: Sequence[int]
    # These come first, from position 0, and see no memory.
    prefix_ids: Sequence[int] = ()
    # The position of `token_ids[0]`.
    first_position: int = 0
    memory: Memory | None = None
    session: Session | None = None
    # Each image's file, by its first token, counted from the start of the prefix.
    images: Mapping[int, bytes] = field(default_factory=dict)
    # Prompts share cached KV only if these three are equal: the UUID of the bank whose text a prompt without
    # `memory` holds, a LoRA adapter's digest, and what stands for the caller's key.
    scope: str = ""
    adapter: str = ""
    salt: str = ""
    # However long it is, it runs on the node that answers, if any has both roles.
    colocate: bool = False

    @property
    def end_position(self) -> int:
        return self.first_position + len(self.token_ids)


@dataclass(frozen=True)
class Urgency:
    """Where a request stands in a node's queue."""

    priority: int = 0
    age_seconds: float = 0.0
    has_first_token: bool = False


@dataclass(frozen=True)
class Rules:
    """What changes the logits of the answer."""

    # The answer begins after so many of the tokens that follow the prompt.
    answer_start: int = 0
    penalties: Penalties = field(default_factory=Penalties)
    min_tokens: int = 0
    # For llguidance.
    grammar: str = ""

    def __bool__(self) -> bool:
        return bool(self.penalties or self.min_tokens or self.grammar)


@dataclass(frozen=True)
class Report:
    """The scores that come with each token."""

    logprobs: int | None = None
    logits: bool = False
    hidden_states: bool = False

    def __bool__(self) -> bool:
        return self != Report()


@dataclass(frozen=True)
class Speculation:
    is_off: bool = False
    # Tokens that the answer is expected to repeat.
    prediction: Sequence[int] = ()


@dataclass(frozen=True)
class BeamSearch:
    width: int
    length_penalty: float
    stop_strings: Sequence[str]
    # White space at the start of a beam's text isn't searched for stop strings.
    stripped: bool


@dataclass(frozen=True)
class Decoding:
    """How one generation picks its tokens, and when it stops."""

    sampling: Sampling
    stopping: Stopping
    urgency: Urgency = Urgency()
    rules: Rules = field(default_factory=Rules)
    report: Report = Report()
    beams: BeamSearch | None = None
    prompt_logprobs: int | None = None
    prompt_hidden_states: bool = False
    speculation: Speculation = Speculation()
