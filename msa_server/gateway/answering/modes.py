"""How a request decodes, stops and queues, checked against the limits."""

from collections.abc import Sequence
from dataclasses import dataclass

from msa_core.checkpoint import Checkpoint
from msa_core.errors import InvalidArgument
from msa_core.sampling.params import Penalties, Sampling, require_alternatives
from msa_server import limits
from msa_server.gateway.nodes.requests import Report, Session, Speculation
from msa_server.gateway.text.constraints import Constraint
from msa_server.gateway.text.tool_use import ToolUse

# The size of one scored token in a message, with its text.
_SCORED_TOKEN_BYTES = 32


@dataclass(frozen=True)
class Modes:
    """None is what the request didn't ask for."""

    sampling: Sampling
    penalties: Penalties
    # For each choice.
    max_tokens: int
    max_round_tokens: int | None
    min_tokens: int
    stop_strings: Sequence[str]
    stop_token_ids: Sequence[int]
    ignore_eos: bool
    choices: int | None
    beams: int
    length_penalty: float | None
    constraint: Constraint | None
    thinking_budget: int | None
    report: Report
    prompt_logprobs: int | None
    prompt_hidden_states: bool
    speculation: Speculation
    # The name of a LoRA adapter, or nothing.
    adapter: str
    colocate: bool
    priority: int
    session: Session | None
    cache_salt: str
    tool_use: ToolUse | None = None
    skip_special_tokens: bool = False
    show_retrieval: bool = False
    # Set where the answer follows a marker on the same line, so that a constraint allows a space first.
    after_marker: bool = False

    def __post_init__(self) -> None:
        self._check_counts()
        self._check_stops()
        if self.length_penalty is not None and not abs(self.length_penalty) <= 10:
            raise InvalidArgument("length_penalty must be between -10 and 10")
        if self.length_penalty is not None and not self.beams:
            raise InvalidArgument("length_penalty needs beams")
        if self.beams and self.sampling.temperature:
            raise InvalidArgument("beams don't sample, so temperature must be 0")
        if (self.constraint or self.tool_use) and self.ignore_eos:
            raise InvalidArgument("a constrained answer has to end, so it can't ignore_eos")

    @property
    def plain(self) -> bool:
        """True for one text, from the model's own logits, with no scores. Such a request needs no fork."""
        changes_logits = self.penalties or self.min_tokens or self.constraint or self.tool_use
        branches = self.choices is not None or self.beams or self.thinks
        scores = self.report or self.prompt_logprobs is not None
        return not (changes_logits or branches or scores)

    @property
    def has_form(self) -> bool:
        """True if no other text will do than what a constraint allows, or a tool call."""
        return bool(self.constraint or (self.tool_use and self.tool_use.required))

    @property
    def choice_count(self) -> int:
        return self.choices or 1

    @property
    def thinks(self) -> bool:
        return self.thinking_budget is not None

    def require_small(self, checkpoint: Checkpoint, prompt_tokens: int) -> None:
        """All the scores that the request asks for must fit one message."""
        report = self.report
        floats = report.logits * checkpoint.vocabulary + report.hidden_states * checkpoint.hidden_size
        token_bytes = 4 * floats + _SCORED_TOKEN_BYTES * (1 + (report.logprobs or 0)) if report else 0
        tokens = max(self.choice_count, self.beams) * min(self.max_tokens, checkpoint.max_positions)
        size = token_bytes * tokens
        if self.prompt_logprobs is not None:
            size += _SCORED_TOKEN_BYTES * (1 + self.prompt_logprobs) * prompt_tokens
        size += 4 * self.prompt_hidden_states * checkpoint.hidden_size * prompt_tokens
        if size > limits.SCORES_BYTES:
            raise InvalidArgument(
                f"the scores asked for could take {size >> 20} MiB, and the limit is {limits.SCORES_BYTES >> 20}; "
                "lower max_tokens or the number of choices or alternatives, or shorten the prompt"
            )

    def _check_counts(self) -> None:
        limits.require_between("thinking_budget", self.thinking_budget or 0, 0, limits.TOKENS)
        fewest_tokens = 1 if self.prompt_logprobs is None else 0
        limits.require_between("max_tokens", self.max_tokens, fewest_tokens, limits.TOKENS)
        if self.max_round_tokens is not None:
            limits.require_between("max_round_tokens", self.max_round_tokens, 1, limits.TOKENS)
        limits.require_between("min_tokens", self.min_tokens, 0, self.max_tokens)
        limits.require_between("beams", self.beams, 0, limits.CHOICES)
        if self.choices is not None:
            limits.require_between("the number of choices", self.choices, 1, self.beams or limits.CHOICES)
        require_alternatives("logprobs", self.report.logprobs or 0)
        require_alternatives("prompt_logprobs", self.prompt_logprobs or 0)
        limits.require_between("priority", self.priority, -limits.PRIORITY, limits.PRIORITY)

    def _check_stops(self) -> None:
        limits.require_between("the number of stop strings", len(self.stop_strings), 0, limits.STOP_STRINGS)
        limits.require_between("the number of stop tokens", len(self.stop_token_ids), 0, limits.STOP_TOKENS)
        for stop in self.stop_strings:
            limits.require_short("a stop string", stop, limits.NAME_CHARACTERS)
            if not stop:
                raise InvalidArgument("a stop string is empty")
