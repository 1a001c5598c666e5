"""How one request turns logits into a token, and what it wants to be told of each."""

from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy
from torch import Tensor

from msa_core.sampling.params import Penalties, Sampling


class Constraint(Protocol):
    def allowed(self, answer: list[int]) -> Tensor:
        """On the host, a flag for each token of the vocabulary. Raises MsaError if the answer can't go on."""
        ...


@dataclass(frozen=True)
class Rules:
    """What changes the logits. It depends on the tokens alone, so it has no state to move or rewind."""

    penalties: Penalties
    # The prompt's distinct tokens.
    prompt_ids: numpy.ndarray
    # The answer begins after so many of the tokens that follow the prompt.
    answer_start: int = 0
    # None of `end_token_ids` may come before the answer has so many tokens.
    min_tokens: int = 0
    end_token_ids: tuple[int, ...] = ()
    constraint: Constraint | None = None


@dataclass(frozen=True)
class Report:
    # The token's log-probability, with so many alternatives.
    logprobs: int | None = None
    logits: bool = False
    hidden_state: bool = False
    # So many of the best tokens under the rules, for a beam to go on with.
    candidates: int = 0


@dataclass(frozen=True)
class Decoding:
    sampling: Sampling = field(default_factory=Sampling)
    rules: Rules | None = None
    report: Report | None = None
    speculates: bool = True
    # Tokens that the answer is expected to repeat.
    prediction: tuple[int, ...] = ()


class Row(NamedTuple):
    """A token that is to be chosen."""

    decoding: Decoding
    position: int
    # If there are rules, the tokens between the prompt and it. One may be known only to the device: see `token_table`.
    output: list[int]
