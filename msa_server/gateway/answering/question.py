"""A question with its conversation, checked against the limits."""

from dataclasses import dataclass

from msa_core.errors import InvalidArgument
from msa_server import limits
from msa_server.gateway.text.tokenizer import Turn


@dataclass(frozen=True)
class Question:
    text: str
    max_rounds: int = 8
    max_injected_tokens: int = 16384
    system: str = ""
    history: tuple[Turn, ...] = ()

    def __post_init__(self) -> None:
        if not self.text.strip():
            raise InvalidArgument("the question is empty")
        limits.require_short("the question", self.text, limits.PROMPT_CHARACTERS)
        limits.require_between("the number of earlier turns", len(self.history), 0, limits.TURNS)
        limits.require_short("the conversation", self.flattened, limits.PROMPT_CHARACTERS)
        limits.require_between("max_rounds", self.max_rounds, 1, limits.ROUNDS)
        limits.require_between("max_injected_tokens", self.max_injected_tokens, 0, limits.TOKENS)

    @property
    def flattened(self) -> str:
        """The conversation as plain text, for a model that knows one form of prompt. A lone question is itself."""
        turns = [*self.history, Turn("user", self.text)]
        spoken = "\n".join(f"{role.title()}: {text}" for role, text in turns) if self.history else self.text
        return f"{self.system}\n\n{spoken}" if self.system else spoken
