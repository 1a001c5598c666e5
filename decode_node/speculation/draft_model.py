"""A small model that guesses the large one's next tokens.

It keeps KV for a few requests, each in a seat of fixed size. It runs between the decode steps, so it
reads only the end of a prompt, and no memory.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from decode_node.pool import Pool
from decode_node.request import Request
from decode_node.runner import forward
from msa_core.checkpoint import Checkpoint, read_json
from msa_core.engine.sequence import Feed, common_length
from msa_core.errors import Mismatch
from msa_core.models.loader import Model, load_model
from msa_core.sampling.sampler import sample
from msa_core.settings import NodeSettings

# With more sequences than this a step is full anyway.
_SEATS = 8
# It begins with so many of the last tokens, and again whenever its seat is full.
_OPENING_TOKENS, _SEAT_TOKENS = 256, 1024
_LONGEST_DRAFT = 6
_FIRST_ODDS, _LEARNING_RATE = 0.75, 0.1
# At each step without guesses its odds drift back up, so that it tries again.
_RECOVERY_RATE = 0.02


@dataclass
class _Seat:
    tables: list[list[int]]
    # Where in the request's text it begins, and the tokens from there on that it has KV of.
    offset: int = 0
    fed: list[int] = field(default_factory=list)
    odds: float = _FIRST_ODDS
    # Its last guesses, and how many tokens came before them.
    guesses: list[int] = field(default_factory=list)
    before: int = 0


class Wanted(NamedTuple):
    request: Request
    seat: _Seat
    text: list[int]
    # Of the first guess, in the large model.
    position: int
    length: int


class DraftModel:
    def __init__(self, name: str, target: Model, settings: NodeSettings) -> None:
        checkpoint = Checkpoint.open(name)
        if _vocabulary(checkpoint) != _vocabulary(target.checkpoint):
            raise Mismatch(f"the draft model {name} has another tokenizer than {target.checkpoint.name}")
        device, size = target.decoder.device, target.share.attention.block_size
        self._capacity, blocks = min(_SEAT_TOKENS, checkpoint.max_positions), -(-_SEAT_TOKENS // size)
        own = replace(settings, device=str(device), adapters=None, block_size=size, kv_tokens=_SEATS * blocks * size)
        self._model = load_model(checkpoint, own)
        self._pool = Pool(self._model, own)
        self._vocabulary = min(checkpoint.vocabulary, target.checkpoint.vocabulary)  # They may be padded differently.
        tables = [list(range(start, start + blocks)) for start in range(0, self._pool.total, blocks)]
        self._free = [tables[seat::_SEATS] for seat in range(_SEATS)]
        self._seats: dict[Request, _Seat] = {}
        # Of one guess, as a share of a step. A small step on a GPU takes as long as its kernel launches.
        small, large = self._model.decoder.config, target.decoder.config
        self.cost = max(small.parameters / large.parameters, small.depth / large.depth * (device.type != "cpu"))

    def seat(self, living: Collection[Request], running: Sequence[Request], least_odds: float) -> list[Wanted]:
        """On the event loop: how many guesses are worth making for each of `running` that gets a seat."""
        for request in [r for r in self._seats if r not in living or r.sequence.finished]:
            self._free.append(self._seats.pop(request).tables)
        wanted = []
        for request in running:
            if (left := request.sequence.tokens_left - 1) > 0 and request not in self._seats and self._free:
                self._seats[request] = _Seat(self._free.pop())
            if seat := self._seats.get(request):
                tokens = request.sequence.tokens
                _learn(seat, tokens)
                if count := sum(seat.odds**n > least_odds + self.cost for n in range(1, min(_LONGEST_DRAFT, left) + 1)):
                    text, position = request.prompt_ids + tokens, request.first_position + len(tokens)
                    wanted.append(Wanted(request, seat, text, position, count))
        return wanted

    def propose(self, wanted: Sequence[Wanted]) -> dict[Request, list[int]]:
        """It draws with the large model's random numbers, so that the two agree where their distributions do."""
        unfed = {w.request: self._catch_up(w.seat, w.text) for w in wanted}
        for step in range(max(w.length for w in wanted)):
            going = [w for w in wanted if step < w.length]
            feeds = [
                Feed(start=len(seat.fed), token_ids=unfed[request], context=[0] * len(seat.tables), tables=seat.tables)
                for request, seat, *_ in going
            ]
            logits = self._model.decoder.logits(forward(self._model, self._pool, feeds, [0] * len(feeds)))
            settings, positions = [w.request.sampling for w in going], [w.position + step for w in going]
            for w, token in zip(going, sample(logits[:, : self._vocabulary], settings, positions), strict=True):
                w.seat.fed += unfed[w.request]
                w.seat.guesses.append(token)
                unfed[w.request] = [token]
        return {w.request: list(w.seat.guesses) for w in wanted}

    def _catch_up(self, seat: _Seat, text: list[int]) -> list[int]:
        """Drops the KV of wrong guesses. Returns the tokens that it lacks."""
        if not seat.fed or not 0 < len(text) - seat.offset <= self._capacity - _LONGEST_DRAFT:
            seat.offset, seat.fed = max(0, len(text) - min(_OPENING_TOKENS, self._capacity // 2)), []
        window = [min(token, self._vocabulary - 1) for token in text[seat.offset :]]
        del seat.fed[common_length(seat.fed, window[:-1]) :]
        return window[len(seat.fed) :]


def _learn(seat: _Seat, tokens: list[int]) -> None:
    if not seat.guesses:
        seat.odds += _RECOVERY_RATE * (_FIRST_ODDS - seat.odds)
    for guess, token in zip(seat.guesses, tokens[seat.before :], strict=False):
        seat.odds += _LEARNING_RATE * ((guess == token) - seat.odds)
        if guess != token:
            break
    seat.guesses, seat.before = [], len(tokens)


def _vocabulary(checkpoint: Checkpoint) -> object:
    return read_json(checkpoint.folder / "tokenizer.json").get("model", {}).get("vocab")
