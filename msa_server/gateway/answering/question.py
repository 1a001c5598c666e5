"""An Ask request, checked and with its defaults filled in."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from msa_core.errors import InvalidArgument
from msa_core.proto import api
from msa_server import limits
from msa_server.gateway.text.tokenizer import Turn

_ROLES = {api.ROLE_USER: "user", api.ROLE_ASSISTANT: "assistant"}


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

    @classmethod
    def from_proto(cls, request: api.AskRequest) -> Self:
        caps = {
            name: getattr(request, name) for name in ("max_rounds", "max_injected_tokens") if request.HasField(name)
        }
        return cls(request.question, system=request.system, history=turns_of(request.history), **caps)


def turns_of(history: Sequence[api.Turn]) -> tuple[Turn, ...]:
    if any(turn.role not in _ROLES for turn in history):
        raise InvalidArgument("each earlier turn needs a role: user or assistant")
    return tuple(Turn(_ROLES[turn.role], turn.text) for turn in history)
