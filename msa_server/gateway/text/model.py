"""The model as the gateway knows it: its settings and its text, without its weights."""

from dataclasses import dataclass, field
from typing import Self

from msa_core.checkpoint import Checkpoint
from msa_core.checkpoint.fingerprint import Fingerprint
from msa_core.errors import TooLong
from msa_server.gateway.text.answer_prompt import AnswerPrompt
from msa_server.gateway.text.templates import Templates
from msa_server.gateway.text.tokenizer import Tokenizer
from msa_server.gateway.text.work import TextWork


@dataclass(frozen=True)
class ServedModel:
    checkpoint: Checkpoint
    tokenizer: Tokenizer
    templates: Templates
    eos_token_ids: frozenset[int]
    # Without a dtype, which only the nodes know.
    fingerprint: Fingerprint
    text_work: TextWork = field(default_factory=TextWork)

    @classmethod
    def load(cls, checkpoint: Checkpoint, wording: AnswerPrompt) -> Self:
        tokenizer = Tokenizer(checkpoint)
        eos_token_ids = checkpoint.eos_token_ids.union([tokenizer.eos.id] if tokenizer.eos else [])
        return cls(checkpoint, tokenizer, Templates(tokenizer, wording), eos_token_ids, Fingerprint.of(checkpoint))

    async def require_within_context(self, what: str, text: str) -> None:
        """Refuses a text that is far too long, before anything tokenises it whole."""
        limit = self.checkpoint.max_positions
        if await self.text_work.run(lambda: self.tokenizer.clearly_exceeds(text, limit), len(text)):
            raise TooLong(f"{what} is too long: the model's limit is {limit} tokens")
