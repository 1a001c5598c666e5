"""An Ask request, checked and with its defaults filled in."""

from dataclasses import dataclass
from typing import Self

from msa_core.errors import InvalidArgument
from msa_core.proto import api
from msa_server import limits


@dataclass(frozen=True)
class Question:
    text: str
    max_rounds: int = 8
    max_injected_tokens: int = 16384

    def __post_init__(self) -> None:
        if not self.text.strip():
            raise InvalidArgument("the question is empty")
        limits.require_short("the question", self.text, limits.PROMPT_CHARACTERS)
        limits.require_between("max_rounds", self.max_rounds, 1, limits.ROUNDS)
        limits.require_between("max_injected_tokens", self.max_injected_tokens, 0, limits.TOKENS)

    @classmethod
    def from_proto(cls, request: api.AskRequest) -> Self:
        caps = {
            name: getattr(request, name) for name in ("max_rounds", "max_injected_tokens") if request.HasField(name)
        }
        return cls(request.question, **caps)
