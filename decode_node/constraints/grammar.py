"""Which tokens a grammar allows next, through llguidance."""

from collections.abc import Collection
from functools import cached_property

import torch
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from torch import Tensor

from msa_core.checkpoint import Checkpoint
from msa_core.errors import InvalidArgument, Unsupported, describe, quoted


class Grammar:
    """One answer's parser. It follows whatever tokens it is shown, so rewinds and moves need nothing of it."""

    def __init__(self, matcher: LLMatcher, end_token_ids: Collection[int]) -> None:
        self._matcher = matcher
        self._ends = list(end_token_ids)
        self._read: list[int] = []
        self._require_sound()

    def allowed(self, answer: list[int]) -> Tensor:
        """A flag for each token of the vocabulary."""
        if answer[: len(self._read)] != self._read:
            self._matcher.reset()
            self._read = []
        self._matcher.consume_tokens(answer[len(self._read) :])
        self._read = answer
        allowed = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8) > 0
        self._require_sound()
        if self._matcher.is_accepting():
            allowed[self._ends] = True
        return allowed

    def _require_sound(self) -> None:
        if self._matcher.is_error():
            raise InvalidArgument(f"the constraint can't be followed: {quoted(self._matcher.get_error(), 300)}")


class Grammars:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint

    def compile(self, source: str, end_token_ids: Collection[int]) -> Grammar:
        """The first takes about a second."""
        limits = LLParserLimits(verbose_errors=False)
        return Grammar(LLMatcher(self._tokenizer, source, log_level=0, limits=limits), end_token_ids)

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        checkpoint = self._checkpoint
        source, ends = (checkpoint.folder / "tokenizer.json").read_text("utf-8"), sorted(checkpoint.eos_token_ids)
        try:
            return LLTokenizer(source.lstrip(), n_vocab=checkpoint.vocabulary, eos_token=ends or None)
        except ValueError as error:
            raise Unsupported(f"constraints can't use the tokenizer of {checkpoint.name}: {describe(error)}") from None
