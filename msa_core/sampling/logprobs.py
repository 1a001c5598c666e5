"""What is reported of tokens: log-probabilities, alternatives, logits, hidden states and a beam's candidates."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from msa_core.sampling.decoding import Report, Row
from msa_core.transport.staging import Staged, Uploads


class Candidate(NamedTuple):
    id: int
    # Its log-probability under the rules, and without them.
    score: float
    logprob: float


@dataclass
class TokenScores:
    id: int
    logprob: float | None = None
    # (id, log-probability), the likeliest first.
    top: list[tuple[int, float]] = field(default_factory=list)
    logits: list[float] = field(default_factory=list)
    hidden_state: list[float] = field(default_factory=list)
    candidates: list[Candidate] = field(default_factory=list)


def logprobs_of(logits: Tensor, token_ids: Tensor, alternatives: int) -> list[Tensor]:
    """Of each row's token, and the values and ids of its likeliest."""
    logprobs = logits.log_softmax(-1)
    return [logprobs.gather(1, token_ids.long()[:, None])[:, 0], *logprobs.topk(min(alternatives, logits.shape[1]))]


def read_logprobs(token_ids: Sequence[int], tensors: Sequence[Tensor]) -> list[TokenScores]:
    """From what `logprobs_of` gave, once it is on the host."""
    rows = zip(token_ids, *(tensor.tolist() for tensor in tensors), strict=True)
    return [TokenScores(id, own, list(zip(ids, values, strict=True))) for id, own, values, ids in rows]


class ReportBatch:
    """`compute` gives tensors on the device, and `read` takes them back from the host in the same order."""

    def __init__(self, rows: Sequence[Row], uploads: Uploads) -> None:
        self._reports: dict[int, Report] = {i: row.decoding.report for i, row in enumerate(rows) if row.decoding.report}
        reports = self._reports.items()
        self._logprobs = uploads.integers([i for i, report in reports if report.logprobs is not None])
        self._logits = uploads.integers([i for i, report in reports if report.logits])
        self._states = uploads.integers([i for i, report in reports if report.hidden_state])
        self._beams = uploads.integers([i for i, report in reports if report.candidates])

    def normalise_beams(self, shaped: Tensor) -> None:
        """A beam's rules apply to log-probabilities, as in transformers."""
        if len(self._beams.array):
            shaped.index_copy_(0, self._beams.tensor.long(), _select(shaped, self._beams).log_softmax(-1))

    def compute(self, token_ids: Tensor, states: Tensor, logits: Tensor, shaped: Tensor) -> list[Tensor]:
        """`shaped` are the logits under the rules."""
        tensors = []
        if len(self._logprobs.array):
            alternatives = max(report.logprobs or 0 for report in self._reports.values())
            tensors += logprobs_of(_select(logits, self._logprobs), _select(token_ids, self._logprobs), alternatives)
        if len(self._logits.array):
            tensors.append(_select(logits, self._logits))
        if len(self._states.array):
            tensors.append(_select(states, self._states).float())
        if len(self._beams.array):
            most = max(report.candidates for report in self._reports.values())
            scores, ids = _select(shaped, self._beams).topk(min(most, logits.shape[1]))
            tensors += [ids, scores, _select(logits, self._beams).log_softmax(-1).gather(1, ids)]
        return tensors

    def read(self, token_ids: list[int], tensors: Iterator[Tensor]) -> dict[int, TokenScores]:
        """By row."""
        scores = {row: TokenScores(token_ids[row]) for row in self._reports}
        if rows := self._logprobs.array.tolist():
            found = read_logprobs([token_ids[row] for row in rows], [next(tensors) for _ in range(3)])
            for row, own in zip(rows, found, strict=True):
                del own.top[self._reports[row].logprobs :]
                scores[row] = own
        if rows := self._logits.array.tolist():
            for row, logits in zip(rows, next(tensors).tolist(), strict=True):
                scores[row].logits = logits
        if rows := self._states.array.tolist():
            for row, state in zip(rows, next(tensors).tolist(), strict=True):
                scores[row].hidden_state = state
        if rows := self._beams.array.tolist():
            for row, *columns in zip(rows, *[next(tensors).tolist() for _ in range(3)], strict=True):
                candidates = list(map(Candidate, *columns))[: self._reports[row].candidates]
                scores[row].candidates = [each for each in candidates if math.isfinite(each.score)]
        return scores


def _select(tensor: Tensor, rows: Staged) -> Tensor:
    return tensor.index_select(0, rows.tensor)
