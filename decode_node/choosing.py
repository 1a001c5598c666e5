"""From last hidden states to tokens: the rules, the sampler, and what is reported of each."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from decode_node.request import Request
from msa_core.engine.sequence import Work
from msa_core.errors import MsaError
from msa_core.models.decoder import Decoder
from msa_core.proto import node
from msa_core.sampling.logprobs import score_tokens
from msa_core.sampling.sampler import sample


class Row(NamedTuple):
    """A token that is to be chosen."""

    request: Request
    position: int
    # Those between the prompt and it, if there are rules to apply.
    history: list[int] | None


def rows_of(work: Work, request: Request) -> list[Row]:
    """One after its last token, and one after each of its draft. Only on the event loop, which owns the tokens."""
    first, ruled = request.first_position + work.start + len(work.token_ids), request.rules and work.samples
    return [
        Row(request, first + i, work.sequence.tokens + work.draft[:i] if ruled else None)
        for i in range(1 + len(work.draft))
    ]


def choose(decoder: Decoder, states: Tensor, rows: Sequence[Row]) -> list[node.Token]:
    logits = shaped = decoder.logits(states)
    if ruled := [i for i, row in enumerate(rows) if row.history is not None]:
        shaped = logits.clone()
        for i in ruled:
            shaped[i] = _under_rules(logits[i], rows[i])
    ids = sample(shaped, [row.request.sampling for row in rows], [row.position for row in rows])
    tokens = [node.Token(id=id) for id in ids]
    for i, row in enumerate(rows):
        if row.request.report:
            _report(tokens[i], row.request.report, states[i], logits[i], row)
    return tokens


def _under_rules(scores: Tensor, row: Row) -> Tensor:
    try:
        return row.request.rules.apply(scores, row.history) if row.request.rules and row.history is not None else scores
    except MsaError as error:  # The others in its batch go on.
        row.request.failure = error
        return scores


def _report(token: node.Token, report: node.Report, state: Tensor, logits: Tensor, row: Row) -> None:
    if report.HasField("logprobs"):
        token.scores.CopyFrom(score_tokens(logits[None], [token.id], report.logprobs)[0])
    if report.logits:
        token.scores.logits.extend(logits.tolist())
    if report.hidden_states:
        token.scores.hidden_state.extend(state.tolist())
    if report.candidates:
        logprobs = logits.log_softmax(-1)
        scores, ids = _under_rules(logprobs, row).topk(min(report.candidates, len(logits)))
        ids, scores = ids[scores.isfinite()], scores[scores.isfinite()]
        for id, score, logprob in zip(ids.tolist(), scores.tolist(), logprobs[ids].tolist(), strict=True):
            token.candidates.add(id=id, score=score, logprob=logprob)
