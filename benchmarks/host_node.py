"""The `msa` command with the model's arithmetic left out. `benchmarks.host` starts its decode node with this."""

import torch
from torch import Tensor

from benchmarks.host import VOCABULARY
from msa_core.models.llama import LlamaDecoder
from msa_server.cli.app import main

# In the tiny tokenizer these ids are whole words and parts of words, as most of a real answer's tokens are.
_WORD_IDS = range(256, 384)
_MOST_ROWS = 1024


def leave_out_arithmetic() -> None:
    """Scheduling, block tables, input preparation and sampling still run."""
    winners = torch.tensor(_WORD_IDS).repeat(_MOST_ROWS // len(_WORD_IDS))
    fixed_logits = torch.nn.functional.one_hot(winners, VOCABULARY).float()

    def forward(self: LlamaDecoder, hidden: Tensor, *_: object) -> Tensor:
        return hidden

    def logits(self: LlamaDecoder, states: Tensor) -> Tensor:
        return fixed_logits[: len(states)]

    LlamaDecoder.forward = forward  # type: ignore[assignment]
    LlamaDecoder.logits = logits  # type: ignore[method-assign]


if __name__ == "__main__":
    leave_out_arithmetic()
    main()
