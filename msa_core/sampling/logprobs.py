"""Log-probabilities of tokens, with the likeliest alternatives."""

from collections.abc import Sequence

import torch
from torch import Tensor

from msa_core.proto import api


def score_tokens(logits: Tensor, token_ids: Sequence[int], alternatives: int) -> list[api.ScoredToken]:
    """One for each row of `logits`, without text."""
    logprobs = logits.log_softmax(-1)
    own = logprobs.gather(1, torch.tensor(token_ids, device=logits.device)[:, None]).flatten().tolist()
    values, ids = (part.tolist() for part in logprobs.topk(min(alternatives, logits.shape[1])))
    return [
        api.ScoredToken(
            id=token, logprob=logprob, top=[api.Alternative(id=i, logprob=v) for i, v in zip(*top, strict=True)]
        )
        for token, logprob, *top in zip(token_ids, own, ids, values, strict=True)
    ]
