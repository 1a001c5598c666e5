"""What comes of prompts' last hidden states: the first token, and the scores of their own tokens."""

from collections.abc import Sequence

import torch

from msa_core.models.decoder import Decoder
from msa_core.proto import api, node
from msa_core.sampling.logprobs import score_tokens
from msa_core.sampling.params import Sampling
from msa_core.sampling.sampler import sample
from prefill_node.forward import Lane

# A row of logits is as wide as the vocabulary.
SCORED_ROWS = 128


def first_tokens(decoder: Decoder, lanes: Sequence[Lane], settings: Sequence[Sampling]) -> list[node.PrefillResponse]:
    states = decoder.states(torch.stack([lane.hidden[-1] for lane in lanes]))
    tokens = sample(decoder.logits(states), settings, [lane.positions[-1] + 1 for lane in lanes])
    pairs = zip(tokens, states.tolist(), strict=True)
    return [node.PrefillResponse(token=node.Token(id=token), state=state) for token, state in pairs]


def prompt_scores(decoder: Decoder, lane: Lane, start: int, alternatives: int) -> list[api.ScoredToken]:
    """Of at most SCORED_ROWS tokens, from row `start` on."""
    token_ids = lane.token_ids[start : start + SCORED_ROWS]
    states = decoder.states(lane.hidden[start - 1 : start - 1 + len(token_ids)])
    return score_tokens(decoder.logits(states), token_ids, alternatives)
