"""Decides which guesses a step checks: the prompt's own continuation, or else a draft's.

A step checks them by sampling at each, and a sample depends only on the seed and the position. So
guessing never changes the output, nor its distribution.
"""

from typing import Protocol
from weakref import WeakKeyDictionary

from decode_node.speculation.draft_model import DraftModel
from decode_node.speculation.lookup import Lookup
from msa_core.engine.request import Request
from msa_core.errors import InvalidArgument
from msa_core.models.loader import Model
from msa_core.settings import NodeSettings

# What one more token adds to a step of one token, until steps of several sizes have been timed.
_FIRST_SHARE = 0.15
_MEMORY = 0.98
# How often multi-token prediction is taken to be right. DeepSeek reports 85% to 90%.
_MTP_ODDS = 0.8


class Draft(Protocol):
    def propose(self, requests: list[Request], least_odds: float) -> dict[Request, list[int]]: ...


class MtpDraft:
    """The checkpoint's own guesses, which each step has left with its requests."""

    def propose(self, requests: list[Request], least_odds: float) -> dict[Request, list[int]]:
        return {request: request.foreseen for request in requests if least_odds < _MTP_ODDS}


class _Text:
    """A request's lookup, and how far that has followed it."""

    def __init__(self, request: Request) -> None:
        self.lookup = Lookup(
            request.tokens[request.prompt.prefix_tokens : request.prompt.length], request.decoding.prediction
        )
        self._epoch = -1
        self._length = 0

    def follow(self, request: Request) -> None:
        if self._epoch == request.epoch:
            for token in request.tokens[self._length :]:
                self.lookup.append(token)
        else:
            self.lookup.rewrite(0, request.tokens[request.prompt.length :])
        self._epoch = request.epoch
        self._length = len(request.tokens)


class LookupSpeculator:
    def __init__(self, draft: Draft | None) -> None:
        self.overlaps = draft is None
        self._costs = StepCosts()
        self._draft = draft
        self._texts: WeakKeyDictionary[Request, _Text] = WeakKeyDictionary()

    def drafts(self, requests: list[Request]) -> list[list[int]]:
        odds = self._costs.least_odds(len(requests))
        open_ = list(filter(_takes_guesses, requests))
        drafts = {request: self._look_up(request, odds) for request in open_}
        if self._draft:
            drafts |= self._draft.propose([request for request in open_ if not drafts[request]], odds)
        return [drafts.get(request, []) for request in requests]

    def observe(self, tokens: int, seconds: float) -> None:
        self._costs.observe(tokens, seconds)

    def _look_up(self, request: Request, odds: float) -> list[int]:
        if request not in self._texts:
            self._texts[request] = _Text(request)
        text = self._texts[request]
        text.follow(request)
        return text.lookup.draft(odds)[request.pending :]  # The first guess is at the token that is in flight.


def _takes_guesses(request: Request) -> bool:
    """A constraint's parser would have to take wrong guesses back."""
    return request.decoding.speculates and not request.constrained and request.tokens_left > 1


def speculator_for(model: Model, settings: NodeSettings) -> LookupSpeculator | None:
    """On the worker, and before the engine's pool takes what is left of the device."""
    if not settings.speculation:
        if settings.draft_model:
            raise InvalidArgument("--draft-model is of no use with --no-speculation")
        return None
    if settings.draft_model:
        return LookupSpeculator(DraftModel(settings.draft_model, model, settings))
    return LookupSpeculator(MtpDraft() if model.mtp else None)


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
