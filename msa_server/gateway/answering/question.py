"""A question with its conversation, checked against the limits."""

from dataclasses import dataclass
from functools import cached_property

from msa_core.errors import InvalidArgument
from msa_server import limits
from msa_server.gateway.text.conversation import ALONE, Conversation


@dataclass(frozen=True)
class Question:
    text: str
    max_rounds: int = 8
    max_injected_tokens: int = 16384
    conversation: Conversation = ALONE

    def __post_init__(self) -> None:
        conversation = self.conversation
        if not self.text.strip() and not conversation.later and not conversation.pictures:
            raise InvalidArgument("the question is empty")
        limits.require_short_prompt("the question", self.text)
        turns = len(conversation.history) + len(conversation.later)
        limits.require_between("the number of earlier turns", turns, 0, limits.TURNS)
        limits.require_short_prompt("the conversation", self.flattened)
        limits.require_between("max_rounds", self.max_rounds, 1, limits.ROUNDS)
        limits.require_between("max_injected_tokens", self.max_injected_tokens, 0, limits.TOKENS)
        if conversation.continues and [turn.role for turn in conversation.later[-1:] if not turn.calls] != [
            "assistant"
        ]:
            raise InvalidArgument("only a last turn that is the assistant's text can be continued")

    @cached_property
    def flattened(self) -> str:
        return self.conversation.flattened(self.text)
