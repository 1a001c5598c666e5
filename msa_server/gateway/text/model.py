"""The model as the gateway knows it: its settings and its text, without its weights."""

from dataclasses import dataclass
from typing import Self

from msa_core.checkpoint import Checkpoint
from msa_server.gateway.text.templates import Templates
from msa_server.gateway.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class ServedModel:
    checkpoint: Checkpoint
    tokenizer: Tokenizer
    templates: Templates
    eos_token_ids: frozenset[int]

    @classmethod
    def load(cls, checkpoint: Checkpoint) -> Self:
        tokenizer = Tokenizer(checkpoint)
        eos_token_ids = checkpoint.eos_token_ids.union([tokenizer.eos.id] if tokenizer.eos else [])
        return cls(checkpoint, tokenizer, Templates(tokenizer), eos_token_ids)
