"""A small model that guesses the large one's next tokens.

It keeps KV for a few requests, each in a seat of fixed size. It runs between the decode steps, so it
reads only the end of a prompt, and no memory.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from msa_core.checkpoint import Checkpoint, read_json
from msa_core.engine.inputs import InputBuilder
from msa_core.engine.kv_cache_manager import CacheConfig
from msa_core.engine.model_runner import ModelRunner
from msa_core.engine.request import Request
from msa_core.engine.scheduler import Run
from msa_core.engine.sequence import BlockTable, Sequence, Status, bare_sequence, common_length
from msa_core.engine.warmup import warm_up
from msa_core.errors import Mismatch
from msa_core.models.loader import Model, load_model
from msa_core.sampling.decoding import Decoding, Row
from msa_core.sampling.sampler import Sampled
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
    # Its tokens are a window on the request's, from `offset` on.
    sequence: Sequence
    offset: int = 0
    odds: float = _FIRST_ODDS
    # Its last guesses, and how many of the request's tokens came before them.
    guesses: list[int] = field(default_factory=list)
    before: int = 0


class _Wanted(NamedTuple):
    request: Request
    seat: _Seat
    length: int


class DraftModel:
    def __init__(self, name: str, target: Model, settings: NodeSettings) -> None:
        checkpoint = Checkpoint.open(name)
        if _vocabulary(checkpoint) != _vocabulary(target.checkpoint):
            raise Mismatch(f"the draft model {name} has another tokenizer than {target.checkpoint.name}")
        device = target.decoder.device
        model = load_model(
            checkpoint, replace(settings, device=str(device), adapters=None, tp=1, pp=1, stage_layers=None)
        )
        seat_blocks = -(-_SEAT_TOKENS // model.attention.block_size)
        config = CacheConfig(_SEATS * seat_blocks, model.attention.block_size, checkpoint.kv_layers, _SEATS)
        self._runner = ModelRunner(model, config.blocks, _SEATS, int8=False, keeps_states=False)
        if device.type == "cuda":
            warm_up(self._runner, config, encodes=False)
        self._inputs = InputBuilder(config, checkpoint.vocabulary)
        self._layers = range(checkpoint.kv_layers)
        self._capacity = min(_SEAT_TOKENS, checkpoint.max_positions)
        self._vocabulary = min(checkpoint.vocabulary, target.checkpoint.vocabulary)  # They may be padded differently.
        self._free = [
            BlockTable(row, [], list(range(row * seat_blocks, (row + 1) * seat_blocks)), [0] * checkpoint.kv_layers)
            for row in range(_SEATS)
        ]
        self._seats: dict[Request, _Seat] = {}
        # Of one guess, as a share of a step. A small step on a GPU takes as long as its kernel launches.
        small, large = model.decoder.config, target.decoder.config
        self.cost = max(small.parameters / large.parameters, small.depth / large.depth * (device.type != "cpu"))

    def propose(self, requests: list[Request], least_odds: float) -> dict[Request, list[int]]:
        """For those of them that get a seat, as many guesses as are worth making."""
        wanted = self._seat(requests, least_odds + self.cost)
        for each in wanted:
            self._catch_up(each.seat, each.request.tokens)
        for step in range(max((each.length for each in wanted), default=0)):
            self._guess([each for each in wanted if step < each.length])
        return {each.request: list(each.seat.guesses) for each in wanted}

    def _seat(self, requests: list[Request], least_odds: float) -> list[_Wanted]:
        for request in [r for r in self._seats if r.finished or r.status is Status.REMOVED]:
            self._free.append(self._seats.pop(request).sequence.blocks)
        wanted = []
        for request in requests:
            if request not in self._seats and self._free:
                self._seats[request] = _Seat(bare_sequence([], self._free.pop()))
            if seat := self._seats.get(request):
                _learn(seat, request.tokens)
                lengths = range(1, min(_LONGEST_DRAFT, request.tokens_left - 1) + 1)
                if count := sum(seat.odds**length > least_odds for length in lengths):
                    wanted.append(_Wanted(request, seat, count))
        return wanted

    def _catch_up(self, seat: _Seat, text: list[int]) -> None:
        """Drops the KV of wrong guesses."""
        own = seat.sequence
        if not own.computed or not 0 < len(text) - seat.offset <= self._capacity - _LONGEST_DRAFT:
            seat.offset = max(0, len(text) - min(_OPENING_TOKENS, self._capacity // 2))
            own.computed = 0
        window = [min(token, self._vocabulary - 1) for token in text[seat.offset :]]
        own.computed = common_length(own.tokens[: own.computed], window[:-1])
        own.tokens = window

    def _guess(self, wanted: list[_Wanted]) -> None:
        """One more token each. It draws the large model's random numbers, so the two agree where their odds do."""
        decoder = self._runner.model.decoder
        sequences = [each.seat.sequence for each in wanted]
        runs = [Run(own, own.epoch, own.computed, own.uncomputed, completes=True) for own in sequences]
        hidden, edges, _ = self._runner.forward(self._inputs.build(self._layers, runs))
        states = decoder.final_norm(hidden.index_select(0, edges.sampled_tokens))
        rows = [
            Row(
                Decoding(request.decoding.sampling),
                len(request.tokens) + request.prompt.position_gap + len(seat.guesses),
                [],
            )
            for request, seat, _ in wanted
        ]
        sampled = Sampled(decoder.logits(states)[:, : self._vocabulary], states, rows, self._runner.token_table)
        for (_, seat, _), token in zip(wanted, sampled.wait().token_ids, strict=True):
            seat.sequence.computed = len(seat.sequence.tokens)
            seat.sequence.tokens.append(token)
            seat.guesses.append(token)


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
