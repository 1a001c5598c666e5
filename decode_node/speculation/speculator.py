"""Decides which guesses a step checks: the prompt's own continuation, or else a draft model's.

A step checks them by sampling at each, and a sample depends only on the seed and the position. So
guessing never changes the output, nor its distribution.
"""

from collections.abc import Collection

from decode_node.request import Request
from decode_node.speculation.draft_model import DraftModel
from msa_core.engine.sequence import State
from msa_core.runtime.worker import Worker

# What one more token adds to a step of one token, until steps of several sizes have been timed.
_FIRST_SHARE = 0.15
_MEMORY = 0.98


class Speculation:
    def __init__(self, draft_model: DraftModel | None, worker: Worker) -> None:
        self.costs = StepCosts()
        self._draft_model = draft_model
        self._worker = worker
        self._proposed: dict[Request, list[int]] = {}

    async def prepare(self, requests: Collection[Request]) -> None:
        """Before a step is scheduled, since nothing may come between that and the step."""
        if self._draft_model:
            running = [r for r in requests if r.sequence.state is State.RESIDENT and not r.sequence.finished]
            odds = self.costs.least_odds(len(running))
            lacking = [r for r in running if _open(r) and not r.lookup.draft(odds)]
            wanted = self._draft_model.seat(requests, lacking, odds)
            self._proposed = await self._worker.run(self._draft_model.propose, wanted) if wanted else {}

    def drafts(self, batch: Collection[Request]) -> list[list[int]]:
        odds = self.costs.least_odds(len(batch))
        return [self._proposed.get(r) or (r.lookup.draft(odds) if _open(r) else []) for r in batch]


def _open(request: Request) -> bool:
    """A grammar's parser would have to take wrong guesses back."""
    return not (request.rules and request.rules.grammar)


class StepCosts:
    """Fits a line to the time of recent steps against their tokens."""

    def __init__(self) -> None:
        # Weighted sums of 1, x, y, x * x and x * y.
        self._sums = [0.0] * 5

    def observe(self, tokens: int, seconds: float) -> None:
        terms = (1, tokens, seconds, tokens * tokens, tokens * seconds)
        self._sums = [_MEMORY * total + term for total, term in zip(self._sums, terms, strict=True)]

    def least_odds(self, sequences: int) -> float:
        """What a guessed token costs, as a share of what a token costs without guessing."""
        count, x, y, xx, xy = self._sums
        share, sequences = _FIRST_SHARE, max(1, sequences)
        if count:
            prior = y / count * _FIRST_SHARE / (1 + _FIRST_SHARE * (x / count - 1))
            slope = max(prior / 4, (xy - x * y / count + count * prior) / (xx - x * x / count + count))
            share = slope / max(slope, (y - slope * (x - count)) / count)
        return share * sequences / (1 + share * (sequences - 1))
