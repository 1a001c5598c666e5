"""Changes a request's logits by its bias, penalties, grammar and minimum length, in that order."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from decode_node.constraints.grammar import Grammars
from msa_core.errors import InvalidArgument
from msa_core.proto import node
from msa_core.sampling.params import Penalties


class Rules:
    def __init__(
        self, message: node.Rules, prompt: Sequence[int], ends: Collection[int], vocabulary: int, grammars: Grammars
    ) -> None:
        """`ends` are the tokens that end the answer."""
        if message.answer_start < 0:
            raise InvalidArgument("answer_start can't be negative")
        self._ends = [token for token in ends if 0 <= token < vocabulary]
        self._answer_start = message.answer_start
        self._min_tokens = message.min_tokens
        self._penalties = Penalties.from_proto(message.penalties, vocabulary)
        self._prompt = list(set(prompt))
        self.grammar = grammars.compile(message.grammar, self._ends) if message.grammar else None

    def apply(self, logits: Tensor, tokens: list[int]) -> Tensor:
        """For the token after `tokens`, which follow the prompt. Some logit stays finite."""
        answer = tokens[self._answer_start :]
        logits = self._penalise(logits.clone(), tokens, answer)
        if self.grammar:
            logits.masked_fill_(~self.grammar.allowed(answer).to(logits.device), -torch.inf)
        if len(answer) < self._min_tokens:
            longer = logits.index_fill(0, _indices(self._ends, logits), -torch.inf)
            return longer if longer.isfinite().any() else logits
        return logits

    def _penalise(self, logits: Tensor, tokens: list[int], answer: list[int]) -> Tensor:
        penalties = self._penalties
        if penalties.bias:
            logits[_indices(penalties.bias, logits)] += logits.new_tensor(list(penalties.bias.values()))
        if penalties.repetition != 1:
            old = logits[seen := _indices(self._prompt + tokens, logits)]
            new = torch.where(old < 0, old * penalties.repetition, old / penalties.repetition)
            logits[seen] = new.clamp(-1e30, 1e30)
        if penalties.presence or penalties.frequency:
            said, counts = _indices(answer, logits).unique(return_counts=True)
            logits[said] -= penalties.presence + penalties.frequency * counts
        return logits


def _indices(token_ids: Collection[int], logits: Tensor) -> Tensor:
    return torch.tensor(list(token_ids), dtype=torch.long, device=logits.device)
