"""From a batch's logits to its tokens, all on the device.

A greedy batch uploads nothing. Any other uploads once, and once more for constraints' masks. Either waits once.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from msa_core.errors import InvalidArgument, MsaError
from msa_core.sampling.decoding import Row
from msa_core.sampling.draw import DrawBatch
from msa_core.sampling.logprobs import ReportBatch, TokenScores
from msa_core.sampling.rules import RuleBatch
from msa_core.transport.staging import Download, Uploads


def overflow() -> InvalidArgument:
    return InvalidArgument(
        "the model's states aren't finite for this request: it, or its adapter, overflows the precision"
    )


class SamplerOutput(NamedTuple):
    """By row."""

    token_ids: list[int]
    scores: dict[int, TokenScores]
    failures: dict[int, MsaError]


class Sampled:
    """A batch's tokens: on the device now, and on the host after `wait`."""

    def __init__(self, logits: Tensor, states: Tensor, rows: Sequence[Row], token_table: Tensor) -> None:
        """`logits` come from `states`. `token_table` gives the token for each id in the rows' `output`."""
        uploads = Uploads()
        draw = DrawBatch(rows, logits.shape[1], uploads)
        rules = RuleBatch(rows, uploads) if any(row.decoding.rules for row in rows) else None
        self._reports = ReportBatch(rows, uploads) if any(row.decoding.report for row in rows) else None
        uploads.send(logits.device)

        # A state that isn't finite spoils every logit, so the first tells.
        finite = logits[:, 0].isfinite()
        shaped = logits
        if self._reports:  # They give the model's own logits.
            shaped = logits.clone()
            self._reports.normalise_beams(shaped)
        if rules:
            rules.apply(shaped, token_table)
        self.token_ids = draw.apply(shaped)
        reported = self._reports.compute(self.token_ids, states, logits, shaped) if self._reports else []
        self._failures = rules.failures if rules else {}
        self._download = Download([self.token_ids, finite, *reported])

    def wait(self) -> SamplerOutput:
        tensors = iter(self._download.wait())
        token_ids = next(tensors).tolist()
        overflowed = {row: overflow() for row, finite in enumerate(next(tensors).tolist()) if not finite}
        scores = self._reports.read(token_ids, tensors) if self._reports else {}
        return SamplerOutput(token_ids, scores, self._failures | overflowed)
